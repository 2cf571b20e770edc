"""What a peer tells others so that they can join."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import MAX_COUNT, BasePeerArguments
from potluck.peer.protocol.manifest import FROZEN_FILE, OWN_DATA, Run
from potluck.peer.storage import files
from potluck.peer.telemetry import console

YOUR_COPY = "YOUR_COPY"
_NO_WAY_IN = (
    "This peer has no address that can be reached from the internet. For that, forward a port and set "
    "announce_maddrs, or run potluck aux --relay_only on a server."
)
_WHO = (f"{_NO_WAY_IN}\nOn this machine only, others", f"{_NO_WAY_IN}\nOn this network, others", "Others")


def words_to_fill_in(run: Run, model: str = YOUR_COPY, dataset: Sequence[str] = ("YOUR_DATA",)) -> tuple[str, ...]:
    """The flags for what the swarm does not send."""
    settings, words = run.at(MAX_COUNT).settings, list[str]()
    if settings.get("task_digest") and not settings.get("task_installed"):
        words += ["--task_file", "YOUR_TASK.py"]
    if FROZEN_FILE in run.manifest.files and not settings.get("base_repo"):
        words += ["--model_name_or_path", model]
    if settings.get("dataset") == OWN_DATA:
        words += ["--dataset", *dataset]
    return tuple(words)


@dataclass(frozen=True)
class Invitation:
    """An invitation gives the addresses and the invite with which others join, as a command or as settings."""

    entrances: list[str]
    args: BasePeerArguments
    token: str | None
    more: tuple[str, ...] = ()  # words that the run's task needs

    def _settings(self) -> dict[str, list[str]]:
        admission = {"invite": [self.token]} if self.token else {}
        if self.args.invite_repo:
            admission = {"authorize": [], "invite_repo": [self.args.invite_repo]}
        ipfs: dict[str, list[str]] = {"use_ipfs": []} if self.args.use_ipfs else {}
        return {"initial_peers": multiaddrs.furthest(self.entrances), **ipfs, **admission}

    @property
    def line(self) -> str:
        words = [word for name, values in self._settings().items() for word in (f"--{name}", *values)]
        return shlex.join(["potluck", "peer", *words, *self.more])

    def show(self) -> None:
        """Printed, and no event, since it holds the invite."""
        who = _WHO[max(map(multiaddrs.reach, self.entrances))]
        console.show(f"{who} can join with:\n\n  {self.line}\n")

    def show_for_scripts(self) -> None:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._values().items())
        console.show(f"The run's script can join with:\n\n  TrainingPeerArguments({arguments})\n")

    def _values(self) -> dict[str, object]:
        settings = self._settings().items()
        return {name: words if name == "initial_peers" else words[0] if words else True for name, words in settings}

    def write(self, path: Path) -> None:
        text = "".join(f"{name}: {json.dumps(value)}\n" for name, value in self._values().items())
        files.write(path, text.encode(), mode=0o600)
