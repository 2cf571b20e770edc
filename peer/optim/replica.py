"""This peer's copy of the run: the shared state at a step, the work not yet in one, and both on disk."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import msgspec
from torch import Tensor

from potluck.peer.checkpoint import backups
from potluck.peer.checkpoint.archive import FORMAT_VERSION, Archive, Index
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.checkpoint.forks import Forks
from potluck.peer.checkpoint.journal import MOST_STEPS, room_for_steps, steps_kept
from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.errors import DamagedError, UsageError, is_out_of_memory
from potluck.peer.optim import packing
from potluck.peer.optim.flat import Stored
from potluck.peer.optim.memory import release_freed_memory
from potluck.peer.optim.modes import Mode
from potluck.peer.optim.saving import NonFiniteError, Save, Saver, Section
from potluck.peer.optim.tensors import all_finite
from potluck.peer.optim.work import Contribution, Tally, Workbook
from potluck.peer.protocol import spans
from potluck.peer.protocol.branches import ForkPoint
from potluck.peer.protocol.divergence import Divergence, find_divergence, last_proven, rate_is_untried, spike_length
from potluck.peer.protocol.drift import DRIFT_TOLERANCE, drift
from potluck.peer.protocol.history import History, Member, Record, Step
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Fingerprint, Profile
from potluck.peer.protocol.signing import Key
from potluck.peer.telemetry.events import Events

_MOST_PINNED_STEPS = 1024
_MOST_TIME_LOST = 0.01  # to saving, while putting a snapshot off can help


class Replica:
    """A replica applies the run's steps in order, and keeps enough on disk to come back to its head after a kill.

    Its weights are either those of its history's head, or marked as missing. It is not thread-safe.
    """

    def __init__(self, mode: Mode, key: Key, folder: Folder, events: Events, *, is_founder: bool = False) -> None:
        self.mode = mode
        self.work = Workbook()
        self._key = key
        self._folder = folder
        self._events = events
        self._is_founder = is_founder
        self._forks = Forks(folder, key.peer_id, events, is_founder=is_founder)
        self.known_history: History | None = None
        self.weights: Fingerprint | None = None  # None while the shared state is missing, half changed or ruined
        self.divergence: Divergence | None = None  # the weights are ruined, and only a rollback mends them
        self.trusted: str | None = None  # the id of a step that has been found sound after all
        self.bad_batches = 0  # in a row
        self.saver = Saver(mode.lane, copies_aside=mode.trains)
        self._snapshot_step = 0  # of the last that is whole on disk
        self.pinned_step: int | None = None  # of the oldest that other peers are fetching
        self._snapshot_began = time.monotonic()
        self._lost_by_then = 0.0
        self.on_non_finite: Callable[[], None] = lambda: None
        mode.give_up = lambda: self.drop_work("an update of the model was interrupted")

    @property
    def run(self) -> Run:
        return self.mode.run

    @property
    def history(self) -> History:
        assert self.known_history is not None
        return self.known_history

    @property
    def rules(self) -> CollaborativeArguments:
        """As they stand for the next step."""
        return self.run.at(self.history.step + 1 if self.known_history else 0).rules

    @property
    def target(self) -> int:
        """The samples that the next step needs."""
        return self.run.target_after(self.history.head.record)

    @property
    def in_doubt(self) -> bool:
        """Whether the weights may be ruined, although it is too soon to say that the run has diverged."""
        if not self.rules.detect_divergence or self.history.head.id == self.trusted:
            return False
        return bool(self.bad_batches or rate_is_untried(self.history) or spike_length(self.run, self.history))

    def halt(self, divergence: Divergence) -> None:
        """Without weights, a replica neither trains nor saves."""
        self.divergence = divergence
        self.weights = None
        self.drop_work(None)
        if self.mode.trains and not self.mode.changes_model:  # no rollback would replace this peer's own moments
            self.mode.inner.optimizer.state.clear()
        self._folder.journal.note_divergence(divergence)

    def _judge(self, before: Fingerprint | None, after: Fingerprint | None) -> Divergence | None:
        if after is None:
            return Divergence.at(self.history, "the weights are not finite")
        if not self.rules.detect_divergence or self.history.head.id == self.trusted:
            return None
        return find_divergence(self.run, self.history, before.norm if before else None, after.norm)

    def found(self, profile: Profile) -> None:
        self.weights = weights = self.mode.fingerprint()
        if not weights:
            raise UsageError("the model's initial weights are not finite")
        me = self._key.peer_id
        founder = Member(me, profile.trains, profile.dialable)
        record = Record(0, self.run.id, me, (founder,), weights.digest, 0.0, 0, spans.EVERYTHING)
        self.known_history = History.starting_with(Step.open(self._key.sign_value(record)))
        self._folder.journal.keep_only(())
        self.save_snapshot()
        self.saver.collect(wait=True)

    def resume(self, stored: backups.Stored) -> None:
        """Loads stored state, and replays the steps that came after it."""
        archive = stored.newest
        self.load(archive)
        if stored.backup:
            self._load_own(stored.backup)
            release_freed_memory()
        self._snapshot_step = archive.history.step
        as_donors_serve_it = (self._folder.journal.snapshot, self.run.signed, FORMAT_VERSION)
        if (archive.path, archive.run.signed, archive.index.format_version) != as_donors_serve_it:
            self.save_snapshot()
            self.saver.collect(wait=True)
        while (entry := self._folder.journal.read_after(self.history.head)) and self.run.accepts(entry[0]):
            if divergence := self.apply(*entry):
                return self.halt(divergence)
        if self.rules.detect_divergence and (noted := self._folder.journal.divergence_at(self.history.head)):
            self.halt(noted)

    def prepare(self, least: int, portion: float = 1.0) -> Contribution | None:
        """The last one again, if it holds `least` samples and the work since then can go into a later step."""
        work = self.work
        if not (work.unsent.samples and portion):
            return None
        last = work.contributions[-1] if work.contributions else None
        if last and (last.tally == work.unsent or (self.run.rules.overlap and last.tally.samples >= least)):
            return last
        self.mode.follow(self.history.head.record)
        with contextlib.suppress(DamagedError), self.mode.lane.working():
            return work.add_contribution(self.mode.prepare(work.unsent.weight, portion))
        self.drop_work("it is not finite")
        return None

    def drop_work(self, reason: str | None) -> None:
        if samples := self.work.unsent.samples:
            text = reason and f"Dropped this peer's work on {samples} samples: {reason}"
            self._events.emit("work_dropped", text, warning=True, step=self.history.step, samples=samples)
        self.work.clear()
        self.mode.drop_unsent()

    def apply(
        self,
        step: Step,
        result: Sequence[bytes],
        aside: AbstractContextManager[None] | None = None,
        seen_at: float | None = None,
    ) -> Divergence | None:
        """Says how the step has ruined the weights, if so. The slow part, which leaves the work alone, runs `aside`."""
        weights, working = None, partial(self.mode.lane.working, beside_loop=not self.mode.changes_model)
        self.mode.follow(self.history.head.record)
        try:
            with aside or contextlib.nullcontext():
                self.saver.release()
                with working():
                    self.mode.apply(step.record, result)
                    merged = self.mode.fingerprint()
            with working():
                self._account_for(step.record)
            self.history.append(step, seen_at)
            divergence = self._judge(self.weights, merged)
            weights = None if divergence else merged
        finally:
            self.weights = weights
        return divergence

    def _account_for(self, record: Record) -> None:
        work, named = self.work, record.works.get(self._key.peer_id)
        contribution = next(
            (contribution for contribution in work.contributions if named and contribution.number == named.number), None
        )
        work.contributions.clear()
        if contribution:
            self.mode.acknowledge(contribution.encoded)
            work.unsent, work.steps_missed = work.unsent.minus(contribution.tally), 0
            if work.unsent.samples and self.mode.changes_model and not self.run.rules.overlap:
                self.drop_work(None)  # a long batch that was under way when the contribution was prepared
        elif named:  # from before a restart: what is left of it cannot be told apart, and must not count twice
            work.clear()
            self.mode.drop_unsent()
        elif work.unsent.samples:
            work.steps_missed += 1
            if work.steps_missed > self.mode.steps_of_grace:
                # If that goes on, a hint says why.
                is_news = not ((member := record.member(self._key.peer_id)) and member.delay and member.delay.steps > 1)
                self.drop_work(f"step {record.step} was made without it" if is_news else None)

    def restore(self, *, trusting: bool = False) -> Path | None:
        """Rebuilds the state at our head from this peer's own disk. Returns the file that it started from.

        If the steps themselves ruin the weights, the fault is not this peer's, and it halts, unless it is `trusting`.
        """
        history = self.history
        self.drop_work("this peer's weights were not finite")
        self.divergence = None
        self.trusted = history.head.id if trusting else self.trusted
        self._folder.journal.forget_divergence()
        self.finish_saves()
        for path in (self._folder.journal.snapshot, self._folder.backup):
            try:
                self.load(Archive.open(path).verified())
            except (DamagedError, FileNotFoundError):
                continue
            while self.history.step < history.step and (entry := self._folder.journal.read_after(self.history.head)):
                if divergence := self.apply(*entry):
                    if self.history.head.id == history.head.id and not trusting:
                        self.halt(divergence)
                        return None
                    break
            if self.weights and self.history.head.id == history.head.id:
                return path
        self.known_history = history
        self.weights = None
        return None

    def finish_saves(self) -> None:
        """Before the shared state is replaced or left, when it no longer matters whether that was sound."""
        while self.saver.busy:
            with contextlib.suppress(NonFiniteError):
                self.saver.collect(wait=True)

    def load(self, archive: Archive) -> None:
        """Straight into the shared state, which is therefore missing after a failure."""
        try:
            self._load(archive)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            device = self.mode.lane.device
            raise UsageError(f"{device} has too little memory for the run's weights and optimizer state") from None
        release_freed_memory()

    def _load(self, archive: Archive) -> None:
        mode, tensors = self.mode, self.mode.tensors
        self.weights = self.divergence = None
        self.work.clear()
        mode.drop_unsent()
        with mode.lane.working(beside_loop=False):
            packing.read_into(archive, "weights", tensors.named(mode.shared_parameters()))
            tensors.shared_buffers = [buffer.clone() for buffer in tensors.shared_buffers]  # a mode may hold the old
            packing.read_into(archive, "buffers", tensors.named_buffers())
            mode.load_shared(partial(packing.read_state, archive, "shared"))
            weights, shared = mode.fingerprint(), dict[str, Stored]()
            packing.split(mode.shared_state(), shared, "shared")
            if not (weights and _matches(weights, archive.index) and _finite(shared)):
                raise DamagedError(f"{archive.path} holds weights that are not finite, or do not match their digest")
            tensors.reset_buffers()
        self.known_history = History.restore(archive.index.history)
        self.weights = weights

    def _load_own(self, backup: Archive) -> None:
        state = backup.index.state
        # Another peer's error feedback is its own to send, and would count twice.
        if backup.index.owner == self._key.peer_id and self.mode.trains and "own" in state:
            self.mode.load_own(packing.read_state(backup, "own", self.mode.lane.device))
            self.work.unsent = msgspec.convert(state["unsent"], Tally)
            if backup.history.head.id != self.history.head.id:  # the optimizer's state keeps; the work has been sent
                self.work.clear()
                self.mode.drop_unsent()

    def load_download(self, *, abandons_branch: bool) -> None:
        journal = self._folder.journal
        if abandons_branch and self.weights:
            with contextlib.suppress(NonFiniteError):
                self._forks.give_up(self.run, self.history, self._save_branch)
        elif abandons_branch and self.divergence:  # there is nothing worth keeping
            self._events.emit("fork", "The run is rolled back, and goes on", step=self.history.step, path=None)
        if self.known_history:
            self.drop_work("this peer's weights are being replaced")
        self.finish_saves()
        had_weights = bool(self.weights or self.divergence)
        try:
            self.load(archive := Archive.open(journal.download))
        except DamagedError:
            if had_weights:
                self.restore()
            raise
        self._snapshot_step = self.history.step
        index = archive.index
        if (index.owner, archive.run.epoch, index.format_version) == (None, self.run.epoch, FORMAT_VERSION):
            journal.download.replace(journal.snapshot)
        else:  # not as others should be sent it
            self.save_snapshot()
            self.saver.collect(wait=True)

    def _save_branch(self, path: Path, fork: ForkPoint) -> None:
        save = self._save(path, backup=True, then=lambda: None)
        save.index.fork = fork
        self.saver.begin(save)
        self.saver.collect(wait=True)

    def save_snapshot(self, then: Callable[[], None] = lambda: None) -> None:
        step = self.history.step

        def saved() -> None:
            self._snapshot_step = step
            then()

        self._snapshot_began = time.monotonic()
        self._lost_by_then = self.saver.lost_seconds
        save = self._save(self._folder.journal.snapshot, backup=False, then=saved)
        if self._is_founder:  # under default settings, it has no other checkpoint to roll back to
            proven = last_proven(self.run, self.history)
            save.within = partial(backups.keeping_earlier, self._folder.journal, self.history, proven)
        self.saver.begin(save)

    def save_copy(self, path: Path, *, weights_only: bool = False) -> Save:
        """The shared state alone. The caller looks for how it ends."""
        if self.weights and self.in_doubt and not weights_only:
            raise NonFiniteError(f"the weights of step {self.history.step} may be ruined")
        save = self._save(path, backup=False, then=None)
        if weights_only:
            del save.sections["shared"], save.index.state["shared"]
        return self.saver.begin(save)

    def tidy_journal(self) -> None:
        """Keeps a snapshot and all the steps since, within bounds, so that even a kill loses no step."""
        journal, since = self._folder.journal, self.history.step - self._snapshot_step
        per_step = self.mode.scheme.most_bytes(len(self.history.head.record.works))
        kept = steps_kept(per_step, self.mode.scheme.snapshot_bytes)
        lost = (self.saver.lost_seconds - self._lost_by_then) / max(time.monotonic() - self._snapshot_began, 1e-9)
        due = since >= (kept if lost <= _MOST_TIME_LOST else min(4 * kept, MOST_STEPS))
        if due and not self.saver.is_writing(journal.snapshot):
            self.save_snapshot()
        if self.pinned_step is not None:
            most = min(2 * room_for_steps(self.mode.scheme.snapshot_bytes) // per_step, _MOST_PINNED_STEPS)
            kept = max(kept, min(self.history.step - self.pinned_step, most))
        journal.forget_through(min(self.history.step - kept, self._snapshot_step))

    def back_up(self, limit: int) -> None:
        path, step = self._folder.backup, self.history.step
        save = self._save(path, backup=True, then=lambda: self._events.emit("backup", step=step, path=str(path)))
        save.within = partial(backups.rotating, path, self.history.head.id, None if self.in_doubt else limit)
        self.saver.begin(save, changing=["own"])

    def _save(self, path: Path, *, backup: bool, then: Callable[[], None] | None) -> Save:
        mode, shared, own = self.mode, dict[str, Stored](), dict[str, Stored]()
        state = {"shared": packing.split(mode.shared_state(), shared, "shared")}
        sections = {"weights": mode.tensors.named(mode.shared_parameters()), "buffers": mode.tensors.named_buffers()}
        if self.divergence:
            raise NonFiniteError("the run has diverged")
        with mode.lane.working():
            # Looked at afresh, so that state that has become non-finite since the last step never replaces a good file.
            if not (self.weights and _finite(sections["weights"]) and _finite(shared)):
                self.weights = None
                self.on_non_finite()
                raise NonFiniteError
            if backup and (own_state := mode.own_state()) is not None:
                described = packing.split(own_state, own, "own")
                if _finite(own):
                    state |= {"own": described, "unsent": msgspec.to_builtins(self.work.unsent)}
        owner, history = self._key.peer_id if backup else None, self.history
        index = Index(
            FORMAT_VERSION, history.step, self.weights.digest, self.run.signed, history.save(), owner, state, {}
        )
        tensors: dict[str, Mapping[str, Stored]] = {**sections, "shared": shared, "own": own if "own" in state else {}}
        run_files = {name: self._folder.run_files / name for name in self.run.manifest.files if backup}
        return Save(path, index, {name: Section(t) for name, t in tensors.items()}, mode.exact, run_files, then=then)


def _matches(weights: Fingerprint, index: Index) -> bool:
    if index.mixed and index.weights:
        return drift(weights, index.weights) <= DRIFT_TOLERANCE
    # Format 1's digest was another, and its entries have hashes of their own.
    return weights.digest == index.digest or index.format_version == 1


def _finite(stored: Mapping[str, Stored]) -> bool:
    return all_finite(tensor for tensor in stored.values() if isinstance(tensor, Tensor))
