"""Why a trainer waits, and which setting would help."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

from potluck.peer.config.arguments import CollaborativeArguments

_MOST_WAITING, _AIM = 0.25, 0.1
_MOST_GROWTH = 8  # much larger steps at once would change what the run learns
_STEPS = 5
_REPEAT_SECONDS = 600


@dataclass(frozen=True)
class RoundTimes:
    """One trainer's seconds, from one step to the next."""

    ended: float
    whole: float
    waiting: float
    for_stragglers: float
    exchanging: float


class Hints:
    """Names the cause and a remedy, at most every ten minutes, when a trainer waits for much of its time."""

    def __init__(self) -> None:
        self._rounds: deque[RoundTimes] = deque(maxlen=_STEPS)
        self._quiet_until = -math.inf

    def consider(self, times: RoundTimes, rules: CollaborativeArguments, target: int) -> str | None:
        """Goes by medians, since one round can span a freeze or a download."""
        self._rounds.append(times)
        share = median(each.waiting / each.whole for each in self._rounds)
        if len(self._rounds) < _STEPS or share <= _MOST_WAITING or times.ended < self._quiet_until:
            return None
        self._quiet_until = times.ended + _REPEAT_SECONDS
        return f"This peer waits {share:.0%} of its time: {self._cause_and_remedy(share, rules, target)}"

    def _cause_and_remedy(self, share: float, rules: CollaborativeArguments, target: int) -> str:
        whole = median(each.whole for each in self._rounds)
        stragglers = median(each.for_stragglers for each in self._rounds)
        exchange = median(each.exchanging for each in self._rounds)
        rest = share * whole - stragglers - exchange
        factor = min(share / max(1 - share, 1e-3) * (1 - _AIM) / _AIM, _MOST_GROWTH)
        longer = f"potluck amend --target_batch_size {float(f'{target * factor:.2g}'):.0f} would make steps rarer"
        if rules.target_batch_size == "auto":
            longer = "the leader lengthens the steps as far as it can"
        if stragglers >= max(exchange, rest):
            return (
                f"the slowest trainer answers {_seconds(stragglers)} late in each step of {_seconds(whole)}. "
                "A lower per_device_train_batch_size or gradient_accumulation_steps there would help"
            )
        step = f"each step of {_seconds(whole)}"
        if exchange >= rest:
            return f"the exchange takes {_seconds(exchange)} in {step}. {_fewer_bytes(rules)}; {longer}"
        if rules.min_trainers > 1:
            return f"{step} may be waiting for the work of min_trainers, {rules.min_trainers}; {longer}"
        return f"this machine takes {_seconds(rest)} to encode and apply {step}; {longer}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"


def _fewer_bytes(rules: CollaborativeArguments) -> str:
    if rules.sync == "gradients":
        lesser = ["compression: int8"] * (rules.compression != "int8") + ["overlap: true"] * (not rules.overlap)
        settings = "sync: local, as in configs/home-internet.yaml" + "".join(f", or {each}" for each in lesser)
    elif rules.compression != "sparse":
        settings = "compression: sparse"
    elif rules.overlap and rules.sparse_top_k == "auto":
        return "potluck status shows each peer's uplink, and the slowest sets the pace"
    else:
        settings = "sparse_top_k: auto" if rules.overlap else "overlap: true"
    return f"potluck status shows each peer's uplink. A new run would gain from {settings}"
