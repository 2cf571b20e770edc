"""What trainers and auxiliary peers alike do on arriving in a run, during it, and on leaving."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from potluck.peer.config.arguments import AuxiliaryPeerArguments
from potluck.peer.devices.hardware import Hardware
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.optim.replica import Replica
from potluck.peer.optim.session import Session
from potluck.peer.protocol.divergence import Divergence, is_ruined, is_ruinous, last_proven
from potluck.peer.protocol.history import History
from potluck.peer.protocol.summary import HeldOut
from potluck.peer.training.evaluation import Score, evaluate, report
from potluck.peer.training.exporter import Best, Exporter
from potluck.peer.training.workload import LATEST, Workload

# What measurements that nobody has asked for may cost: so many seconds, and this share of the time.
_SPARE_SECONDS, _SPARE_SHARE = 1.0, 0.05


class Lifecycle:
    """Measures the held-out loss and exports the model when that is due. Ruined weights replace no earlier export."""

    def __init__(self, workload: Workload, model: Any, hardware: Hardware, runnable: Callable[[], Any] | None) -> None:
        """`runnable` gives a model with the weights of `model` that computes. Without it, nothing is evaluated."""
        self._workload = workload
        self._model = model
        self._hardware = hardware
        self._runnable = runnable
        self._bootstrap = workload.bootstrap
        self._events = workload.bootstrap.events
        self._exporter = Exporter(workload)
        self.on_held_out: list[Callable[[HeldOut], None]] = []  # each is given every finite measurement
        self._exported = self._evaluated = 0
        self._is_founder = False
        self._began = time.monotonic()
        self._unasked_seconds = 0.0
        self._eval_seconds: float | None = None  # that the last one took

    @property
    def measures_quickly(self) -> bool:
        """So quickly that a round can wait for it."""
        return self._eval_seconds is not None and self._eval_seconds < _SPARE_SECONDS

    def before_founding(self) -> None:
        """Measured before there is a swarm to keep waiting."""
        args = self._workload.args
        if self._bootstrap.run is None:
            self._offer(0, self._measure(0), None)
            if args.total_steps and args.warmup_steps > args.total_steps:
                text = f"warmup_steps is {args.warmup_steps}, so the run ends before it reaches its learning_rate"
                self._events.say(text, warning=True)
        elif self._runnable and self._workload.measured_on(LATEST):
            self._workload.held_out(LATEST)  # so that a fault in it shows now, and not at the run's end

    def arrive(self, session: Session) -> None:
        bootstrap = self._bootstrap
        self._is_founder = bootstrap.is_founder
        self._began = time.monotonic()
        self.on_held_out.append(session.reporter.status.take_held_out)
        hosts = isinstance(bootstrap.peer_args, AuxiliaryPeerArguments) or self._is_founder
        if hosts and self._workload.args.do_train and bootstrap.entrances and not session.engine.ended:
            self._workload.invitation().show()
        self._exported = self._evaluated = session.replica.history.step

    def after_step(self, session: Session) -> None:
        """Exports and measures, if that is due. The rounds may have to wait for both."""
        replica = session.replica
        step = replica.history.step
        self._exported, self._evaluated = min(self._exported, step), min(self._evaluated, step)  # after a rollback
        if not replica.weights or session.engine.ended:
            return
        if (every := self._workload.schedule.save_steps) and every.is_crossed(self._exported, step, replica.history):
            with session.shared_weights() as self._exported:
                if replica.weights:
                    loss = self._measure(self._exported) if self._is_suspect(replica) else None
                    self._export_unless_ruined(replica, self._exported, loss)
                    self._offer(self._exported, loss, replica)
        if (asked := self._is_asked_to_measure(replica.history)) or self._can_spare_measuring(replica.history):
            began = time.monotonic()
            with session.shared_weights() as self._evaluated:
                if replica.weights:
                    self._offer(self._evaluated, self._measure(self._evaluated), replica)
            self._unasked_seconds += 0.0 if asked else time.monotonic() - began

    def _is_asked_to_measure(self, history: History) -> bool:
        """A trainer stops training for it. So it does only if told to, or if nobody else has its data."""
        workload, step = self._workload, history.step
        due = workload.schedule.eval_steps.is_crossed(self._evaluated, step, history)
        trains = self._bootstrap.profile.trains
        return due and trains and ("eval_steps" in workload.args.stated() or workload.brings_own_data(step))

    def _can_spare_measuring(self, history: History) -> bool:
        """Without measurements there would be no best model."""
        workload, step = self._workload, history.step
        due = workload.schedule.suggests_eval(self._evaluated, step, history)
        if not (due and self._runnable) or "eval_steps" in workload.args.stated():
            return False
        if self._bootstrap.profile.trains:
            has_aux = any(not member.trains for member in history.head.record.members)
            ours = self._is_founder and (not has_aux or workload.args.freezes_base or workload.brings_own_data(step))
        else:
            ours = self.measures_quickly  # or else it is done beside the rounds
        spare = _SPARE_SECONDS + _SPARE_SHARE * (time.monotonic() - self._began) - self._unasked_seconds
        return ours and (self._eval_seconds or 0.0) <= spare

    def leave(self, session: Session) -> None:
        session.close()
        replica, ended, target = session.replica, session.engine.ended, self._bootstrap.folder.model
        if not (replica.weights or replica.divergence):
            return
        history, written, loss = replica.history, False, None
        if replica.weights:
            suspect = self._is_suspect(replica)
            if not (suspect or (ended and target.exists())):  # nothing is at stake, and measuring is slow
                written = self._export_unless_ruined(replica, history.step, None)
            loss = self._measure(history.step) if ended or suspect else None
            written = written or self._export_unless_ruined(replica, history.step, loss)
            self._offer(history.step, loss, replica)  # second, in case the disk has room for only one
        if ended and not written and loss is not None:
            best = None if replica.in_doubt else self._best(history.step, history)
            last_good = best.step if best else last_proven(replica.run, history)
            replica.halt(Divergence.at(history, f"the held-out loss is {loss:.3g}", history.step - last_good))
        if replica.divergence and (ended or not self._workload.args.do_train):
            raise UsageError(f"{target} was not written. {replica.divergence}")
        event, text = ("finished", "The run is complete at") if ended else ("stopped", "Left the run at")
        fault = f"it {'has diverged' if replica.divergence else 'may be diverging'}, so {target} is left as it was"
        text += f" step {history.step}; {f'the model is in {target}' if written else fault}"
        self._events.emit(event, ". ".join([text, *self._compared(history, loss)]), step=history.step)

    def _compared(self, history: History, loss: float | None) -> Iterator[str]:
        if not (best := self._best(history.step, history)):
            return
        # That step 0 is the best means nothing if the last was not measured.
        if best.step != history.step and (best.step > 0 if loss is None else not loss < best.loss):
            folder = self._bootstrap.folder.best
            yield f"The lowest held-out loss was {best.loss:.4f}, at step {best.step}: that model is in {folder}"
        if best.first_loss is not None and loss is not None and loss > best.first_loss:
            yield f"The last model is worse than before training: {loss:.4f} against {best.first_loss:.4f}"

    def _best(self, step: int, history: History) -> Best | None:
        return self._exporter.best(step, history) if self._runnable and self._workload.measured_on(step) else None

    def _measure(self, step: int) -> float | None:
        if not (self._runnable and self._workload.measured_on(step)):
            return None
        samples, task, began = self._workload.held_out(step), self._workload.factory.task, time.monotonic()
        score = evaluate(task, self._runnable(), samples, self._hardware, step)
        self._eval_seconds = time.monotonic() - began
        self.record(step, score)
        return score.loss if score.weight else None

    def record(self, step: int, score: Score) -> None:
        report(self._events, step, score)
        if math.isfinite(score.loss):
            for subscriber in self.on_held_out:
                subscriber(HeldOut(step, score.loss))

    def _offer(self, step: int, loss: float | None, replica: Replica | None) -> None:
        if loss is not None:
            self.keep_if_best(lambda: self._model, step, loss, replica)

    def keep_if_best(self, model: Callable[[], Any], step: int, loss: float, replica: Replica | None) -> None:
        """A founder has no `replica` yet at step 0."""
        if math.isfinite(loss) and not (replica and self._is_ruined(replica, step, loss)):
            try:
                self._exporter.offer(model, step, loss, replica.history if replica else None)
            except PotluckError as error:
                self._events.say(f"Step {step} is the best so far, but is not kept: {error}", warning=True)

    def _is_suspect(self, replica: Replica) -> bool:
        """Whether the weights must be measured before they replace model/."""
        history = replica.history
        best, loss = self._best(history.step, history), history.head.record.loss
        return replica.in_doubt or (best is not None and loss is not None and is_ruinous(loss, best.loss))

    def _is_ruined(self, replica: Replica, step: int, loss: float) -> bool:
        best = self._best(step, replica.history)
        return is_ruined(replica.run, replica.history, loss, best.loss if best else None, in_doubt=replica.in_doubt)

    def _export_unless_ruined(self, replica: Replica, step: int, loss: float | None) -> bool:
        """Weights in doubt that could not be measured replace no earlier model."""
        if loss is not None and replica.rules.detect_divergence:
            if self._is_ruined(replica, step, loss):
                return False
            replica.trusted = replica.history.id_at(step)
        elif replica.in_doubt and self._bootstrap.folder.model.exists():
            return False
        self._exporter.write_last(self._model, step)
        return True
