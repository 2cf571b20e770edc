"""From whom each member of a large swarm fetches each stripe of a result.

As in SplitStream (Castro et al., 2003), each stripe has a tree of its own, and most members that can be dialled pass on
only one or two stripes. So the trees are shallow, and every uplink is used.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from potluck.peer.protocol.reducers import Stripes, parts_by_reducer

_CRUMB = 1e-3  # of a part
_MOST_COPIES = 16  # of a result, that one peer sends
_MOST_SLOWDOWN = 2  # for the sake of that


class Routes(NamedTuple):
    relays: dict[str, list[tuple[str, ...]]]  # for each member and stripe, those to ask before the reducer
    seconds_per_mbit: float  # of the whole result


def spared(uplinks: Sequence[float], receivers: int) -> list[float]:
    """As much of each uplink as is used. A server sends more than its copies only where the others cannot."""
    best = max(uplinks, default=0.0)
    others = sum(uplinks) - best
    if not others or receivers <= _MOST_COPIES:
        return list(uplinks)
    used = max(others * _MOST_COPIES / (receivers - _MOST_COPIES), (best + others) / _MOST_SLOWDOWN - others)
    used = max(used, sorted(uplinks)[-2])
    return [min(uplink, used) for uplink in uplinks]


def routes_for(stripes: Stripes, uplinks: Mapping[str, float], receivers: Sequence[str], leader: str) -> Routes:
    """`uplinks` has the reducers, and all others that may relay. The leader, which checks the result, uses no relay."""
    used = spared(list(uplinks.values()), len(receivers))
    parts, total = stripes[-1][0].stop, sum(used)
    left = {peer: parts * uplink / total for peer, uplink in zip(uplinks, used, strict=True)}  # parts to send to all
    loads, budgets = parts_by_reducer(stripes), dict(left)
    pools = [{reducer: len(each) * min(budgets[reducer] / loads[reducer], 1)} for each, reducer in stripes]
    for (_, reducer), pool in zip(stripes, pools, strict=True):
        left[reducer] -= pool[reducer]
    helpers = list(left)
    for (each, _), pool in zip(stripes, pools, strict=True):
        while helpers and (lacking := len(each) - sum(pool.values())) > _CRUMB:
            if (taken := min(lacking, left[helpers[-1]])) > _CRUMB:
                pool[helpers[-1]] = taken
            left[helpers[-1]] -= taken
            if left[helpers[-1]] <= _CRUMB:
                helpers.pop()
    trees = [_tree(pool, [peer for peer in receivers if peer not in pool and peer != leader]) for pool in pools]
    relays = {peer: [() if peer == leader else tree.get(peer, ()) for tree in trees] for peer in receivers}
    return Routes(relays, len(receivers) / total)


def _tree(pool: Mapping[str, float], leaves: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The first of the pool is the root. Each source serves in proportion to its figure, and the relays come first."""
    root, *relays = pool
    queue, total, tree, served, used = [*relays, *leaves], sum(pool.values()), {}, 0, 0.0
    for index, (source, uplink) in enumerate(pool.items()):
        used += uplink
        # Or the relays would form a chain.
        least = math.isqrt(len(relays)) if source == root else min(index + 1, len(relays))
        until = max(round(len(queue) * used / total), least, served)
        for peer in queue[served:until]:
            spare = (relays[index % len(relays)],) if len(relays) > 1 and peer not in pool else ()
            tree[peer] = () if source == root else (source, *spare)
        served = until
    return tree
