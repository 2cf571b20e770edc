"""The optimizer that a training loop sees."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from potluck.peer.config.arguments import CollaborativeArguments, TrainingPeerArguments, UpdateArguments
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.optim.device import HOST, on_device_or_host
from potluck.peer.optim.inner import OptimizerFactory
from potluck.peer.optim.modes import book_count
from potluck.peer.optim.session import Session
from potluck.peer.optim.tensors import ModelTensors, all_finite, loss_and_norm
from potluck.peer.optim.work import Tally
from potluck.peer.protocol import spans
from potluck.peer.protocol.divergence import LOSS_LAG, Divergence
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.telemetry.step_log import StepReport

MOST_BAD_BATCHES = 100  # in a row; float16's loss scale settles well within this
_RESERVE_SECONDS = 2.0


class CollaborativeOptimizer(torch.optim.Optimizer):
    """Trains `model` together with the other peers of a run.

    Without `initial_peers` it founds the run. Otherwise it returns once the model holds the run's current weights.
    `optimizer` builds the wrapped optimizer from the trainable parameters. `on_step` is called, on another thread,
    after every step of the run. `frozen` names the frozen weights, such as by a hash of their files, in place of a
    hash of their values. `bootstrap` is for a caller that had to read the run before it could build the model.
    """

    global_step: int  # the steps of the run that the model has taken in
    _step_supports_amp_scaling = True  # or GradScaler would skip step() on an overflow, and leave the gradients

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerFactory,
        collab_args: CollaborativeArguments | None = None,
        peer_args: TrainingPeerArguments | None = None,
        update_args: UpdateArguments | None = None,
        *,
        on_step: Callable[[StepReport], None] | None = None,
        frozen: str | None = None,
        bootstrap: Bootstrap | None = None,
    ) -> None:
        with contextlib.ExitStack() as cleanup:
            self._bootstrap = bootstrap or cleanup.enter_context(
                Bootstrap(peer_args or TrainingPeerArguments(), collab_args or CollaborativeArguments(), trains=True)
            )
            _exit_on_sigterm(cleanup)
            self.session = Session(
                ModelTensors.of(model, frozen), optimizer, self._bootstrap, update_args or UpdateArguments(), on_step
            )
            self._engine = self.session.engine
            self._replica = self.session.replica
            inner = self._replica.mode.inner.optimizer
            super().__init__(inner.param_groups, inner.defaults)
            self.state = inner.state
            cleanup.enter_context(self.session)
            self._cleanup = cleanup.pop_all()
        self._stale_batch = False
        self._placed = False
        self._last_good_batch: int | None = None  # the step at which it was taken
        self._collapsed_at: str | None = None  # the id of the last step from which local steps went wrong
        self._seconds_per_sample = 0.0
        self._batches_timed = 0
        self._waited = 0.0
        with self._engine.between_merges():
            self._take_stock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leaves the run and writes a backup. The model is left holding the shared weights."""
        self._cleanup.close()
        if self._replica.known_history:
            self.global_step = self._replica.history.step

    @property
    def finished(self) -> bool:
        """Whether the run has reached its `total_steps` or `total_samples`."""
        return self._engine.ended and self.global_step == self._replica.history.step

    @property
    def maddrs(self) -> list[str]:
        """What others pass as `initial_peers`."""
        return self._bootstrap.entrances

    @property
    def invite(self) -> str | None:
        """What others pass as `invite`, if the run is private."""
        return self._bootstrap.guest_invite.token if self._bootstrap.guest_invite else None

    def shared_weights(self) -> contextlib.AbstractContextManager[int]:
        """For evaluation and export: inside this block the model holds the weights that all peers share."""
        engine, replica = self._engine, self._replica
        with engine.lock:
            if replica.divergence and not self.session.closed:  # or the caller would save ruined weights
                engine.park_until(lambda: not replica.divergence)
        return self.session.shared_weights()

    def take_samples(self, count: int) -> list[int]:
        """The positions of `count` samples that no other peer reads. Take them modulo the data's size."""
        engine, replica = self._engine, self._replica
        self._check_count("count", count)
        with engine.holding_up_loop():

            def available() -> spans.Spans:
                unread = replica.history.head.record.unread
                free = spans.without(unread, replica.work.gaps) if engine.ended else replica.work.available(unread)
                return spans.first(free, count)

            expected = min(int(engine.rate * _RESERVE_SECONDS), replica.target)
            engine.reserve = max(4 * count, expected)

            def ready() -> bool:
                return engine.begun and not replica.divergence and spans.size(available()) == count

            if not ready():
                engine.report_progress()
                self._wait_for_samples(ready)
            return replica.work.hand_out(available())

    def skip_samples(self, start: int, stop: int) -> None:
        """Tells the run that no peer has a sample at these positions. Those that have been taken are given back."""
        if not 0 <= start <= stop <= spans.END or stop - start > spans.MOST_SKIPPED:
            raise UsageError(f"cannot skip from position {start} to {stop}: at most 2**37 at once, below 2**53")
        with self._engine.holding_up_loop():
            work = self._replica.work
            before = work.gaps
            work.skip(start, stop)
            if spans.common(work.gaps, self._replica.history.head.record.unread) != before:
                self._engine.report_progress()

    def _wait_for_samples(self, ready: Callable[[], bool]) -> None:
        engine, replica = self._engine, self._replica
        if threading.current_thread() is not self._loop_thread:  # a prefetcher cannot lend out the model
            while not engine.lock.wait_for(ready, 1.0):
                self._check_open()
            return
        began, head = time.perf_counter(), replica.history.head
        midway = any(parameter.grad is not None for parameter in replica.mode.tensors.parameters)
        in_vain = replica.mode.changes_model and not replica.run.rules.overlap  # a batch that begins after the offer
        engine.park_until(lambda: ready() and not (in_vain and engine.offered and not engine.ended))
        self._stale_batch |= midway and replica.mode.changes_model and replica.history.head is not head
        self._waited += time.perf_counter() - began

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Tensor | float] | None = None,
        *,
        batch_size: int,
        weight: float | None = None,
        loss: Tensor | float | None = None,
        grad_norm: float | None = None,
    ) -> Tensor | float | None:
        """Takes and clears the gradients of one batch's mean loss, and makes a step of the run when one is due.

        `weight` is what that mean is over, such as scored tokens, and defaults to `batch_size`. `loss` is reported.
        It waits for the device once, to learn whether the batch is finite. A loop that has already read the loss and
        the norm of the gradients spares that by passing both as numbers.
        """
        self._check_count("batch_size", batch_size)
        weight = float(batch_size if weight is None else weight)
        if not 0 <= weight <= 1e15:
            raise UsageError(f"weight must be between 0 and 1e15, got {weight}")
        if closure:
            with torch.enable_grad():
                loss = closure()
        engine, replica = self._engine, self._replica
        reported, grad_norm, finite = self._measure(loss, grad_norm)  # without the lock, since it waits for the device
        with engine.holding_up_loop(), torch.no_grad():
            replica.mode.inner.check_rates_untouched()
            replica.mode.lane.follow_loop()
            if not engine.ended:
                self._take_batch(int(batch_size), weight, reported, grad_norm, finite)
            for parameter in replica.mode.tensors.parameters:
                parameter.grad = None
            engine.report_progress()
            engine.park_until(self._may_compute)
            self._take_stock()
        return loss

    def _check_open(self) -> None:
        if self.session.closed:
            raise UsageError("this optimizer has been closed")

    def _check_count(self, name: str, count: int) -> None:
        self._check_open()
        if count != int(count) or not 1 <= count <= 2**32:
            raise UsageError(f"{name} must be a whole number from 1 to 2**32, got {count}")

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self._replica.mode.tensors.parameters if p.grad is not None]

    @torch.no_grad()
    def _measure(self, loss: Tensor | float | None, norm: float | None) -> tuple[float | None, float, bool]:
        """The loss, the gradients' norm, and whether all are finite."""
        gradients = self._gradients()
        if (scale := getattr(self, "grad_scale", None)) is not None:  # set by GradScaler during its step()
            norm = None
            for gradient in gradients:
                gradient.div_(scale.to(gradient.device))
        if norm is None or isinstance(loss, Tensor):
            loss, norm = loss_and_norm(loss, gradients)
        return loss, float(norm), math.isfinite(loss or 0.0) and (math.isfinite(norm) or all_finite(gradients))

    def _take_batch(self, batch_size: int, weight: float, loss: float | None, norm: float, finite: bool) -> None:
        engine, replica = self._engine, self._replica
        mode, work = replica.mode, replica.work
        positions, stale, self._stale_batch = work.hand_back(batch_size), self._stale_batch, False
        if stale or mode.non_finite or replica.divergence:
            return
        if weight and not self._gradients():
            raise UsageError("step() found no gradients: call it after backward(), and before any zero_grad()")
        seconds = max(time.perf_counter() - self._batch_began - self._waited, 1e-9)
        engine.count_batch(batch_size, seconds)
        if not (weight and finite):
            work.unsent = work.unsent.plus(Tally(positions=positions))
            return self._drop_batch(batch_size) if weight else None
        if not (self._placed or engine.merging):
            self._place_books()
        with contextlib.ExitStack() as if_interrupted:
            if mode.changes_model:  # half a batch spoils a sum of gradients; half a local step is still progress
                if_interrupted.callback(replica.drop_work, "a batch was only half taken")
            mode.take_gradients(weight, replica.run.lr_factor(replica.history.step + 1, replica.history), norm)
            scored = 0.0 if loss is None else weight
            work.unsent = work.unsent.plus(Tally(batch_size, 1, weight, (loss or 0.0) * scored, scored, positions))
            if_interrupted.pop_all()
        replica.bad_batches, self._last_good_batch = 0, replica.history.step
        seconds = max(time.perf_counter() - self._batch_began - self._waited, 1e-9)
        self._batches_timed += 1  # the first is forgotten, since it can include compiling
        alpha = self._bootstrap.collab_args.performance_ema_alpha if self._batches_timed > 2 else 1.0
        self._seconds_per_sample += alpha * (seconds / batch_size - self._seconds_per_sample)
        engine.rate = 1 / self._seconds_per_sample

    def _place_books(self) -> None:
        """After the first batch, which shows how much of the device the loop itself needs."""
        mode, on_host = self._replica.mode, self._bootstrap.collab_args.reuse_grad_buffers
        self._placed = True
        if mode.lane.device == HOST or on_host:
            return
        # Where the engine may not use the device beside the loop, it could not merge beside it either.
        if not (mode.lane.concurrent or mode.changes_model):
            return
        if on_host is False or mode.books_fit():
            on_device_or_host(mode.lane.device, mode.move_books)
        if mode.home == HOST and mode.lane.concurrent:
            self._say_offloaded()

    def offload(self) -> bool:
        """Moves what the optimizer keeps on the device beside the wrapped one's state to the host. False if nothing."""
        mode = self._replica.mode
        with self._engine.between_merges(), torch.no_grad():
            self._placed = True
            if mode.home == HOST:
                return False
            self._replica.saver.release()  # or a save would keep them
            mode.move_books(HOST)
        self._say_offloaded()
        return True

    def _say_offloaded(self) -> None:
        mode = self._replica.mode
        size = 4 * mode.scheme.size * book_count(mode.run.rules) / 1e6
        cost = "each batch's gradient crosses to it: raise gradient_accumulation_steps"
        cost = cost if mode.changes_model else "a step takes longer"
        text = f"{mode.lane.device} has no room for {size:,.0f} MB more, which stay in host memory, so {cost}"
        self._bootstrap.events.emit("offloaded", text, warning=True)

    def _drop_batch(self, batch_size: int) -> None:
        replica, events, tensors = self._replica, self._bootstrap.events, self._replica.mode.tensors
        replica.bad_batches += 1
        if replica.bad_batches >= MOST_BAD_BATCHES:
            return self._give_up_on_weights()
        text = "Dropped a batch whose loss or gradients are not finite" if replica.bad_batches == 1 else None
        events.emit("batch_dropped", text, warning=True, step=replica.history.step, samples=batch_size)
        tensors.reset_buffers()  # the forward pass may have left running statistics non-finite
        if all_finite(tensors.parameters):
            return
        if replica.mode.changes_model:
            self._engine.want_restore()
        else:
            self._drop_progress("this peer's weights were not finite")
            text = "This peer's weights were not finite; restored them from the shared ones"
            events.emit("restored", text, warning=True, step=replica.history.step)

    def _give_up_on_weights(self) -> None:
        """They are at fault, and not this peer's data or precision, if the last ones worked and nobody goes on."""
        replica, last_good = self._replica, self._last_good_batch
        text, replica.bad_batches = f"{MOST_BAD_BATCHES} batches in a row were not finite", 0
        have_changed = last_good is not None and 0 < replica.history.step - last_good <= LOSS_LAG
        if replica.work.unsent.samples and not replica.mode.changes_model:
            self._drop_progress(f"{text} after it")
        elif have_changed and replica.rules.detect_divergence:
            self._halt(Divergence.at(replica.history, "the loss is not finite"))
        else:
            replica.bad_batches = MOST_BAD_BATCHES  # so that the weights stay in doubt
            raise PotluckError(f"{text}: check the data, precision and learning_rate")

    def _drop_progress(self, reason: str) -> None:
        """In local mode. If the next attempt at the same step goes the same way, the run cannot go on as it is."""
        replica, before, self._collapsed_at = self._replica, self._collapsed_at, self._replica.history.head.id
        replica.drop_work(reason)
        if before == self._collapsed_at and replica.rules.detect_divergence:
            self._halt(Divergence.at(replica.history, "local steps from there give no finite loss", ruined_steps=0))

    def _halt(self, divergence: Divergence) -> None:
        self._last_good_batch = self._collapsed_at = None
        if not self._engine.merging:  # or the run is going on, and the fault is this peer's own
            self._replica.halt(divergence)
            self._engine.report_divergence()

    def _may_compute(self) -> bool:
        engine, work, rules = self._engine, self._replica.work, self._replica.run.rules
        if engine.ended or (engine.offered and not rules.overlap):
            return engine.ended
        if not engine.begun or self._replica.divergence:
            return False
        # With a whole step's samples of its own in hand, a peer has nothing to gain by running further ahead.
        on_their_way = work.contributions[-1].tally.samples if engine.offered and work.contributions else 0
        return work.unsent.samples - on_their_way < self._replica.target

    def _take_stock(self) -> None:
        with self._engine.lock, torch.no_grad():
            replica = self._replica
            if not self._engine.merging:
                replica.mode.refresh_model()
                self.global_step = replica.history.step
            replica.mode.inner.set_rates(replica.run.lr_factor(self.global_step + 1, replica.history))
            self._batch_began = time.perf_counter()
            self._waited = 0.0
            self._loop_thread = threading.current_thread()

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise UsageError("the optimizer's state is the run's: it is resumed from state_path, or fetched from a peer")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "global_step"):
            raise UsageError("the parameters of a run are fixed when it is founded")
        super().add_param_group(param_group)


def _exit_on_sigterm(cleanup: contextlib.ExitStack) -> None:
    """By default SIGTERM ends Python without unwinding, so no backup would be written."""

    def unwind(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    def restore() -> None:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is unwind:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, unwind)
        cleanup.callback(restore)
