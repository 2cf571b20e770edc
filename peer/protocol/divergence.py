"""When a run has diverged: its weights are not finite, or are finite but ruined.

Every peer judges the same records and weights, so all stop at the same step with no message between them. A false
alarm stops a run until its founder comes, so the limits are far beyond an ordinary spike.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from msgspec import Struct

from potluck.peer.protocol.history import RECENT_RECORDS, History, Record
from potluck.peer.protocol.manifest import Run

LOSS_LAG = 2  # a step's loss is of the weights before it, and with overlap of those a step earlier still
_SPIKE_STEPS = 4  # in a row, after which a spike that a higher rate has caused is a divergence
_LONG_STEPS = 16  # the same for a spike with no known cause, and how long a higher rate is blamed
_USUAL_STEPS = 8
_WORSE_THAN_GUESSING = 13.0  # nats: among 440,000 tokens. Harder data does not keep a loss above this
_LEAST_FALL, _LEAST_RISE = 0.9, 1.05
_MOST_NORM_GROWTH = 30  # in one step
_USUAL_WEIGHT = 0.1  # smaller ones, such as zeros at the start, may grow by any factor
_UNTRIED_RISE = 4


class Divergence(Struct, frozen=True):
    step: int
    id: str
    cause: str
    last_good: int  # the last step whose weights are taken to be sound

    @classmethod
    def at(cls, history: History, cause: str, ruined_steps: int = 1) -> "Divergence":
        return cls(history.step, history.head.id, cause, max(history.step - ruined_steps, 0))

    def __str__(self) -> str:
        return (
            f"The run has diverged at step {self.step}: {self.cause}. Its peers keep their last good model and "
            "wait. The founder runs potluck amend --learning_rate RATE with a lower rate, and then potluck rollback, "
            "which lists the steps to go back to. After a false alarm: potluck amend --detect_divergence false"
        )


def find_divergence(run: Run, history: History, norm_before: float | None, norm: float) -> Divergence | None:
    """Judges the last step, given the norms of the finite weights before and after it."""
    size = sum(parameter.size for parameter in run.manifest.model.parameters)
    if norm_before is not None and norm > _MOST_NORM_GROWTH * max(norm_before, _USUAL_WEIGHT * math.sqrt(size)):
        return Divergence.at(history, f"the norm of the weights has jumped from {norm_before:.3g} to {norm:.3g}")
    losses = _losses(run, history)
    after_rise, unexplained = _spike_after_rise(losses), _unexplained_spike(losses)
    if after_rise >= _SPIKE_STEPS or (unexplained >= _LONG_STEPS and not _is_falling(losses)):
        steps = max(after_rise, unexplained)
        cause = f"the loss has risen from about {_usual(losses[:-steps]):.3g} to {history.head.record.loss:.3g}"
        return Divergence.at(history, cause, steps + LOSS_LAG)
    return None


def spike_length(run: Run, history: History) -> int:
    """The last steps in which every trainer's loss was ruinous. One with harder data, or a fault, cannot make any."""
    losses = _losses(run, history)
    return max(_spike_after_rise(losses), _unexplained_spike(losses))


def last_proven(run: Run, history: History) -> int:
    """The last step whose weights the losses since have shown to be sound."""
    return history.step - spike_length(run, history) - LOSS_LAG


def is_ruinous(loss: float, usual: float, times: int = 2) -> bool:
    """In nats, so that a loss near zero may rise many times over."""
    return not loss <= times * (abs(usual) + 1)


def is_ruined(run: Run, history: History, held_out: float, best: float | None, *, in_doubt: bool) -> bool:
    """Judges the weights by their held-out loss and the lowest so far. With a low training loss, they only overfit."""
    if not math.isfinite(held_out):
        return in_doubt or best is not None
    losses = _losses(run, history)
    fits_badly = bool(losses) and 2 * min(each.lowest for each in losses[-LOSS_LAG:]) > held_out
    if best is not None and fits_badly and is_ruinous(held_out, best):
        return True
    before = _losses(run, history, of_any_scale=True)[: -spike_length(run, history) or None]
    known = [*([_usual(before)] if before else []), *([] if best is None else [best])]
    return in_doubt and bool(known) and is_ruinous(held_out, max(known))


class _Loss(Struct, frozen=True):
    """Of one step's trainers."""

    lowest: float
    highest: float
    rate_rose: bool  # faster than in any warm-up, so by an amendment


def _recent(history: History) -> list[Record]:
    return [record for record in history.last_records(RECENT_RECORDS) if record.step]


def _losses(run: Run, history: History, *, of_any_scale: bool = False) -> list[_Loss]:
    """Since the data last changed, for earlier ones do not compare."""
    settings, found = run.manifest.settings, list[_Loss]()
    if not of_any_scale and ("task" not in settings or settings.get("problem_type") == "regression"):
        return found  # a script's loss and a regression's have no known scale
    records = _recent(history)
    for last, record in itertools.pairwise(records[:1] + records):
        own = [work.loss for work in record.works.values() if work.loss is not None]
        if not own or record.data != last.data:
            found.clear()
        if own:
            warmup = run.at(record.step).warmup  # a rate goes by its step's plan, which can be as little as one sample
            before, after = warmup.position(last.step - 1, history) + 1, warmup.position(record.step, history)
            rose = record.lr_factor * before > _LEAST_RISE * last.lr_factor * after
            found.append(_Loss(min(own), max(own), rose))
    return found


def _usual(before: Sequence[_Loss]) -> float:
    return max(each.highest for each in before[-_USUAL_STEPS:])


def _spike_after_rise(losses: Sequence[_Loss]) -> int:
    """The step with the new rate still has the loss of the old weights, so new data that came with it is usual."""
    longest = 0
    for after in range(max(len(losses) - _LONG_STEPS, 1), len(losses)):
        if losses[after - 1].rate_rose:
            usual = _usual(losses[:after])
            ruinous = [is_ruinous(each.lowest, usual) for each in reversed(losses[after:])]
            longest = max(longest, [*ruinous, False].index(False))
    return longest


def _unexplained_spike(losses: Sequence[_Loss]) -> int:
    longest, lowest = 0, math.inf
    for length in range(1, len(losses)):
        if (lowest := min(lowest, losses[-length].lowest)) <= _WORSE_THAN_GUESSING:
            break
        # The median, since the rise may have taken a few steps.
        if is_ruinous(lowest, statistics.median(each.highest for each in losses[:-length][-_USUAL_STEPS:]), times=4):
            longest = length
    return longest


def _is_falling(losses: Sequence[_Loss]) -> bool:
    last, half = [each.lowest for each in losses[-_LONG_STEPS:]], _LONG_STEPS // 2
    return statistics.median(last[half:]) < _LEAST_FALL * statistics.median(last[:half])


def rate_is_untried(history: History) -> bool:
    """Whether the rate has just jumped, so that no loss shows yet what that has done to the weights."""
    factors = [record.lr_factor for record in _recent(history)]
    return len(factors) > LOSS_LAG and max(factors[-LOSS_LAG:]) > _UNTRIED_RISE * max(factors[:-LOSS_LAG])
