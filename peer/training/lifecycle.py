"""What trainers and auxiliary peers alike do on arriving in a language model run, during it, and on leaving."""

import shutil

from safetensors import SafetensorError

from potluck.peer.errors import PotluckError, one_line
from potluck.peer.optimizer.participation import Participation
from potluck.peer.settings import multiaddrs
from potluck.peer.settings.arguments import AuxiliaryPeerArguments
from potluck.peer.training import notes
from potluck.peer.training.evaluation import evaluate
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.samples import Samples
from potluck.peer.training.task import Task

_WHO_CAN_JOIN = ("On this machine only, others", "On this network, others", "Others")


class Lifecycle:
    def __init__(self, task: Task, hardware: Hardware, held_out: Samples | None) -> None:
        self._task, self._hardware, self._held_out = task, hardware, held_out
        self._events, self._exported = task.membership.events, 0

    def before_founding(self) -> None:
        """Measured before there is a swarm to keep waiting."""
        if self._task.membership.run is None:
            self._evaluate(0)

    def arrive(self, participation: Participation) -> None:
        membership = participation.membership
        hosts = not membership.joining or isinstance(membership.peer_args, AuxiliaryPeerArguments)
        if hosts and membership.maddrs and not participation.engine.ended:
            who = _WHO_CAN_JOIN[multiaddrs.reach(membership.maddrs[0])]
            print(f"{who} can join with:\n\n  {self._task.join_line()}\n", flush=True)  # no event: it holds the invite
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
        if self._held_out:
            score = evaluate(self._task.model, self._held_out, self._task.args, self._hardware)
            self._events.emit(
                "eval", f"At step {step}: {score}", step=step, loss=score.loss, perplexity=score.perplexity
            )

    def _export(self, step: int) -> None:
        task, target = self._task, self._task.membership.folder.model
        new, old = target.with_name("model.partial"), target.with_name("model.old")
        try:
            shutil.rmtree(new, ignore_errors=True)
            task.model.save_pretrained(new)
            for path in task.tokenizer_files():
                shutil.copyfile(path, new / path.name)
            (new / notes.NAME).write_bytes(notes.describe(step, task.args, task.corpus))
            if target.exists():
                shutil.rmtree(old, ignore_errors=True)
                target.rename(old)
            new.rename(target)
            shutil.rmtree(old, ignore_errors=True)
        except (OSError, ValueError, SafetensorError) as error:
            raise PotluckError(f"cannot write {target}: {one_line(error)}") from error
        self._exported = step
        self._events.emit("export", step=step, path=str(target))
