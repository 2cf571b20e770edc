"""Finds a trainer of local mode that keeps working against the others, although its size alone would pass.

The reducers measure how far each contribution agrees with the rest. Honest changes agree only slightly, and less with
different data, so a trainer is judged against how well the others agree among themselves, and only over many steps.
Where they do not agree, as between two camps, nobody is judged.

Near the optimum, an honest minority with other data opposes the majority just as a negated change does. So where
members can have data of their own, opposing counts only for one whose loss is like the others'. If that misjudges a
trainer, its loss rises once it has no say, and it is released.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, median, median_low, stdev

from potluck.peer.protocol.history import Member, Record, Work

_IN_A_ROW, _JUDGED_STEPS = 7, 10
_CLEAR = 3  # times the spread of the others' agreement, below which one of them could be negative by chance
_OPPOSED, _UNRELATED = -0.25, 0.25  # of the others' agreement. A negated change has -1, and noise 0
_LARGE = 2.0  # times the usual norm. An optimizer's steps are of one size whatever the data
_LOSS_ERRORS = 3  # standard errors, within which a loss is like the others'
_OPPOSING = "its changes keep opposing the others'"

NormLike = Callable[[Work], Callable[[Work], float]]


def _among_others(member: Member, record: Record) -> float:
    """The mean cosine between two ordinary contributions, neither of which is this member's."""
    cosines = [each.agreement or 0.0 for each in record.members if each.work and not each.outlier]
    own = 0 if member.outlier else 2
    return (sum(cosines) - own * (member.agreement or 0.0)) / (len(cosines) - own) if len(cosines) > max(own, 1) else 0


def _fault(member: Member, record: Record, norm_like: NormLike) -> str | None:
    assert member.work is not None and member.agreement is not None
    if (others := _among_others(member, record)) <= 0:
        return None
    cosines = [each.agreement or 0.0 for each in record.members if each.work and each is not member]
    middle = median(cosines)
    if member.agreement < _OPPOSED * others and others > _CLEAR * median(abs(each - middle) for each in cosines):
        return _OPPOSING
    usual = median_low(norm_like(member.work)(work) for peer, work in record.works.items() if peer != member.peer)
    is_noise = member.agreement < _UNRELATED * others and member.work.norm > _LARGE * usual
    return "its changes keep being far larger than the others', and unrelated to them" if is_noise else None


def _has_usual_loss(peer: str, records: Sequence[Record]) -> bool:
    gaps = []
    for record in records:
        losses = {sender: work.loss for sender, work in record.works.items() if work.loss is not None}
        if (own := losses.pop(peer, None)) is not None and losses:
            gaps.append(min(max(own - median_low(losses.values()), -1e30), 1e30))
    return len(gaps) > 2 and abs(fmean(gaps)) <= _LOSS_ERRORS * stdev(gaps) / math.sqrt(len(gaps))


def dissent(peer: str, records: Sequence[Record], norm_like: NormLike, *, own_data: bool) -> str | None:
    """Why the trainer should have almost no say, if so. That lasts while half of its last steps bear it out."""
    measured = [(m, record) for record in records if (m := record.member(peer)) and m.work and m.agreement is not None]
    faults = [_fault(member, record, norm_like) for member, record in measured[-_JUDGED_STEPS:]]
    if own_data and _OPPOSING in faults and not _has_usual_loss(peer, [record for _, record in measured]):
        faults = [None if fault == _OPPOSING else fault for fault in faults]
    if not (found := [fault for fault in faults if fault]):
        return None
    last, record = measured[-1]
    if last.outlier and peer in record.offences:
        holds = 2 * len(found) >= len(faults)
    else:
        holds = len(found) >= _JUDGED_STEPS - 1 or (len(found) >= _IN_A_ROW and all(faults[-_IN_A_ROW:]))
    return max(found, key=found.count) if holds else None
