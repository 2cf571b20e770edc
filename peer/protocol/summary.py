"""How a run stands: what the dashboard shows, and `potluck status` prints."""

from statistics import median
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from potluck.peer.config.schedule import Extent
from potluck.peer.protocol.bottleneck import delay_of
from potluck.peer.protocol.branches import total_credit
from potluck.peer.protocol.history import Amount, Count, Finite, History, PeerId, Text
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Metrics, RosterEntry

MOST_INCIDENTS = 20
MOST_CHARACTERS = 400  # of a Text
_MOST_LEADERS = 100
_PACE_STEPS = 16

Condition = Literal["training", "waiting", "stalled", "diverged", "complete"]


class PeerSummary(Struct, frozen=True):
    id: PeerId
    name: Text | None
    nickname: Text | None
    trains: bool
    device: Text | None
    samples_per_second: Amount
    reachability: Literal["direct", "relayed", "outbound only"]
    waiting: Amount | None
    last_step: Count | None
    bandwidth: Amount | None = None  # its uplink in Mbit/s, as it has stated or measured it
    delay: Text | None = None  # why the steps go on without all of its work


class Credit(Struct, frozen=True):
    name: Text
    samples: Count


class Incident(Struct, frozen=True):
    time: Annotated[float, Meta(ge=0, le=1e11)]
    text: Text


class HeldOut(Struct, frozen=True):
    step: Count
    loss: Finite


class Summary(Struct, frozen=True):
    name: str
    state: Condition
    step: Count
    total_steps: Count | None  # unless the run ends by total_samples
    next_step_share: Amount  # of its samples that have been computed
    samples: Count
    loss: Finite | None
    held_out: HeldOut | None
    samples_per_second: Amount | None
    seconds_left: Amount | None
    peers: list[PeerSummary]
    leaderboard: list[Credit]
    incidents: Annotated[list[Incident], Meta(max_length=MOST_INCIDENTS)]  # the newest first
    join: str  # never with the invite
    divergence: Text | None = None  # its cause and its remedy
    reason: Text | None = None  # why a run that is waiting or has stalled makes no step
    total_samples: Count | None = None
    limit: Text | None = None  # who or what sets the pace, if not computing


def totals(length: Extent | None) -> dict[str, Any]:
    """A length, as the fields of a summary."""
    return {"total_steps": None} | ({length.setting: length.count} if length else {})


def leaderboard(run: Run, history: History) -> list[Credit]:
    credit = total_credit(run, history)
    return [Credit(name, samples) for name, samples in credit.most_common(_MOST_LEADERS)]


def pace(history: History) -> tuple[float, float] | None:
    """Seconds a step and samples a second. Medians, since one round can span a night without trainers."""
    records = [record for record in history.last_records(_PACE_STEPS) if record.seconds]
    if not records:
        return None
    return median(r.seconds for r in records), median(r.samples / r.seconds for r in records)


def describe_peer(peer: str, entry: RosterEntry, metrics: Metrics | None, history: History) -> PeerSummary:
    profile = entry.profile
    return PeerSummary(
        id=peer,
        name=entry.name,
        nickname=entry.nickname,
        trains=profile.trains,
        device=metrics.device if metrics else None,
        samples_per_second=entry.rate,
        reachability="relayed" if profile.relayed else "direct" if profile.dialable else "outbound only",
        waiting=metrics.waiting if metrics else None,
        last_step=history.last_step_of(peer),
        bandwidth=profile.bandwidth,
        delay=delay_of(history.head.record.member(peer)),
    )
