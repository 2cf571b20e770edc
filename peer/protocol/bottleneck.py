"""Who limits a run and by what, and who is left out of its steps, in words. All of it comes from the records."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from potluck.peer.protocol.history import Cause, Member, Record
from potluck.peer.protocol.stalls import label

JUDGED_STEPS = 8
_LEAST_SHARE = 0.1  # of the steps' time
_STANDS_OUT = 1.5  # times the usual load on an uplink
_LASTING = 2  # steps of delay

_WAITED_FOR: dict[Cause, str] = {"device": "its device", "uplink": "its uplink", "downlink": "its downlink"}
_DELAYS: dict[Cause, str] = {
    "batch": "batch too long",
    "device": "device too slow",
    "uplink": "uplink too slow",
    "downlink": "downlink too slow",
    "reducing": "too slow to reduce",
    "silence": "falls silent",
}


def waited_for(records: Sequence[Record]) -> tuple[str, Cause, float] | None:
    """The member that most of these steps have waited for, why, and the usual share of a step that this took."""
    limits = Counter((record.limit.peer, record.limit.cause) for record in records if record.limit)
    for (peer, cause), count in limits.most_common(1):
        shares = (r.limit.seconds / max(r.seconds, 1e-9) for r in records if r.limit and r.limit.peer == peer)
        if 2 * count >= max(len(records), 4) and (share := min(median(shares), 1.0)) >= _LEAST_SHARE:
            return peer, cause, share
    return None


def limit_of(records: Sequence[Record], *, overlap: bool) -> str | None:
    """None if computing sets the pace, or the member in question has left."""
    last = records[-1]
    if (found := waited_for(records)) and (member := last.member(found[0])):
        what = _WAITED_FOR.get(found[1], found[1])
        return f"{label(member.name, member.peer)} limits the run: {found[2]:.0%} of each step is a wait for {what}"
    share = min(median(record.exchange_seconds / max(record.seconds, 1e-9) for record in records), 1.0)
    if share < (0.8 if overlap else 0.25) or len(last.members) < 2:
        return None
    receivers = len(last.members) - 1
    loads = {m: (bool(m.work) + m.share * receivers) / m.bandwidth for m in last.members if m.bandwidth}
    time = f"the exchange takes {share:.0%} of each step"
    time += "" if last.plan else ". The founder can make steps rarer with potluck amend --target_batch_size"
    busiest = max(loads, key=loads.__getitem__, default=None)
    if busiest and loads[busiest] > _STANDS_OUT * median(loads.values()):
        name = label(busiest.name, busiest.peer)
        return f"{name} limits the run, by its uplink of {busiest.bandwidth:g} Mbit/s: {time}"
    return f"All members' links limit the run alike: {time}"


def delay_of(member: Member | None) -> str | None:
    """Why the steps go on without all of its work."""
    if member and member.portion < 1:
        return f"{_DELAYS['uplink']}: sends {100 * member.portion:.2g}%" if member.work else _DELAYS["uplink"]
    return _DELAYS[member.delay.cause] if member and member.delay and member.delay.steps >= _LASTING else None
