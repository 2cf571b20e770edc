"""Turns a snapshot into a checkpoint on the Hub, in one commit."""

import shutil
import time
from pathlib import Path
from typing import Any

import msgspec

from potluck.aux.card import card
from potluck.aux.jobs import Worker, work_on_order
from potluck.aux.repository import FILES, FORMAT_VERSION, INDEX, STATE, Index, Repository, Revision
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.protocol import sealing
from potluck.peer.protocol.forks import supersedes
from potluck.peer.protocol.manifest import DATA_PREFIX
from potluck.peer.protocol.summary import HeldOut
from potluck.peer.startup import slow_imports
from potluck.peer.storage import files
from potluck.peer.storage.archive import Archive

ATTEMPTS = 5
_LONGEST_PAUSE = 300


class Order(msgspec.Struct):
    repo_url: str
    public: bool
    timeout: float
    folder: str  # which holds the snapshot
    run_files: str
    held_out: HeldOut | None
    settings: dict[str, Any] | None  # those that build the model, if this peer can


def _write_model(archive: Archive, order: Order) -> None:
    with slow_imports():
        from safetensors.torch import save_file

        from potluck.peer.optimizer import packing
        from potluck.peer.optimizer.tensors import shared_tensors

    folder = Path(order.folder)
    if order.settings is None:
        tensors = packing.read_section(archive, "weights") | packing.read_section(archive, "buffers")
        save_file(tensors, folder / "model.safetensors")
        return
    with slow_imports():
        from potluck.peer.training import notes
        from potluck.peer.training.blueprint import Packed

    blueprint = Packed(order.settings, order.run_files, order.folder).unpacked()
    packing.read_weights(archive, shared_tensors(model := blueprint.holder()))
    blueprint.export(model, folder, stays_here=False)
    (folder / notes.NAME).write_bytes(notes.describe(archive.history.step, blueprint.args, corpus=None))


def _write_the_rest(archive: Archive, order: Order, repository: Repository, revision: Revision) -> None:
    folder, run = Path(order.folder), archive.run
    files.write(folder / INDEX, msgspec.json.encode(Index(FORMAT_VERSION, run.signed, archive.index.history)))
    shutil.rmtree(folder / FILES, ignore_errors=True)
    for name in run.manifest.files:
        if f"{FILES}/{name}" not in revision.names:
            data = (Path(order.run_files) / name).read_bytes()
            # A repository can be made public later, and keeps its history.
            sealed = sealing.seal(data, run.manifest.sealing_key) if name.startswith(DATA_PREFIX) else data
            files.write(folder / FILES / name, sealed, durable=False)
    has_card = "README.md" in revision.names
    existing = repository.read(revision, "README.md").decode("utf-8-sig", "replace") if has_card else None
    text = card(run, archive.history, order.held_out, existing)
    files.write(folder / "README.md", text.encode(), durable=False)


def _attempt(archive: Archive, order: Order) -> str:
    repository = Repository(order.repo_url, order.timeout)
    if (revision := repository.latest()) is None:
        repository.make_writable(public=order.public)
        raise PotluckError(f"{repository.id} was missing")
    theirs = repository.checkpoint_of(archive.run, revision)
    if theirs and not supersedes((archive.run, archive.history), theirs):
        same = theirs[1].head.id == archive.history.head.id
        return "there" if same else "outranked"
    _write_the_rest(archive, order, repository, revision)
    repository.commit(Path(order.folder), f"Step {archive.history.step}", after=revision)
    return "there"


def _pause_asked_for(error: PotluckError) -> float:
    response = getattr(error.__cause__, "response", None)
    asked = response.headers.get("Retry-After", "") if response is not None else ""
    return min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0


def _upload(order: Order, _: Worker) -> str:
    archive = Archive.open(Path(order.folder) / STATE).verified()
    _write_model(archive, order)
    for attempt in range(ATTEMPTS - 1):
        try:
            return _attempt(archive, order)
        except UsageError:
            raise
        except PotluckError as error:
            time.sleep(max(2**attempt / 2, _pause_asked_for(error)))
    return _attempt(archive, order)


if __name__ == "__main__":
    work_on_order(Order, _upload)
