"""What a peer says about each step."""

import time
from collections import Counter, deque
from dataclasses import asdict, dataclass

from potluck.peer.protocol import notes
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.spans import Spans
from potluck.peer.telemetry.events import Events


@dataclass(frozen=True)
class StepReport:
    """The fields of a `step` event."""

    step: int
    id: str
    leader: str
    digest: str
    loss: float | None
    samples: int
    own_samples: int
    own_positions: Spans
    trainers: int
    credit: dict[str, int]  # this step's samples, by the name on the invite
    learning_rate: float
    share: float
    exchange_seconds: float
    sent_bytes: int
    received_bytes: int


def duration(seconds: float) -> str:
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    if days:
        return f"{days}d {hours % 24}h"
    return f"{hours}h {minutes % 60:02d}m" if hours else f"{minutes}m {int(seconds % 60):02d}s"


def describe_change(old: Run, new: Run) -> str:
    before, after = old.manifest, new.manifest
    changes = [f"revoked {name}" for name, time in after.revoked.items() if before.revoked.get(name) != time]
    for rollback in (each for each in after.rollbacks if each.identity not in before.changes):
        overridden = " (a later rollback overrides that)" if rollback.order < new.epoch else ""
        changes.append(f"rolled the run back to step {rollback.step}{overridden}")
    for amendment in (each for each in after.amendments if each.identity not in before.changes):
        least = "at least " if amendment.lengthens else ""
        settings = ", ".join(f"{name} to {least}{value}" for name, value in amendment.settings.items())
        changes.append(f"set {settings}" + (f" from step {amendment.step}" if amendment.step else ""))
    return f"The founder has {'; '.join(changes)}"


class StepLog:
    """Records the events of each step, and its line in the log."""

    def __init__(self, events: Events, me: str, full_rate: float) -> None:
        self._events = events
        self._me = me
        self._full_rate = full_rate
        self._times: deque[float] = deque(maxlen=32)
        self._alone = False
        self._offenders: set[str] = set()
        self.own_samples = 0

    def write(self, step: Step, digest: str, traffic: notes.Apply, total_steps: int | None) -> StepReport:
        record, member = step.record, step.record.member(self._me)
        work = member.work if member else None
        report = StepReport(
            step=record.step,
            id=step.id,
            leader=record.leader,
            digest=digest,
            loss=record.loss,
            samples=record.samples,
            own_samples=work.samples if work else 0,
            own_positions=work.positions if work else (),
            trainers=len(record.works),
            credit=dict(
                sum((Counter({m.name: m.work.samples}) for m in record.members if m.name and m.work), Counter())
            ),
            learning_rate=self._full_rate * record.lr_factor,
            share=member.share if member else 0.0,
            exchange_seconds=traffic.exchange_seconds,
            sent_bytes=traffic.sent_bytes,
            received_bytes=traffic.received_bytes,
        )
        self.own_samples += report.own_samples
        alone = bool(work) and sum(other.trains for other in record.members) == 1
        if alone and not self._alone:
            self._events.emit("alone", "No other trainer is present, so this one trains alone", step=record.step)
        self._alone = alone
        if member is None:  # replayed, at a pace that is not the run's
            self._times.clear()
        for peer, offence in record.offences.items():
            who = f"{offence.name} ({peer})" if offence.name else peer
            scaled = any(other.peer == peer and other.outlier for other in record.members)
            deed = f"Scaled down the work of {who} in" if scaled else f"Left {who} out of"
            text = None if peer in self._offenders else f"{deed} step {record.step}: {offence.reason}"
            self._events.emit(
                "offence", text, warning=True, step=record.step, peer=peer, name=offence.name, reason=offence.reason
            )
        self._offenders = set(record.offences)
        self._events.emit("step", **asdict(report))
        self._events.say(self._line(report, total_steps))
        return report

    def _line(self, report: StepReport, total_steps: int | None) -> str:
        self._times.append(time.monotonic())
        pace = (self._times[-1] - self._times[0]) / max(len(self._times) - 1, 1)
        own = f" ({report.own_samples} here)" if report.own_samples and report.trainers > 1 else ""
        parts = [
            f"step {report.step}" + (f"/{total_steps} ({100 * report.step // total_steps}%)" if total_steps else ""),
            f"loss {report.loss:.4f}" if report.loss is not None else "",
            f"lr {report.learning_rate:.2e}",
            f"{report.samples} samples{own} from {report.trainers} trainer{'s' * (report.trainers > 1)}",
            f"{pace:.2f} s/step" if pace else "",
            f"{duration(pace * max(total_steps - report.step, 0))} left" if total_steps and pace else "",
        ]
        return " | ".join(filter(None, parts))
