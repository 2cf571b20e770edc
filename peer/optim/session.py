"""A model's place in a run, whether it is trained here or only kept up to date."""

import atexit
import contextlib
from collections.abc import Callable, Iterator
from typing import Self

import torch

from potluck.peer.config.arguments import UpdateArguments
from potluck.peer.config.schedule import check_decay, check_one_length
from potluck.peer.optim.device import device_name
from potluck.peer.optim.engine import Engine
from potluck.peer.optim.gradients import GradientMode
from potluck.peer.optim.inner import Inner, OptimizerFactory
from potluck.peer.optim.local import LocalMode
from potluck.peer.optim.replica import Replica
from potluck.peer.optim.saving import NonFiniteError
from potluck.peer.optim.tensors import ModelTensors, check_same_model
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.reporter import Reporter
from potluck.peer.telemetry.step_log import StepReport


class Session:
    """Puts a peer together: the replica of a model, the engine that keeps it in step, and the reporter.

    `start` returns once the model stands at the head of the run. However the session ends, `close` leaves a backup of
    the last sound step, and the shared weights in the model.
    """

    def __init__(
        self,
        tensors: ModelTensors,
        optimizer: OptimizerFactory | None,
        bootstrap: Bootstrap,
        update_args: UpdateArguments,
        on_step: Callable[[StepReport], None] | None = None,
    ) -> None:
        self.bootstrap = bootstrap
        inner = Inner(optimizer, tensors.parameters) if optimizer else None
        check_one_length(update_args)
        if run := bootstrap.connect(update_args):
            run.complete(update_args)
            check_same_model(tensors.spec, run.manifest.model)
            if inner:
                inner.check_same(run.manifest.optimizer)
        else:
            assert inner is not None
            check_decay(update_args)
            run = bootstrap.found(update_args.shared(), tensors.spec, inner.spec)

        kind = LocalMode if run.rules.sync == "local" else GradientMode
        mode = kind(run, tensors, inner, bootstrap.profile.trains, bootstrap.folder.journal.outgoing)
        self.replica = Replica(mode, bootstrap.key, bootstrap.folder, bootstrap.events, is_founder=bootstrap.is_founder)
        self.engine = Engine(bootstrap, self.replica)
        self.reporter = Reporter(bootstrap, self.replica, device_name(mode.lane.device), on_step)
        self.engine.observers.append(self.reporter)
        self.closed = False
        atexit.register(self.close)

    def start(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            with torch.no_grad():
                self.bootstrap.join(self.replica, self.engine)
            with self.engine.between_merges(), torch.no_grad():
                self.replica.mode.refresh_model()
            on_failure.pop_all()
        return self

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        atexit.unregister(self.close)
        replica = self.replica
        try:
            self.engine.stop()
        finally:
            if replica.weights and self.engine.started:  # state that is only half loaded must not replace its source
                with torch.no_grad(), contextlib.suppress(NonFiniteError):  # the journal leads to the last good step
                    replica.back_up(self.bootstrap.peer_args.save_total_limit)
                    replica.mode.drop_unsent()
                    replica.mode.refresh_model()
                    replica.mode.tensors.reset_buffers()
            replica.finish_saves()
        self.engine.raise_late_failure()

    def wait_for_step(self, step: int, timeout: float) -> None:
        with self.engine.lock:
            self.engine.park_until(lambda: self.replica.history.step >= step or self.engine.ended, timeout)

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[int]:
        """Has the model hold the weights that all peers share, and gives their step."""
        tensors, stack = self.replica.mode.tensors, contextlib.ExitStack()
        try:
            with self.engine.between_merges(), torch.no_grad():
                stack.enter_context(self.engine.holding_model())
                stack.enter_context(self.replica.mode.showing_shared())
                stack.callback(tensors.reset_buffers, [buffer.clone() for buffer in tensors.live_buffers()])
                tensors.reset_buffers()
                step = self.replica.history.step
            yield step
        finally:
            with self.engine.between_merges(), torch.no_grad():
                stack.close()
