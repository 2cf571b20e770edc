"""This peer's copy of the run: the shared state at a step, the work not yet in one, and both on disk."""

import contextlib
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from potluck.peer.codecs.scheme import Scheme
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.optimizer import packing
from potluck.peer.optimizer.memory import release_freed_memory
from potluck.peer.optimizer.modes import Mode
from potluck.peer.optimizer.tensors import all_finite, fingerprint
from potluck.peer.optimizer.work import Cut, Tally, Workbook
from potluck.peer.protocol import spans
from potluck.peer.protocol.history import History, Member, Record, Step
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Fingerprint, Profile
from potluck.peer.protocol.signing import Key
from potluck.peer.storage import backups
from potluck.peer.storage.archive import FORMAT_VERSION, Archive, Index, write_archive
from potluck.peer.storage.events import Events
from potluck.peer.storage.folder import Folder

_JOURNAL_BYTES = 2**31
_JOURNAL_STEPS = range(4, 33)


class Replica:
    """Not thread-safe: its callers take turns."""

    def __init__(self, mode: Mode, key: Key, folder: Folder, events: Events) -> None:
        self.mode, self.work = mode, Workbook()
        self._key, self._folder, self._events = key, folder, events
        self.known_history: History | None = None
        self.weights: Fingerprint | None = None  # None while the shared state is missing, half changed or not finite
        self._snapshot_step = 0
        mode.give_up = lambda: self.drop_work("an update of the model was interrupted")

    @property
    def run(self) -> Run:
        return self.mode.run

    @property
    def history(self) -> History:
        assert self.known_history is not None
        return self.known_history

    @property
    def target(self) -> int:
        return self.run.at(self.history.step + 1).target_batch_size

    def measure(self) -> Fingerprint | None:
        self.weights = fingerprint(self.mode.shared_parameters(), self.mode.tensors.shared_buffers)
        return self.weights

    def found(self, profile: Profile) -> None:
        if not (weights := self.measure()):
            raise UsageError("the model's initial weights are not finite")
        me = self._key.peer_id
        founder = Member(me, profile.trains, profile.dialable)
        record = Record(0, self.run.id, me, (founder,), weights.digest, 0.0, 0, spans.EVERYTHING)
        self.known_history = History.starting_with(Step.open(self._key.seal(record)))
        self._folder.journal.keep_only(())
        self.save_snapshot()

    def resume(self, stored: backups.Stored) -> None:
        """Loads stored state, and replays the steps that came after it."""
        archive = stored.newest
        self.load(archive)
        if stored.backup:
            self._load_own(stored.backup)
            release_freed_memory()
        if archive.path != self._folder.journal.snapshot or archive.run.signed != self.run.signed:
            self.save_snapshot()
        while (entry := self._folder.journal.read_after(self.history.head)) and self.run.accepts(entry[0]):
            if not self.apply(*entry):
                raise diverged(self.history.step)
        self._snapshot_step = archive.history.step

    def cut(self) -> Cut | None:
        work = self.work
        if not work.unsent.samples:
            return None
        if work.cuts and work.cuts[-1].tally == work.unsent:
            return work.cuts[-1]
        with contextlib.suppress(DamagedError):
            return work.add_cut(self.mode.cut(work.unsent.weight))
        self.drop_work("it is not finite")
        return None

    def drop_work(self, reason: str | None) -> None:
        if samples := self.work.unsent.samples:
            text = reason and f"Dropped this peer's work on {samples} samples: {reason}"
            self._events.emit("work_dropped", text, warning=True, step=self.history.step, samples=samples)
        self.work.clear()
        self.mode.drop_unsent()

    def apply(self, step: Step, result: Sequence[bytes], aside: AbstractContextManager[None] | None = None) -> bool:
        """Whether the shared weights are still finite. The slow part, which leaves the work alone, runs in `aside`."""
        weights = None
        try:
            with aside or contextlib.nullcontext():
                self.mode.apply(step.record, result)
                merged = fingerprint(self.mode.shared_parameters(), self.mode.tensors.shared_buffers)
            self._account_for(step.record)
            self.history.append(step)
            weights = merged
        finally:
            self.weights = weights
        return weights is not None

    def _account_for(self, record: Record) -> None:
        work, named = self.work, record.works.get(self._key.peer_id)
        cut = next((cut for cut in work.cuts if named and cut.number == named.number), None)
        work.cuts.clear()
        if cut:
            self.mode.settle(cut.encoded)
            work.unsent, work.steps_missed = work.unsent.minus(cut.tally), 0
            if work.unsent.samples and self.mode.changes_model and not self.run.rules.overlap:
                self.drop_work(None)  # a long batch that was under way at the cut
        elif named:  # from before a restart: what is left of it cannot be told apart, and must not count twice
            work.clear()
            self.mode.drop_unsent()
        elif work.unsent.samples:
            work.steps_missed += 1
            if work.steps_missed > self.mode.steps_of_grace:
                self.drop_work(f"step {record.step} was made without it")

    def restore(self) -> Path | None:
        """Rebuilds the state at our head from this peer's own disk. Returns the file that it started from."""
        history = self.history
        self.drop_work("this peer's weights were not finite")
        for path in (self._folder.journal.snapshot, self._folder.backup):
            try:
                self.load(Archive.open(path).verified())
            except (DamagedError, FileNotFoundError):
                continue
            while self.history.step < history.step and (entry := self._folder.journal.read_after(self.history.head)):
                if not self.apply(*entry):
                    raise diverged(self.history.step)
            if self.history.head.id == history.head.id:
                return path
        self.known_history, self.weights = history, None
        return None

    def load(self, archive: Archive) -> None:
        """Raises DamagedError, if at all, before it changes the shared state."""
        self._load(archive)
        release_freed_memory()

    def _load(self, archive: Archive) -> None:
        tensors = self.mode.tensors
        parameters, buffers = tensors.in_order(packing.unshard(archive.read_all("weights/")))
        weights, shared = fingerprint(parameters, buffers), packing.unshard(archive.read_all("shared/"))
        if not weights or weights.digest != archive.index.digest or not all_finite(shared.values()):
            raise DamagedError(f"{archive.path} holds weights that are not finite, or do not match their digest")
        self.mode.load_shared(parameters, packing.join(archive.index.state.get("shared"), shared))
        tensors.shared_buffers = buffers
        tensors.reset_buffers()
        self.work.clear()
        self.known_history, self.weights = History.restore(archive.index.history), weights

    def _load_own(self, backup: Archive) -> None:
        state = backup.index.state
        # Another peer's error feedback is its own to send, and would count twice.
        if backup.index.owner == self._key.peer_id and self.mode.trains and "own" in state:
            self.mode.load_own(packing.join(state["own"], packing.unshard(backup.read_all("own/"))))
            self.work.unsent = msgspec.convert(state["unsent"], Tally)
            if backup.history.head.id != self.history.head.id:  # the optimizer's state keeps; the work has been sent
                self.work.clear()
                self.mode.drop_unsent()

    def load_download(self, *, abandons_branch: bool) -> None:
        journal = self._folder.journal
        if abandons_branch and self.weights:
            step = self.history.step
            path = self._folder.forks / f"step-{step}-{self.history.head.id[:8]}.zip"
            with contextlib.suppress(SpoiltError):
                self._save(path, backup=True)
                cause = (
                    "had forked, and the other branch wins" if self.run.accepts(self.history.head) else "is rolled back"
                )
                text = f"The run {cause}. This peer's state at step {step} is kept in {path}"
                self._events.emit("fork", text, warning=True, step=step, path=str(path))
        if self.known_history:
            self.drop_work("this peer's weights are being replaced")
        self.load(archive := Archive.open(journal.download))
        if archive.index.owner or archive.run.era != self.run.era:  # not as others should be sent it
            return self.save_snapshot()
        journal.download.replace(journal.snapshot)
        self._snapshot_step = self.history.step

    def save_snapshot(self) -> None:
        self._save(self._folder.journal.snapshot, backup=False)
        self._snapshot_step = self.history.step

    def save_copy(self, path: Path) -> None:
        """The shared state alone."""
        self._save(path, backup=False)

    def tidy_journal(self) -> None:
        """Keeps a snapshot and all the steps since, within bounds, so that even a kill loses no step."""
        per_step = Scheme(self.run).most_bytes(len(self.history.head.record.works))
        kept = min(max(_JOURNAL_BYTES // per_step, _JOURNAL_STEPS[0]), _JOURNAL_STEPS[-1])
        if self.history.step - self._snapshot_step >= kept:
            self.save_snapshot()
        self._folder.journal.forget_through(self.history.step - kept)

    def back_up(self, limit: int) -> None:
        path = self._folder.backup
        with backups.rotating(path, self.history.head.id, limit):
            self._save(path, backup=True)
        self._events.emit("backup", step=self.history.step, path=str(path))

    def _save(self, path: Path, *, backup: bool) -> None:
        # Measured afresh, so that weights spoilt since the last step never replace good ones.
        if not (weights := self.measure()):
            raise SpoiltError
        shared: dict[str, packing.Stored] = {}
        own: dict[str, packing.Stored] = {}
        state = {"shared": packing.split(self.mode.shared_state(), shared, "shared")}
        if not all_finite(map(packing.made, shared.values())):
            self.weights = None
            raise SpoiltError
        if backup and (own_state := self.mode.own_state()) is not None:
            described = packing.split(own_state, own, "own")
            if all_finite(map(packing.made, own.values())):
                state |= {"own": described, "unsent": msgspec.to_builtins(self.work.unsent)}
        run_files = self.run.manifest.files if backup else ()
        entries = itertools.chain[tuple[str, bytes | Path]](
            packing.shards("weights", self.mode.tensors.named(self.mode.shared_parameters())),
            packing.shards("shared", shared),
            packing.shards("own", own if "own" in state else {}),
            ((f"files/{name}", self._folder.run_files / name) for name in run_files),
        )
        owner = self._key.peer_id if backup else None
        index = Index(
            FORMAT_VERSION, self.history.step, weights.digest, self.run.signed, self.history.save(), owner, state, {}
        )
        write_archive(path, index, entries)
        release_freed_memory()


class SpoiltError(Exception):
    """The shared state is not finite, so it was not saved."""


def diverged(step: int) -> UsageError:
    return UsageError(
        f"the run has diverged: step {step} makes the weights non-finite. Earlier state is kept: "
        "the founder can lower the learning_rate with potluck amend, and go back with potluck rollback"
    )
