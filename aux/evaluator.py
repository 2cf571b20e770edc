"""The held-out loss every `eval_steps`, measured beside the rounds. One that falls due during another is skipped."""

import time
from typing import Any

import msgspec

from potluck.aux.jobs import Job
from potluck.aux.workers.evaluate import EvaluationOrder
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import PotluckError, one_line
from potluck.peer.optim import packing
from potluck.peer.optim.replica import Replica
from potluck.peer.optim.saving import NonFiniteError, Save
from potluck.peer.optim.tensors import shared_tensors
from potluck.peer.protocol.history import Step
from potluck.peer.runtime.observer import Applied, Observer
from potluck.peer.training.evaluation import Score
from potluck.peer.training.lifecycle import Lifecycle
from potluck.peer.training.workload import Workload

_UNASKED_SECONDS = 30  # between measurements that nobody has asked for, since each starts a process


class Evaluator(Observer):
    """Copies the weights of a step that is due, and has a background job measure them."""

    def __init__(self, workload: Workload, replica: Replica, lifecycle: Lifecycle) -> None:
        self._workload = workload
        self._replica = replica
        self._folder = workload.bootstrap.folder
        self._events = workload.bootstrap.events
        self._weights = self._folder.root / "journal" / "evaluating.zip"
        self._measured = self._weights.with_name("evaluated.zip")
        self._lifecycle = lifecycle
        self._began = time.monotonic()
        self._result: tuple[Step, float] | None = None  # of the weights in _measured
        self._saving: tuple[Save, EvaluationOrder] | None = None  # the job begins once its weights are written
        self._job: Job | None = None
        self._step: Step | None = None

    def _is_due(self, step: int) -> bool:
        schedule, history = self._workload.schedule, self._replica.history
        if schedule.eval_steps.ends_with(step, history):
            return True
        unasked = "eval_steps" not in self._workload.args.stated() and not self._lifecycle.measures_quickly
        rested = time.monotonic() - self._began > _UNASKED_SECONDS
        return unasked and rested and schedule.suggests_eval(step - 1, step, history)

    def on_step(self, applied: Applied) -> None:
        step = applied.step.record.step
        if not self._is_due(step) or self._replica.run.ends_by(self._replica.history):
            return  # the last step is measured on leaving
        self.tend()
        try:
            if not (self._job or self._saving) and (corpus := self._workload.measured_on(step)):
                self._begin(corpus)
        except (PotluckError, OSError, NonFiniteError) as error:
            self._end_job()
            self._say_failed(step, one_line(error))

    def _begin(self, corpus: Corpus) -> None:
        factory, self._step = msgspec.to_builtins(self._workload.factory.packed()), self._replica.history.head
        self._began = time.monotonic()
        order = EvaluationOrder(str(self._weights), factory, corpus, self._step.record.step)
        self._saving = self._replica.save_copy(self._weights, weights_only=True), order

    def _start_job(self, save: Save, order: EvaluationOrder) -> None:
        self._saving = None
        try:
            save.check()
            self._job = Job(EvaluationOrder.__module__, order, self._folder.jobs_log)
        except (PotluckError, OSError, NonFiniteError) as error:
            self._end_job()
            self._say_failed(order.step, one_line(error))

    def _say_failed(self, step: int, cause: str) -> None:
        text = f"Cannot measure the held-out loss at step {step}: {cause}"
        self._events.emit("eval_failed", text, warning=True, step=step)

    def tend(self) -> None:
        if self._saving and self._saving[0].done.is_set():
            self._start_job(*self._saving)
        if not (self._job and self._step and (answer := self._job.answer())):
            return
        step = self._step.record.step
        if answer.failure or answer.value["loss"] is None:
            self._say_failed(step, answer.failure or "it is not finite")
        elif self._replica.history.holds(step, self._step.id):
            self._lifecycle.record(step, score := Score(**answer.value))
            if not self._result:
                self._weights.replace(self._measured)
                self._result = self._step, score.loss
        self._end_job()

    def keep_if_best(self) -> None:
        """Is called without the engine's lock, since an export takes a while."""
        if not self._result:
            return
        step, loss = self._result
        if self._replica.history.holds(step.record.step, step.id):
            self._lifecycle.keep_if_best(self._measured_model, step.record.step, loss, self._replica)
        self._measured.unlink(missing_ok=True)
        self._result = None

    def _measured_model(self) -> Any:
        model = self._workload.factory.holder()
        packing.read_weights(Archive.open(self._measured), shared_tensors(model))
        return model

    def close(self) -> None:
        self._end_job()
        self._measured.unlink(missing_ok=True)

    def _end_job(self) -> None:
        if self._job:
            self._job.end()
            self._job = None
        self._weights.unlink(missing_ok=True)
