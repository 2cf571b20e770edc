"""What trainers and auxiliary peers alike do on arriving in a language model run, during it, and on leaving."""

import shutil

from safetensors import SafetensorError

from potluck.peer.errors import PotluckError, one_line
from potluck.peer.optimizer.participation import Participation
from potluck.peer.settings.arguments import AuxiliaryPeerArguments
from potluck.peer.training import models, notes
from potluck.peer.training.evaluation import evaluate, report
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.task import Task


class Lifecycle:
    def __init__(self, task: Task, hardware: Hardware) -> None:
        self._task, self._hardware = task, hardware
        self._events, self._exported = task.membership.events, 0

    def before_founding(self) -> None:
        """Measured before there is a swarm to keep waiting."""
        if self._task.membership.run is None:
            self._evaluate(0)
            args = self._task.args
            if args.warmup_steps > args.total_steps:
                text = f"warmup_steps is {args.warmup_steps}, so the run ends before it reaches its learning_rate"
                self._events.say(text, warning=True)
        elif self._task.corpus(0):
            self._task.samples(0, held_out=True)  # so that a fault in it shows now, and not at the run's end

    def arrive(self, participation: Participation) -> None:
        membership = participation.membership
        hosts = isinstance(membership.peer_args, AuxiliaryPeerArguments) or membership.is_founder
        if hosts and self._task.args.do_train and membership.entrances and not participation.engine.ended:
            self._task.invitation().show()
        self._exported = participation.replica.history.step

    def export_if_due(self, participation: Participation) -> None:
        every = self._task.args.save_steps
        if participation.replica.history.step // every > self._exported // every:
            with participation.shared_weights() as step:
                self._export(step)

    def leave(self, participation: Participation) -> None:
        participation.close()
        replica = participation.replica
        if not replica.weights:
            return
        step = replica.history.step
        self._export(step)
        if participation.engine.ended:
            self._evaluate(step)
        text = "The run is complete at" if participation.engine.ended else "Left the run at"
        event = "finished" if participation.engine.ended else "stopped"
        self._events.emit(event, f"{text} step {step}; the model is in {self._task.membership.folder.model}", step=step)

    def _evaluate(self, step: int) -> None:
        if self._task.corpus(step):
            score = evaluate(self._task.model, self._task.samples(step, held_out=True), self._task.args, self._hardware)
            report(self._events, step, score)

    def _export(self, step: int) -> None:
        task, target = self._task, self._task.membership.folder.model
        new = target.with_name("model.partial")
        try:
            shutil.rmtree(new, ignore_errors=True)
            models.export(task.model, task.membership.folder.run_files, new)
            (new / notes.NAME).write_bytes(notes.describe(step, task.args, task.corpus(step)))
            # File by file, so that a user's model card stays. The notes go first: they mark the folder as ours.
            target.mkdir(exist_ok=True)
            for path in sorted(new.iterdir(), key=lambda path: path.name != notes.NAME):
                path.replace(target / path.name)
            new.rmdir()
        except (OSError, ValueError, SafetensorError) as error:
            raise PotluckError(f"cannot write {target}: {one_line(error)}") from error
        self._exported = step
        self._events.emit("export", step=step, path=str(target))
