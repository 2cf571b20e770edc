"""The threads that keep a replica in step with the swarm, and how a training loop shares the replica with them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from potluck.peer.config.schedule import Extent, backup_interval
from potluck.peer.errors import DamagedError, PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.optim.replica import Replica
from potluck.peer.optim.saving import NonFiniteError
from potluck.peer.optim.timing import Occupancy, PrepareTiming, Ticker
from potluck.peer.protocol import notes, spans
from potluck.peer.protocol.messages import Offer
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.observer import Applied, Observer

_LINGER_SECONDS = 3.0  # on leaving early; well inside the ten that Docker allows before it kills
_ROUND_NOTES = (notes.Prepare, notes.Resume, notes.Reject, notes.Apply, notes.Ended)
_IN_ORDER = (*_ROUND_NOTES, notes.Amended, ipc.Load, ipc.SaveSnapshot, ipc.Connected)
_IDLE_SECONDS = 120


class Engine:
    """Keeps a replica in step with the swarm: it prepares contributions, applies steps, and loads downloaded state.

    One thread listens to the network process, and passes on at once what takes no time. The other makes every change
    to the shared state, in order and under `lock`. Signals interrupt neither, so a Ctrl-C cannot leave a step half
    applied. Whatever touches the model waits until the training loop is parked between two batches, and long work
    that does not touch it releases the lock.
    """

    def __init__(self, bootstrap: Bootstrap, replica: Replica) -> None:
        self._bootstrap = bootstrap
        self.replica = replica
        self._link = bootstrap.link
        self._events = bootstrap.events
        self.lock = threading.Condition()
        self._thread = self._thread_for("engine", self._serve)
        self._listener = self._thread_for("listener", self._listen)
        self._listening = True
        self._parked = True
        self._closing = False
        self._at_head = False
        self._aside = False  # the engine is at work without the lock
        self._ticker = Ticker(partial(self._link.send, notes.Working()))
        self._backlog: deque[ipc.ToMain] = deque()
        self._failure: Exception | None = None
        self._failure_told = False
        self._prepare_wanted: notes.Prepare | None = None
        self._timing = PrepareTiming(bootstrap.collab_args.averaging_expiration / 2)
        self._occupancy = Occupancy(time.monotonic())
        self._backup_every = self._backup_interval()
        self._restore_wanted = self._backup_due = self._tidy_due = False
        self._beats = 0
        self._observed_through = 0
        self._trainers_wanted = bootstrap.trainer_args.wait_for_trainers if bootstrap.trainer_args else 0

        self.observers: list[Observer] = []
        self.started = False
        self.begun = False  # wait_for_trainers is met
        self.offered = False  # a contribution is on its way into a step
        self.merging = False  # the shared weights are half changed, although the lock is free
        self.rate = 0.0  # samples a second
        self.reserve = 0  # positions to keep leased beyond those held

    @property
    def ended(self) -> bool:
        run, history = self.replica.run, self.replica.history
        return run.ends_by(history) and run.accepts(history.head) and not self.replica.divergence

    @contextmanager
    def caught_up(self) -> Iterator[None]:
        """Starts the threads, and holds the lock once the replica stands at the head of the run."""
        replica = self.replica
        replica.mode.lane.tick = self._ticker.tick
        replica.saver.on_done = partial(self._link.inbox.put, None)
        replica.on_non_finite = self.want_restore  # also when a duty of the auxiliary peer finds it
        self.report_progress()
        self.started = True
        self._thread.start()
        self._listener.start()
        with self.lock:
            self.park_until(lambda: self._at_head and not self._aside)
            for observer in self.observers:
                observer.on_state_loaded(abandons_branch=False)
            yield
            if replica.divergence:
                self.report_divergence()
            elif not self.begun:
                self._events.emit("waiting", f"Waiting until {self._trainers_wanted} trainers are present")

    def park_until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Lets the engine use the model until it is idle and `condition` holds. The caller holds `lock`."""

        def may_go_on() -> bool:
            idle = self._aside or not self._next_job()
            return bool(self._failure or (idle and (self.replica.weights or self.replica.divergence) and condition()))

        self._parked = True
        self._occupancy.park(time.monotonic())
        try:
            if self._next_job():
                self.lock.notify_all()
            waited = 0
            while not self.lock.wait_for(may_go_on, _IDLE_SECONDS if timeout is None else timeout) and timeout is None:
                waited += _IDLE_SECONDS
                text = self.replica.divergence or f"This peer has been waiting for the swarm for {waited // 60} minutes"
                self._events.emit("idle", str(text), warning=True)
        finally:
            self._parked = not self._bootstrap.profile.trains
            self._occupancy.go_on(time.monotonic())
        if self._failure:
            self._failure_told = True
            raise self._failure

    @contextmanager
    def holding_model(self) -> Iterator[None]:
        if threading.current_thread() is self._thread:
            raise UsageError("shared_weights() belongs in the training loop: on_step can run in the middle of a batch")
        parked, self._parked = self._parked, False
        try:
            yield
        finally:
            self._parked = parked
            self.lock.notify_all()

    @contextmanager
    def between_merges(self) -> Iterator[None]:
        """Takes the lock for a caller that reads the shared weights."""
        with self.lock:
            self.lock.wait_for(lambda: not self.merging)
            yield

    def want_restore(self) -> None:
        self._restore_wanted = True

    def count_batch(self, size: int, seconds: float) -> None:
        self._timing.count_batch(size, seconds)
        self._beats += 1

    @contextmanager
    def holding_up_loop(self) -> Iterator[None]:
        """Takes the lock for the training loop, whose time counts as waiting until it has it."""
        began = time.monotonic()
        with self.lock:
            self._occupancy.add_wait(time.monotonic() - began)
            yield

    def report_progress(self) -> None:
        history, work, rules = self.replica.known_history, self.replica.work, self.replica.run.rules
        if history and self.replica.divergence:
            self._link.send(notes.Progress(history.step, history.head.id, beats=self._beats, diverged=True))
        elif history and self.replica.weights:
            samples, need = work.unsent.samples if self.begun else 0, work.positions_held + self.reserve
            computing = self.begun and samples < self.replica.target and (rules.overlap or not self.offered)
            if computing and self.replica.mode.changes_model:
                samples += self._timing.promise
            work.gaps = spans.common(work.gaps, history.head.record.unread) if work.gaps else ()
            prepared = work.contributions[-1].tally.samples if work.contributions else 0
            figures = samples, self.rate, need, self._beats, work.gaps, prepared, False, self._timing.batch_seconds
            self._link.send(notes.Progress(history.step, history.head.id, *figures))

    def report_divergence(self) -> None:
        self._events.emit("diverged", str(self.replica.divergence), warning=True, step=self.replica.history.step)
        self.report_progress()

    def stop(self) -> None:
        """Leaves the swarm, and ends the threads."""
        with self.lock:
            self._closing = self._parked = True
            ended = self.replica.known_history is not None and self.ended
            self.lock.notify_all()
        try:
            self._link.close(self._bootstrap.collab_args.averaging_timeout if ended else _LINGER_SECONDS)
        finally:
            # Unlike a join, this lets go of the lock if an interrupt has landed just where the loop was taking it.
            with self.lock:
                while self._listener.is_alive() or self._thread.is_alive():
                    self.lock.wait(0.01)
            self.replica.saver.on_done = None  # Python starts no thread while it exits

    def raise_late_failure(self) -> None:
        """Raises a failure that came after the loop's last step."""
        if self._failure and not self._failure_told:
            raise self._failure

    def _thread_for(self, name: str, work: Callable[[], None]) -> threading.Thread:
        return threading.Thread(target=self._reporting_failure, args=(work,), name=f"potluck-{name}", daemon=True)

    def _reporting_failure(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001 - raised again in the training loop
            with self.lock:
                self._failure = self._failure or error
                self.lock.notify_all()

    def _listen(self) -> None:
        while self._listening:
            note = self._link.inbox.get()
            with self.lock:
                if self._failure or (isinstance(note, ipc.Failed | notes.Lost) and self._closing):
                    self._listening = False
                elif isinstance(note, _IN_ORDER):
                    self._backlog.append(note)
                elif note:
                    self._handle(note)
                self.lock.notify_all()

    def _serve(self) -> None:
        with self.lock, torch.no_grad():
            while not self._failure:
                if job := self._next_job():
                    self._ticker.reset()
                    try:
                        job()
                    except NonFiniteError:
                        self._restore_wanted = not self.replica.divergence
                    self.lock.notify_all()
                elif self._listening:
                    self.lock.wait(self._timing.seconds_left(time.monotonic()) if self._prepare_wanted else None)
                else:
                    return

    def _next_job(self) -> Callable[[], None] | None:
        """The first thing to do, if it can be done now."""
        mode = self.replica.mode
        device_is_free = self._parked or mode.lane.concurrent
        if self._restore_wanted:
            return self._restore if self._parked else None
        if self.replica.saver.has_news:
            return self.replica.saver.collect
        if self._tidy_due:
            return self._save_what_is_due if device_is_free else None
        if not self._backlog:
            return self._prepare if device_is_free and self._may_prepare() else None
        note = self._backlog[0]
        needs_model = isinstance(note, ipc.Load) or (isinstance(note, notes.Apply) and mode.changes_model)
        waits = not self._parked if needs_model else isinstance(note, ipc.SaveSnapshot) and not device_is_free
        return None if waits else lambda: self._handle(self._backlog.popleft())

    def _handle(self, note: ipc.ToMain) -> None:
        replica = self.replica
        match note:
            case notes.Prepare():
                self._prepare_wanted, self.offered = note, False
                self._timing.begin(min(note.samples, replica.target), time.monotonic())
            case notes.Resume():
                self._prepare_wanted, self.offered = None, False
                self._beats += self._parked or not replica.mode.changes_model
                self.report_progress()
            case notes.Apply() if replica.divergence:  # others have gone on, so the fault was this peer's own
                self._restore(trusting=True)
                self._handle(note)
            case notes.Apply() if replica.weights:
                self._apply(note)
            case ipc.Load():
                self._load(note)
            case ipc.SaveSnapshot() if replica.weights:
                replica.save_snapshot(partial(self._link.send, ipc.SnapshotSaved(replica.history.step)))
            case ipc.KeepSteps():
                replica.pinned_step = note.after
            case notes.Reject() if any(each.number == note.number for each in replica.work.contributions):
                replica.work.shunned.append(replica.work.unsent.positions)
                replica.drop_work("the leader left it out, as too far from the others'")
                self.report_progress()
            case ipc.Connected():  # by a new network process
                self._prepare_wanted, self.offered = None, False
                self._bootstrap.begin(replica)
                self.report_progress()
            case notes.Amended() if run := self._bootstrap.adopt(note.manifest):
                replica.mode.run = run
                self._backup_every = self._backup_interval()
                self._restore_wanted |= bool(replica.divergence) and not replica.rules.detect_divergence
                self.report_progress()
                for observer in self.observers:
                    observer.on_amended()
            case notes.Joined():
                replica.work.lease = note.lease
                self._timing.patience = note.patience or self._timing.patience
                self._at_head = True
                if not self.begun and note.trainers >= self._trainers_wanted:
                    self.begun = True
                    self.report_progress()
                for observer in self.observers:
                    observer.on_trainers(note.trainers)
            case notes.Ended():
                self._at_head = self.begun = True
            case ipc.Gathered() if replica.known_history:
                for observer in self.observers:
                    observer.on_gathered(note)
            case _:
                self._bootstrap.handle(note)

    def _may_prepare(self) -> bool:
        if not self._prepare_wanted or self._closing or not self.replica.weights:
            return False
        if not (self._bootstrap.profile.trains and self.begun and self.replica.mode.changes_model):
            return True
        return self._timing.is_due(self.replica.work.unsent.samples, time.monotonic(), between_batches=self._parked)

    def _prepare(self) -> None:
        replica, call = self.replica, self._prepare_wanted
        assert call is not None and replica.weights is not None
        attempt, weights, contribution = (
            call.attempt,
            replica.weights,
            replica.prepare(self._timing.wanted, call.portion),
        )
        self._prepare_wanted, self.offered = None, True
        if contribution and not contribution.encoded.packed:
            with self._beside_loop():
                contribution.encoded.pack(self._ticker.tick)
        if contribution and contribution in replica.work.contributions:  # the loop may have given its work up meanwhile
            parts = contribution.encoded.parts
            offer = Offer(weights, contribution.work)
            self._link.send(ipc.Offered(attempt, offer, str(parts.path), tuple(parts.places)))
        else:
            self._link.send(ipc.Offered(attempt, Offer(weights, None)))
        self.report_progress()

    def _apply(self, note: notes.Apply) -> None:
        replica = self.replica
        folder = self._bootstrap.folder
        if not (entry := folder.journal.read_after(replica.history.head, checked=True)):
            raise PotluckError(f"step {replica.history.step + 1} has gone from {folder.root / 'journal'}")
        beside_loop = replica.mode.trains and not replica.mode.changes_model
        ruined = replica.apply(*entry, self._beside_loop(merging=True) if beside_loop else None, note.seen_at)
        self._prepare_wanted, self.offered = None, False
        if ruined:
            self._restore()
        if not replica.weights:
            return
        self.report_progress()
        step = replica.history.step
        if step > self._observed_through:  # a repair can go over steps again
            self._observed_through = step
            times = self._occupancy.end_round(time.monotonic(), note.straggler_seconds, note.exchange_seconds)
            applied = Applied(entry[0], replica.weights.digest, note, times, self._occupancy.waiting_share, self.rate)
            for observer in self.observers:
                observer.on_step(applied)
            self._backup_due = bool(self._backup_every and self._backup_every.ends_with(step, replica.history))
        self._tidy_due = True

    def _backup_interval(self) -> Extent | None:
        return backup_interval(self._bootstrap.peer_args, self.replica.run.latest.length, self.replica.run.latest.rules)

    def _save_what_is_due(self) -> None:
        backup_due, self._backup_due, self._tidy_due = self._backup_due, False, False
        if self.replica.divergence:
            return
        self.replica.tidy_journal()
        if backup_due:
            self.replica.back_up(self._bootstrap.peer_args.save_total_limit)

    @contextmanager
    def _beside_loop(self, *, merging: bool = False) -> Iterator[None]:
        """For a large model packing and merging take seconds, in which an accelerator should not stand still."""
        self._aside, self.merging = True, merging
        self.lock.notify_all()
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()
            self._aside = self.merging = False

    def _load(self, note: ipc.Load) -> None:
        replica = self.replica
        try:
            replica.load_download(abandons_branch=note.abandons_branch)
        except DamagedError as error:
            if replica.known_history and not (replica.weights or replica.divergence):
                self._link.send(notes.NeedState())
            return self._link.send(ipc.Loaded(failure=str(error)))
        self._prepare_wanted, self.offered = None, False
        if note.abandons_branch:
            self._observed_through = 0
        self._bootstrap.report_state(replica, "downloaded", f"Fetched the model at step {replica.history.step}")
        for observer in self.observers:
            observer.on_state_loaded(abandons_branch=note.abandons_branch)
        self.report_progress()
        self._link.send(ipc.Loaded())

    def _restore(self, *, trusting: bool = False) -> None:
        self._restore_wanted = self._backup_due = self._tidy_due = False
        if source := self.replica.restore(trusting=trusting):
            text = f"Restored this peer's weights from {source}"
            self._bootstrap.report_state(self.replica, "restored", text, warning=True)
            self.report_progress()
        elif self.replica.divergence:
            self.report_divergence()
        else:
            self._events.emit("spoilt", "This peer's weights are not finite; fetching them from a peer", warning=True)
            self._link.send(notes.NeedState())
