"""What a peer's processes do first if their environment asks for it, whether they start cold or warm."""

import importlib
import os
import runpy
from pathlib import Path

_SITE = {"PYTHONPATH": str(Path(__file__).with_name("site"))}
FAULTY = _SITE | {"POTLUCK_TEST_FAULTS": "1"}  # the environment of a peer that `Peer.arm` can make misbehave


def starting_with(file: Path) -> dict[str, str]:
    """The environment of a peer whose processes run this file first, all but the network process."""
    return _SITE | {"POTLUCK_TEST_STARTUP": str(file)}


def in_main_process() -> None:
    if file := os.environ.get("POTLUCK_TEST_STARTUP"):
        runpy.run_path(file)


def in_network_process() -> None:
    if os.environ.get("POTLUCK_TEST_FAULTS"):
        importlib.import_module("potluck.testing.faults").install()
