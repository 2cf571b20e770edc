"""How far replicas differ, and which of them are to be repaired."""

import math
from collections import Counter
from collections.abc import Mapping

from potluck.peer.protocol.messages import Fingerprint

# Unlike processors round a gradient step differently. This is a quarter of bfloat16's own rounding of a weight.
DRIFT_TOLERANCE = 1e-3


def drift(first: Fingerprint, second: Fingerprint) -> float:
    """An estimate of the distance between two replicas, relative to their size."""
    if first.digest == second.digest:
        return 0.0
    return max(math.dist(first.sketch, second.sketch) / max(min(first.norm, second.norm), 1e-30), 1e-30)


def find_drifted(weights: Mapping[str, Fingerprint], leader: str, *, exact: bool) -> tuple[str, list[str]]:
    """The member whose weights most others share, and those that do not share them. The leader breaks a tie."""
    tolerance = 0.0 if exact else DRIFT_TOLERANCE
    distinct = Counter(weights.values())
    support = {a: sum(count for b, count in distinct.items() if drift(a, b) <= tolerance) for a in distinct}
    reference = max(weights, key=lambda peer: (support[weights[peer]], peer == leader))
    return reference, [peer for peer, own in weights.items() if drift(weights[reference], own) > tolerance]
