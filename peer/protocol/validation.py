"""Which contributions are too far out to be honest.

Clipping would not do: an update times -10, clipped to three medians, still cancels three honest peers. So each
contribution declares its norm, reducers confirm it, and one that is far outside both the group's and recent history's
is left out whole.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import median_high

from potluck.peer.protocol import spans
from potluck.peer.protocol.history import Record, Work

RECENT_STEPS = 3
_NORM_FACTOR = 4.0
_MOST_FOR_LOSS = 4.0  # harder data gives larger gradients, but the loss is only a claim
_MOST_CARRIED = 4.0  # likewise a claim
_SAMPLES_FACTOR = 8
_ONE_BATCH_FACTOR = 128  # a trainer stops at a whole step's samples, but never splits a batch
_POSITIONS_FACTOR = 1000  # those of dropped batches count as read too
_WEIGHT_FACTOR = 100  # one peer's samples can be words, and another's pages
_ROUNDING = 1.02


def objections(
    works: Mapping[str, Work], recent: Sequence[Record], *, local: bool, target: int, leniency: float = 1
) -> dict[str, str]:
    past = [(peer, work) for record in recent for peer, work in record.works.items()]
    found = {}
    for peer, work in works.items():
        references = [[w for other, w in entries if other != peer and w.norm] for entries in (works.items(), past)]
        repeats = sum(peer in record.offences for record in recent) > 1
        slack = leniency / 2 if repeats else leniency
        if reason := _objection(work, [some for some in references if some], local, target, slack):
            found[peer] = reason
    return found


def _objection(work: Work, references: list[list[Work]], local: bool, target: int, slack: float) -> str | None:
    def times_usual(claimed: float, measure: Callable[[Work], float]) -> float:
        return claimed / max(1e-30, *(median_high(map(measure, some)) for some in references))

    if spans.size(work.positions) > _POSITIONS_FACTOR * work.samples:
        return "it claims to have read far more samples than it holds"
    if not references:
        return None
    lenient = max(slack, 1)
    most_samples = _SAMPLES_FACTOR if work.batches > 1 else _ONE_BATCH_FACTOR
    if (ratio := times_usual(work.samples, lambda other: max(other.samples, target))) > most_samples * lenient:
        return f"it claims {ratio:.0f} times the samples of a whole step"
    if (
        ratio := times_usual(work.weight / work.samples, lambda other: other.weight / other.samples)
    ) > _WEIGHT_FACTOR * lenient:
        return f"it claims {ratio:.0f} times the usual weight for a sample"
    # A handful of samples is noisy beyond what the square root law says.
    limit = (_NORM_FACTOR + 8 / work.samples) * slack
    if (ratio := times_usual(work.norm, lambda other: _norm_like(other, work, local))) > limit:
        return f"its norm is {ratio:.0f} times the usual"
    return None


def _norm_like(other: Work, work: Work, local: bool) -> float:
    """The norm that `other` could have had with the amount and the difficulty of `work`."""
    if local:  # a weight change grows with the optimizer steps in it, and with the error feedback that it carries
        own, others = (min(max(each.carried, 1.0), _MOST_CARRIED) for each in (work, other))
        return other.norm * max(1.0, min(work.batches, work.samples) / other.batches) * own / others
    harder = work.loss / other.loss if work.loss and other.loss and other.loss > 0 else 1.0
    return other.norm * math.sqrt(max(1.0, other.samples / work.samples)) * min(max(harder, 1.0), _MOST_FOR_LOSS)


def exceeds(squares: float, norm: float) -> bool:
    """Whether a measured sum of squares is more than a norm allows."""
    return math.sqrt(squares) > norm * _ROUNDING + 1e-15


def largest_result(works: Collection[Work], compression: str | None) -> float:
    """The norm that no honest merge of these contributions can pass."""
    if compression == "sparse":  # each value is a mean over its senders only
        return math.hypot(*(work.norm for work in works))
    return sum(work.weight * work.norm for work in works) / sum(work.weight for work in works)
