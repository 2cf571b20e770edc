"""Turns a snapshot into a checkpoint on the Hub, in one commit."""

import shutil
import time
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import CommitOperationAdd
from msgspec.structs import replace

from potluck.aux.hub.card import card
from potluck.aux.hub.ledger import Ledger
from potluck.aux.hub.pruning import NOTICE, Pruner
from potluck.aux.hub.repository import FILES, FORMAT_VERSION, INDEX, LEDGER, STATE, Index, Repository, Revision
from potluck.aux.jobs import Answer, work_on_order
from potluck.peer.auth import encryption
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.errors import DamagedError, PotluckError, UsageError
from potluck.peer.protocol.forks import supersedes
from potluck.peer.protocol.manifest import DATA_PREFIX, Run
from potluck.peer.protocol.summary import HeldOut
from potluck.peer.startup import slow_imports
from potluck.peer.storage import files
from potluck.peer.storage.hub import BusyError, FullError

ATTEMPTS = 5
LONGEST_PAUSE = 301  # the Hub counts requests in windows of five minutes


class UploadOrder(msgspec.Struct):
    repo_url: str
    public: bool
    keep: int | None  # None keeps every checkpoint
    timeout: float
    folder: str  # which holds the snapshot
    run_files: str
    held_out: HeldOut | None
    settings: dict[str, Any] | None  # those that build the model, if this peer can
    keep_is_stated: bool = True  # or else the repository's own limit holds, if it has one


class Outcome(msgspec.Struct):
    there: bool  # or the repository holds a better checkpoint
    pruning: Answer = Answer()  # whose failure does not undo the upload


def _write_model(archive: Archive, order: UploadOrder) -> None:
    with slow_imports():
        from safetensors.torch import save_file

        from potluck.peer.optim import packing
        from potluck.peer.optim.tensors import shared_tensors

    folder = Path(order.folder)
    if order.settings is None:
        tensors = packing.read_section(archive, "weights") | packing.read_section(archive, "buffers")
        save_file(tensors, folder / "model.safetensors")
        return
    with slow_imports():
        from potluck.peer.models import export_metadata
        from potluck.peer.models.factory import Packed

    factory = Packed(order.settings, order.run_files, order.folder).unpacked()
    packing.read_weights(archive, shared_tensors(model := factory.holder()))
    factory.export(model, folder, stays_here=False)
    (folder / export_metadata.NAME).write_bytes(
        export_metadata.describe(archive.history.step, factory.args, corpus=None)
    )


def _write_the_rest(
    archive: Archive, order: UploadOrder, repository: Repository, revision: Revision, theirs: Run
) -> None:
    """The index keeps the founder's changes that only the repository's run, `theirs`, has."""
    folder, run = Path(order.folder), archive.run.merged(theirs)
    files.write(folder / INDEX, msgspec.json.encode(Index(FORMAT_VERSION, run.signed, archive.index.history)))
    shutil.rmtree(folder / FILES, ignore_errors=True)
    for name, spec in run.manifest.files.items() & archive.run.manifest.files.items():
        if f"{FILES}/{name}" not in revision.names or theirs.manifest.files.get(name) != spec:
            data = (Path(order.run_files) / name).read_bytes()
            # A repository can be made public later, and keeps its history.
            encrypted = encryption.encrypt(data, run.manifest.sealing_key) if name.startswith(DATA_PREFIX) else data
            files.write(folder / FILES / name, encrypted, durable=False)
    has_card = "README.md" in revision.names
    existing = repository.read(revision, "README.md").decode("utf-8-sig", "replace") if has_card else None
    text = card(run, archive.history, order.held_out, existing)
    files.write(folder / "README.md", text.encode(), durable=False)


def _attempt(archive: Archive, order: UploadOrder) -> Outcome:
    folder, repository = Path(order.folder), Repository(order.repo_url, order.timeout, public=order.public)
    if (revision := repository.latest()) is None:
        repository.make_writable()
        raise PotluckError(f"{repository.id} was missing")
    repository.check_visibility(revision)
    theirs = repository.checkpoint_of(archive.run, revision)
    ledger = repository.ledger(revision) if theirs else Ledger()
    keep = order.keep if order.keep_is_stated or ledger.keep == 0 else ledger.keep
    # The stage is emptied for each upload, so the note of unfinished ones lies beside it.
    pruner = Pruner(repository, keep, folder.with_suffix(".json"))
    their_run = theirs[0] if theirs else archive.run
    run = archive.run if their_run.amends(archive.run) else archive.run.merged(their_run)
    if theirs and not supersedes((run, archive.history), theirs):
        same = theirs[1].head.id == archive.history.head.id
        return Outcome(True, pruner.prune(ledger)) if same else Outcome(False)

    _write_the_rest(archive, order, repository, revision, their_run)
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    additions = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in paths]
    ledger = replace(pruner.enter(ledger, archive, additions, revision), keep=keep)
    additions.append(CommitOperationAdd(LEDGER, msgspec.json.encode(ledger)))
    try:
        repository.commit(additions, f"Step {archive.history.step}", NOTICE if ledger.objects else "", after=revision)
    except FullError as error:
        raise FullError(f"{error}, or lower save_total_limit" if (keep or 0) > 1 else str(error)) from error
    return Outcome(True, pruner.prune(ledger))


def upload(order: UploadOrder) -> Outcome:
    archive = Archive.open(Path(order.folder) / STATE).verified()
    _write_model(archive, order)
    for attempt in range(ATTEMPTS - 1):
        try:
            return _attempt(archive, order)
        except (UsageError, DamagedError):
            raise
        except PotluckError as error:
            wait = error.wait if isinstance(error, BusyError) else 0
            if wait > LONGEST_PAUSE:  # the peer waits instead, and then has a newer step
                raise
            time.sleep(max(2**attempt / 2, wait))
    return _attempt(archive, order)


if __name__ == "__main__":
    work_on_order(UploadOrder, lambda order, _: upload(order))
