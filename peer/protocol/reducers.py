"""Which members of a group reduce the parts of an exchange."""

from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import median_high

from potluck.peer.protocol.messages import Profile
from potluck.peer.protocol.pacing import SMALL_SWARM

MOST_REDUCERS = 16  # each has a stream with every sender, and reports to the leader
_LEAST_BANDWIDTH, _MOST_BANDWIDTH = 0.1, 1e5  # Mbit/s. Further apart, they make the solver fail
_THIN = 4  # times less than the usual uplink
ShareOut = Callable[[int, tuple[float, ...]], Sequence[int]]  # so many parts, by bandwidth
Stripes = list[tuple[range, str]]


def uplinks_of(group: Mapping[str, Profile]) -> dict[str, float]:
    """One that has no figure yet counts as the slowest: too small a share costs less than too large a one."""
    known = [profile.bandwidth for profile in group.values() if profile.bandwidth]
    slowest = max(min(known), median_high(known) / _THIN) if known else _LEAST_BANDWIDTH
    figures = {peer: slowest if profile.bandwidth is None else profile.bandwidth for peer, profile in group.items()}
    return {peer: link and min(max(link, _LEAST_BANDWIDTH), _MOST_BANDWIDTH) for peer, link in figures.items()}


def candidates(group: Mapping[str, Profile], doubtful: Collection[str]) -> dict[str, float]:
    """The uplinks of the best kind of member that the group has, the fastest first. All of them can be dialled."""
    uplinks = uplinks_of(group)
    able = [peer for peer, profile in group.items() if profile.dialable and uplinks[peer]]
    direct = [peer for peer in able if not group[peer].relayed]
    willing = [peer for peer in direct if group[peer].trains or group[peer].assists]
    proven = [peer for peer in willing if peer not in doubtful]
    if not (best := proven or willing or direct or able):
        return {}
    # A server does not make the others thin.
    usual = min(median_high(uplinks[peer] for peer in best), median_high(filter(None, uplinks.values())))
    return {peer: uplinks[peer] for peer in sorted(best, key=lambda p: -uplinks[p]) if _THIN * uplinks[peer] >= usual}


def deal_stripes(uplinks: Mapping[str, float], members: int, parts: int, share_out: ShareOut) -> Stripes:
    """The last part holds next to nothing, so it is dealt only if parts are few. Each stripe can have a tree."""
    reducers = list(uplinks)[:MOST_REDUCERS]
    count = parts - 1 if parts > len(reducers) else parts
    clients = (0.0,) * (min(members, 2 * MOST_REDUCERS) - len(reducers))
    sizes = share_out(count, (*(uplinks[peer] for peer in reducers), *clients))
    stripes, start = Stripes(), 0
    for reducer, size in zip(reducers, sizes, strict=False):
        pieces = min(size, 1 if members <= SMALL_SWARM else -(-size * MOST_REDUCERS // count))
        for piece in range(pieces):
            stripes.append((range(start + size * piece // pieces, start + size * (piece + 1) // pieces), reducer))
        start += size
    stripes[-1] = range(stripes[-1][0].start, parts), stripes[-1][1]
    return stripes


def parts_by_reducer(stripes: Stripes) -> dict[str, int]:
    counts: dict[str, int] = {}
    for parts, reducer in stripes:
        counts[reducer] = counts.get(reducer, 0) + len(parts)
    return counts


def taken_over(stripes: Stripes, lost: Collection[str], uplinks: Mapping[str, float]) -> Stripes:
    """Each stripe of a lost reducer goes to the candidate that would have it done soonest. The others stay."""
    stripes = list(stripes)
    for index, (parts, reducer) in enumerate(stripes):
        if reducer in lost:
            loads = parts_by_reducer(stripes)
            stripes[index] = parts, min((((loads.get(p, 0) + len(parts)) / up, p) for p, up in uplinks.items()))[1]
    return stripes
