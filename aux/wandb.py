"""Keeps the job that feeds Weights & Biases running. Whatever becomes of it, training goes on."""

import shutil
import time

from potluck.aux.jobs import Answer, Job
from potluck.aux.workers.wandb_feed import FINISHING_SECONDS, WandbOrder
from potluck.peer.optim.replica import Replica
from potluck.peer.runtime.bootstrap import Bootstrap

_RETRY_SECONDS = 300
_FOLDERS_KEPT = 3


class WandbLink:
    """Starts the job, reports its failure, and starts it again after a pause."""

    def __init__(self, project: str, bootstrap: Bootstrap, replica: Replica) -> None:
        self._project = project
        self._bootstrap = bootstrap
        self._replica = replica
        self._job: Job | None = None
        self._told: Answer | None = None
        self._start_at = 0.0

    def tend(self) -> None:
        folder, events = self._bootstrap.folder, self._bootstrap.events
        if self._job is None:
            if time.monotonic() >= self._start_at:
                id = str(self._replica.history.id_at(0))[:16]
                # Every attempt leaves a folder of logs. Offline runs are named otherwise, and stay.
                for old in sorted(folder.root.glob(f"wandb/run-*-{id}*"))[:-_FOLDERS_KEPT]:
                    shutil.rmtree(old, ignore_errors=True)
                order = WandbOrder(self._project, id, str(folder.metrics_store), self._replica.run.manifest.settings)
                self._job = Job(WandbOrder.__module__, order, folder.jobs_log)
                self._told = None
        elif not self._job.running:
            answer = self._job.answer()
            cause = (answer and answer.failure) or f"see {folder.jobs_log}"
            events.emit("wandb_failed", f"Cannot log to W&B, and will try again in 5 minutes: {cause}", warning=True)
            self.close()
            self._start_at = time.monotonic() + _RETRY_SECONDS
        elif (answer := self._job.answer()) and answer.value and answer != self._told:
            self._told = answer
            events.emit("wandb", f"The W&B run {answer.value}")

    def close(self) -> None:
        if self._job:
            self._job.end(FINISHING_SECONDS)
            self._job = None
