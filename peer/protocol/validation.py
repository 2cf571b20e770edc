"""How far each contribution to a step can be trusted.

A contribution declares its norm, samples and weight, and the reducers confirm the norm. Size alone cannot tell an
honest trainer with other data from a faulty one, so no trainer is left out for being different:

- A contribution of the usual size enters the plain weighted mean. The usual is the median of the group. Where there is
  no majority, as between two trainers, it is the trainer's own past.
- One that is far above both the usual and its own past is refused, three times in a row at most.
- Any other that is far above the usual is an outlier. Its say falls with the square of its excess, as in a redescending
  M-estimator. Plain clipping would not do, since a negated update of the usual size cancels an honest one.
- The reducers measure each outlier's direction. One that keeps agreeing with the others gets an ordinary trainer's say,
  or its full say where that is safe. Noise and negated updates never do, however long they persist.
- One that keeps opposing a majority has almost no say while it is twice their size, and is named. So that no allowance
  can hide it, any contribution that is both large and heavy is measured, which changes nothing in the mean.
- In local mode every direction is measured, and dissent.py finds those of the usual size that do harm.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import takewhile
from statistics import fmean, median_high, median_low, stdev
from typing import NamedTuple

from msgspec.structs import replace

from potluck.peer.protocol import spans
from potluck.peer.protocol.dissent import dissent
from potluck.peer.protocol.history import Member, Outlier, Record, Work
from potluck.peer.protocol.signing import digest

PAST_STEPS = 16  # in which a trainer's own work counts as its past
MOST_REFUSALS = 3
_RECENT_STEPS = 3  # in which the others' work still shows what is usual
_NORM_FACTOR = 4.0  # up to which a contribution is ordinary
_CLOSE = 1.5  # up to which its own past need not vouch for it
_EQUAL_SAY_FACTOR = 5.0  # up to which an outlier has an ordinary trainer's say, whatever its direction
_FULL_SAY_FACTOR = 8.0  # up to which a gradient that agrees is not scaled
_NAMING_FACTOR = 16.0  # above which a majority names one that neither agrees nor opposes
_OPPOSING_SAY = 0.1  # on both its size and its weight
_FULL_SAY_FACTOR_OF_TWO, _LEAST_SAY_OF_TWO = 64.0, 0.5
_AGREEMENT_STEPS = (3, 8)  # the fewest and the most that it is judged on
_LEAST_AGREEMENT = 0.02
_MOST_FOR_LOSS = 4.0  # harder data gives larger gradients, but the loss is only a claim
_MOST_CARRIED = _MOST_FOR_BATCHES = 4.0  # likewise claims
_SAMPLES_FACTOR = 8
_ONE_BATCH_FACTOR = 128  # a trainer stops at a whole step's samples, but never splits a batch
_POSITIONS_FACTOR = 1000  # those of dropped batches count as read too
_WEIGHT_FACTOR = 100  # one peer's samples can be words, and another's pages
_ROUNDING = 1.02
_TINY = 1e-30
_PANEL = 24  # trainers

Measure = Callable[[Work], float]


class Finding(NamedTuple):
    """What is done with one contribution. By default it enters the plain weighted mean."""

    refused: bool = False
    outlier: Outlier | None = None
    offence: str | None = None  # why, if its sender is to be named


class Validator:
    """Judges the contributions that are offered for one step, by each other and by the steps before it.

    It never refuses a contribution that could be honest more than a bounded number of times, and it never lets a
    minority of a far larger size outweigh the others.
    """

    def __init__(self, records: Sequence[Record], *, local: bool, target: int, own_data: bool = True) -> None:
        self._records = records
        self._local = local
        self._target = target
        self._own_data = own_data  # or else all read one data set
        self._past = defaultdict[str, list[Member]](list)
        for member in (member for record in records for member in record.members if member.work):
            self._past[member.peer].append(member)
        self._recent = [member for record in records[-_RECENT_STEPS:] for member in record.members if member.work]

    def judge(self, works: Mapping[str, Work], refusals: Mapping[str, int], trainers: int) -> dict[str, Finding]:
        """`refusals` counts those of this round so far, and `trainers` those at work, with or without an offer."""
        # A trainer that has only missed this step still has its vote.
        votes = {member.peer: member.work for member in self._recent if member.work} | dict(works)
        votes = {peer: work for peer, work in votes.items() if work.norm}
        found = {peer: self._judge(peer, work, votes, refusals.get(peer, 0), trainers) for peer, work in works.items()}
        if Finding() in found.values():
            return found
        # Without an ordinary contribution there is nothing to scale against, and history moves on only with steps.
        for peer, finding in found.items():
            if finding.outlier:
                excess = self._times_usual(peer, works[peer], votes, self._norm_like(works[peer]), trainers)
                if finding.offence and finding.offence == self._dissent(peer):
                    found[peer] = Finding(refused=True, offence=finding.offence)
                elif finding.outlier.scale == 1 or excess <= _NORM_FACTOR * 2.0 ** min(refusals.get(peer, 0), 1000):
                    found[peer] = Finding()
                else:
                    found[peer] = Finding(refused=True, offence=f"its norm is {excess:.0f} times the usual")
        return found

    def _judge(self, peer: str, work: Work, votes: Mapping[str, Work], refusals: int, trainers: int) -> Finding:
        def times_usual(measure: Measure) -> float:
            return self._times_usual(peer, work, votes, measure, trainers)

        if spans.size(work.positions) > min(_POSITIONS_FACTOR * work.samples, spans.MOST_SKIPPED):
            return Finding(refused=True, offence="it claims to have read far more samples than it holds")
        may_refuse = refusals + self._refusals_before(peer) < MOST_REFUSALS
        offence, excess_weight = None, 1.0
        samples = times_usual(lambda other: max(other.samples, self._target))
        if samples > (_SAMPLES_FACTOR if work.batches > 1 else _ONE_BATCH_FACTOR):
            offence = f"it claims {samples:.0f} times the samples of a whole step"
            excess_weight = samples
            if may_refuse or work.batches > 1:
                return Finding(refused=True, offence=offence)
        if (weight := times_usual(lambda other: other.weight / other.samples)) > _WEIGHT_FACTOR:
            offence = f"it claims {weight:.0f} times the usual weight for a sample"
            excess_weight *= weight

        ratio = times_usual(self._norm_like(work))
        noise = 1 + 2 / work.samples  # a handful of samples is noisy beyond what the square root law says
        size = max(ratio, times_usual(lambda other: other.norm))  # without the allowances, which rest on claims
        heavier = work.weight / fmean([other.weight for p, other in votes.items() if p != peer] or [work.weight])
        opposes = self._opposes(peer)
        overruled = opposes and _is_outvoted(work, votes, self._norm_like(work, strict=True))
        if overruled:  # its own past no longer vouches for it
            size = max(size, work.norm / median_low(other.norm for other in votes.values()))
            overruled = size > 1
        if ratio <= _NORM_FACTOR * noise and not overruled:
            if self._local and trainers > 2 and (why := self._dissent(peer)):
                say = _OPPOSING_SAY
                return Finding(outlier=_outlier(say / max(size, 1), say / max(excess_weight, heavier)), offence=why)
            measured = offence or size * min(heavier, 2) > _NORM_FACTOR
            return Finding(outlier=_outlier(1, 1 / excess_weight), offence=offence) if measured else Finding()
        too_large = f"its norm is {size if overruled else ratio:.0f} times the usual"
        jumped = self._has_jumped(peer, work, votes, noise)
        if jumped and may_refuse:
            return Finding(refused=True, offence=too_large)

        excess = ratio / noise
        majority = overruled or _is_outvoted(work, votes, self._norm_like(work)) or len(votes) <= 2 < trainers
        if self._agrees(peer) and not jumped:
            # A weight change that is larger than its optimizer steps explain overshoots, even in the right direction.
            full = (excess <= _FULL_SAY_FACTOR and not self._local) if majority else excess <= _FULL_SAY_FACTOR_OF_TWO
            longer = max(times_usual(_steps_in), 1) if self._local else 1
            return Finding(outlier=_outlier(1 if full else min(longer / size, 1), 1 / excess_weight), offence=offence)
        say = min((_EQUAL_SAY_FACTOR / excess) ** 2, _OPPOSING_SAY if overruled else 1)
        if not majority:
            say = max(say, _LEAST_SAY_OF_TWO if opposes else 1)
        if opposes:
            offence = f"{too_large}, and it opposes the others"
        elif majority and excess > _NAMING_FACTOR:
            offence = too_large
        return Finding(outlier=_outlier(say / size, say / max(excess_weight, heavier)), offence=offence)

    def _dissent(self, peer: str) -> str | None:
        return dissent(peer, self._records, self._norm_like, own_data=self._own_data)

    def _times_usual(self, peer: str, work: Work, votes: Mapping[str, Work], measure: Measure, trainers: int) -> float:
        own = measure(work)
        others = [measure(other) for voter, other in votes.items() if voter != peer]
        if not others:
            return 1.0
        # Every norm can fall at once, and a trainer's work can be from before that.
        lately = [measure(as_merged(member)) for member in self._recent if member.peer != peer]
        usual = max(median_low([own, *others]), median_high(lately) if lately else 0, _TINY)
        if own <= _CLOSE * usual or _is_outvoted(work, votes, measure):
            return own / usual
        if past := [measure(as_merged(member)) for member in self._past[peer]]:
            return own / max(usual, median_high(past) * self._growth(peer, votes, measure))
        # Two sides that start a run have nothing to be judged by. One that joins is judged by those that were there.
        return own / usual if lately or len(votes) <= 2 < trainers else 1.0

    def _growth(self, peer: str, votes: Mapping[str, Work], measure: Measure) -> float:
        """How many times the others have grown over their own pasts, as all do after a change of data or rate."""
        factors = []
        for voter, work in votes.items():
            if voter != peer and (past := [measure(m.work) for m in self._past[voter] if m.work]):
                factors.append(measure(work) / max(median_high(past), _TINY))
        return max(median_low(factors), 1.0) if factors else 1.0

    def _has_jumped(self, peer: str, work: Work, votes: Mapping[str, Work], noise: float) -> bool:
        measure = self._norm_like(work)
        past = [measure(member.work) for member in self._past[peer] if member.work]
        limit = _NORM_FACTOR * noise * self._growth(peer, votes, measure)
        return bool(past) and work.norm > limit * max(median_high(past), past[-1])

    def _refusals_before(self, peer: str) -> int:
        """The steps that have left its work out since it was last in one."""
        since = takewhile(lambda record: peer not in record.works, reversed(self._records))
        return sum(peer in record.offences for record in since)

    def _agrees(self, peer: str) -> bool:
        """Whether its cosine with the others has been positive beyond chance, since it has been an outlier."""
        lately = takewhile(lambda member: member.outlier, reversed(self._past[peer]))
        cosines = [member.agreement or 0.0 for member in lately][: _AGREEMENT_STEPS[1]]
        return _is_positive(cosines, errors=2) and cosines[0] > -fmean(cosines) / 2  # or it has just turned

    def _opposes(self, peer: str) -> bool:
        """Whether its cosine has been negative beyond chance. An ordinary step in between does not clear it."""
        negated = [-(m.agreement or 0.0) for m in reversed(self._past[peer]) if m.outlier]
        return not self._agrees(peer) and any(_is_positive(negated[:n], errors=3) for n in (_AGREEMENT_STEPS[1], None))

    def _norm_like(self, work: Work, *, strict: bool = False) -> Measure:
        """Gives the norm that another contribution could have had with the amount and the difficulty of this one.

        A gradient of more samples need not be smaller, and only the `strict` measure expects it to be.
        """

        def of_change(other: Work) -> float:
            # It grows as a random walk does with the optimizer steps in it, and with the error feedback in it.
            own, others = (min(max(each.carried, 1.0), _MOST_CARRIED) for each in (work, other))
            longer = math.sqrt(max(1.0, _steps_in(work) / other.batches))
            return other.norm * min(longer, _MOST_FOR_BATCHES) * own / others

        def of_gradient(other: Work) -> float:
            harder = work.loss / other.loss if work.loss and other.loss and other.loss > 0 else 1.0
            fewer = max(0.0 if strict else 1.0, other.samples / work.samples)
            return other.norm * math.sqrt(fewer) * min(max(harder, 1.0), _MOST_FOR_LOSS)

        return of_change if self._local else of_gradient


def panels(records: Sequence[Record], works: Mapping[str, Work]) -> list[tuple[list[Record], dict[str, Work]]]:
    """Each is compared with every other, so a large group is judged in random panels, each with its own past."""
    if (count := len(works) // _PANEL) < 2:
        return [(list(records), dict(works))]
    found: list[tuple[list[Record], dict[str, Work]]] = [([], {}) for _ in range(count)]
    for peer, work in works.items():
        found[int(digest(f"{len(records) and records[-1].step} {peer}".encode()), 16) % count][1][peer] = work
    for record in records:
        for past, own in found:
            past.append(replace(record, members=tuple(filter(None, map(record.member, own)))))
    return found


def _is_outvoted(work: Work, votes: Mapping[str, Work], measure: Measure) -> bool:
    """Whether most trainers, this one included, are under half its size."""
    return 2 * sum(2 * measure(other) < measure(work) for other in votes.values()) > len(votes)


def _is_positive(cosines: Sequence[float], errors: float) -> bool:
    """Whether their mean is so many standard errors above zero."""
    if len(cosines) < _AGREEMENT_STEPS[0]:
        return False
    return fmean(cosines) > max(_LEAST_AGREEMENT, errors * stdev(cosines) / math.sqrt(len(cosines)))


def _steps_in(work: Work) -> float:
    return min(work.batches, work.samples)


def _outlier(scale: float, trust: float) -> Outlier:
    return Outlier(max(scale, _TINY), max(trust, _TINY))


def as_merged(member: Member) -> Work:
    """Only what was let into a step can vouch for a later contribution, so persistence earns nothing."""
    assert member.work is not None
    if outlier := member.outlier:
        return replace(member.work, norm=member.work.norm * outlier.scale, weight=member.work.weight * outlier.trust)
    return member.work


def exceeds(squares: float, norm: float) -> bool:
    """Whether a measured sum of squares is more than a norm allows."""
    return math.sqrt(squares) > norm * _ROUNDING + 1e-15


def largest_result(members: Collection[Member]) -> float:
    """The norm that no honest merge of these members' contributions can pass."""
    works = [as_merged(member) for member in members if member.work]
    return sum(work.weight * work.norm for work in works) / sum(work.weight for work in works)
