"""The factor on the mean of the trainers' sparse weight changes.

Changes from different batches are mostly noise, and nearly at right angles. Their mean is therefore far shorter than
one of them, although it is more reliable, and a swarm that stepped by it would move no faster than one machine. So
the mean is scaled to a multiple of a contribution's length. That multiple is bounded whatever the trainers send, and
each one's part in the step stays in proportion to its share. docs/merging.md has the whole rule.
"""

import math
from collections.abc import Sequence

from potluck.peer.protocol.history import Member
from potluck.peer.protocol.validation import as_merged

_FULL_CROWD = 4  # equal trainers
_EXTRA_LENGTH = 1.4  # in a full crowd. The senders' damping takes about a third off the whole
_MOST_DROPPED = 2.0  # the factor on its length that a result's own codec can cost


def _terms(members: Sequence[Member]) -> list[tuple[float, float]]:
    """Each contribution's share and norm."""
    works = [as_merged(member) for member in members if member.work]
    total = sum(work.weight for work in works)
    return [(work.weight / total, work.norm) for work in works]


def equal_trainers(members: Sequence[Member]) -> float:
    """How many of one speed would average as much noise away: Kish's effective sample size."""
    return 1 / (sum(share**2 for share, _ in _terms(members)) or 1)


def crowding(members: Sequence[Member]) -> float:
    """From 0 for a lone trainer, whose changes are applied as they are, to 1."""
    return min(max(math.log(equal_trainers(members), _FULL_CROWD), 0.0), 1.0)


def gain_for(members: Sequence[Member], norm: float, before: Sequence[Member]) -> float:
    """`norm` is the result's. The senders have damped their changes for the crowd of the step `before`."""
    usual, count = math.sqrt(sum(share * size**2 for share, size in _terms(members))), equal_trainers(members)
    if count < 1.001 or not norm:
        return 1.0
    shrunk = min(usual / norm, _MOST_DROPPED * math.sqrt(count))
    # Trainers that all say the same have no noise to spare, and a longer step would only overshoot.
    agreement = min(max((count / shrunk**2 - 1) / (count - 1), 0.0), 1.0) if shrunk else 1.0
    extra = _EXTRA_LENGTH * min(crowding(members), crowding(before)) * (1 - agreement / 2)
    return min(max((1 + extra) * shrunk, 1.0), most_gain(members))


def most_gain(members: Sequence[Member]) -> float:
    """It rounds alike everywhere, so that every member can hold a leader to it."""
    senders = sum(member.work is not None for member in members)
    return (1 + _EXTRA_LENGTH) * _MOST_DROPPED * math.sqrt(senders)
