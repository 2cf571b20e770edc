"""What a peer says about each step."""

import time
from collections import Counter, deque
from dataclasses import asdict, dataclass

from potluck.peer.config.schedule import Extent
from potluck.peer.protocol import notes
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.manifest import Run, Terms
from potluck.peer.protocol.spans import Spans
from potluck.peer.telemetry.events import Events

_AUTO_LINE_SECONDS = 5.0  # steps that the leader sizes can come several times a second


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
        values = amendment.settings.items()
        settings = ", ".join(f"{name} to {least}{value}" for name, value in values if value is not None)
        changes.append(f"set {settings}" + (f" from step {amendment.step}" if amendment.step else ""))
    return f"The founder has {'; '.join(changes)}"


class StepLog:
    """Records the events of each step, and its line in the log."""

    def __init__(self, events: Events, me: str, full_rate: float) -> None:
        self._events = events
        self._me = me
        self._full_rate = full_rate
        self._marks: deque[tuple[float, int]] = deque(maxlen=32)  # the times of the last steps
        self._quiet_until = 0.0
        self._alone = False
        self._offenders: set[str] = set()
        self.own_samples = 0

    def write(self, step: Step, digest: str, traffic: notes.Apply, terms: Terms, history: History) -> StepReport:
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
            self._marks.clear()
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
        length, now = terms.length, time.monotonic()
        done = length.position(record.step, history) if length else 0
        self._marks.append((now, record.step))
        if terms.rules.target_batch_size != "auto" or now >= self._quiet_until or (length and done >= length.count):
            self._quiet_until = now + _AUTO_LINE_SECONDS
            self._events.say(self._line(report, length, done, history))
        return report

    def _line(self, report: StepReport, length: Extent | None, done: int, history: History) -> str:
        (began, first), (now, _) = self._marks[0], self._marks[-1]
        pace = (now - began) / max(len(self._marks) - 1, 1)
        own = f" ({report.own_samples} here)" if report.own_samples and report.trainers > 1 else ""
        total, left = "", ""
        if length:
            share = f"{min(100 * done // length.count, 100)}%"
            total = f"/{length.count} ({share})" if length.unit == "steps" else f" ({share} of {length})"
            if pace and (moved := done - length.position(first, history)) > 0:
                left = f"{duration((now - began) * max(length.count - done, 0) / moved)} left"
        parts = [
            f"step {report.step}{total}",
            f"loss {report.loss:.4f}" if report.loss is not None else "",
            f"lr {report.learning_rate:.2e}",
            f"{report.samples} samples{own} from {report.trainers} trainer{'s' * (report.trainers > 1)}",
            f"{pace:.2f} s/step" if pace else "",
            left,
        ]
        return " | ".join(filter(None, parts))
