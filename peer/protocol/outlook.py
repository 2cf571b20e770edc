"""What a leader tells all members alike: when the step is due, and why it is not being made."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from potluck.peer.protocol import stalls
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.quorum import Quorum

ACTIVE_SECONDS = 3.0


@dataclass(frozen=True)
class Outlook:
    """It is worked out once for all of them."""

    trainers: int = 0
    active_trainers: int = 0
    due: float | None = None
    computing: float = 0.0  # the seconds that a step's samples take
    patience: float | None = None
    sitting_out: Collection[str] = ()
    waiting: str | None = None


def collecting_seconds(run: Run, last: Record) -> float:
    """From a commit until the next step's samples are there, if the trainers go on as they have."""
    rate = sum(member.rate for member in last.members)
    batch = max((m.work.samples / m.work.batches / m.rate for m in last.members if m.work and m.rate), default=0.0)
    computing = run.target_after(last) / rate + min(batch, last.seconds / 10) if rate else 0.0
    head_start = last.offer_seconds + last.exchange_seconds if run.rules.overlap else 0.0
    return min(max(computing - head_start, 0.0), last.seconds)


def active_trainers(quorum: Quorum, now: float) -> int:
    return sum(s.trains and now < s.due + ACTIVE_SECONDS - 1 for s in quorum.slots.values() if s.heartbeat)


def unreported_samples(quorum: Quorum, head_start: float, now: float) -> float:
    """Those since each member's last call. One that has yet to call has computed for `head_start` before the round."""
    return sum(s.rate * (now - s.heard + head_start * (not s.heartbeat)) for s in quorum.slots.values())


def why_no_samples(
    quorum: Quorum, counted: Mapping[str, int], min_trainers: int, labels: Callable[[Collection[str]], list[str]]
) -> str | None:
    """None if the trainers that a step needs are computing."""
    trainers = quorum.trainers()
    diverged = {peer for peer, heartbeat in quorum.heartbeats().items() if heartbeat.diverged}
    if len(trainers - diverged) < min_trainers:
        return stalls.diverged()
    stuck = trainers - quorum.at_work()
    without = {peer for peer in stuck if not counted.get(peer)}
    if stuck == trainers or len(trainers - without) < min_trainers:
        return stalls.no_samples(labels(without or stuck), needed=stuck != trainers)
    return None
