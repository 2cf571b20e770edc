"""The held-out loss every `eval_steps`, measured beside the rounds. One that falls due during another is skipped."""

import shutil
from typing import Any

import msgspec

from potluck.aux.jobs import Job
from potluck.aux.workers.evaluate import Order
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import PotluckError, one_line
from potluck.peer.optimizer import packing
from potluck.peer.optimizer.replica import Replica
from potluck.peer.protocol.history import Step
from potluck.peer.storage import files
from potluck.peer.training.evaluation import Score, report
from potluck.peer.training.workload import Workload


class Evaluator:
    def __init__(self, workload: Workload, replica: Replica) -> None:
        self._workload, self._replica, self._every = workload, replica, workload.schedule.eval_steps
        self._folder, self._events = workload.membership.folder, workload.membership.events
        self._weights = self._folder.root / "journal" / "evaluating"
        self._job: Job | None = None
        self._step: Step | None = None
        self._events.listeners.append(self._hear)

    def _hear(self, event: dict[str, Any]) -> None:
        if event["event"] != "step" or event["step"] % self._every or self._replica.run.ends_by(event["step"]):
            return  # the last step is measured on leaving
        self.tend()
        try:
            if self._job is None and (corpus := self._workload.corpus(event["step"])):
                self._begin(corpus)
        except (PotluckError, OSError) as error:
            self.close()
            self._say_failed(event["step"], one_line(error))

    def _begin(self, corpus: Corpus) -> None:
        mode, folder = self._replica.mode, self._folder
        self.close()
        for name, data in packing.shards(self._weights.name, mode.tensors.named(mode.shared_parameters())):
            files.write(self._weights.parent / name, data, durable=False)
        blueprint = msgspec.to_builtins(self._workload.blueprint.packed())
        order = Order(str(self._weights), blueprint, corpus, self._replica.history.step)
        self._job, self._step = Job(Order.__module__, order, folder.jobs_log), self._replica.history.head

    def _say_failed(self, step: int, cause: str) -> None:
        text = f"Cannot measure the held-out loss at step {step}: {cause}"
        self._events.emit("eval_failed", text, warning=True, step=step)

    def tend(self) -> None:
        if not (self._job and self._step and (answer := self._job.answer())):
            return
        self.close()
        step = self._step.record.step
        if answer.failure or answer.value["loss"] is None:
            self._say_failed(step, answer.failure or "it is not finite")
        elif self._replica.history.holds(step, self._step.id):
            report(self._events, step, Score(**answer.value))

    def close(self) -> None:
        if self._job:
            self._job.end()
            self._job = None
        shutil.rmtree(self._weights, ignore_errors=True)
