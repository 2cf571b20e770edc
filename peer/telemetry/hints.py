"""Why a trainer waits or is left out, and what would help. A remedy is given only to the peer that can apply it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.protocol import bottleneck
from potluck.peer.protocol.history import Cause, Record

_MOST_WAITING, _AIM = 0.25, 0.1
_MOST_GROWTH = 8  # much larger steps at once would change what the run learns
_STEPS = 5
_REPEAT_SECONDS = 600
_SEE_STATUS = "potluck status shows who limits the run"

_CAUSES: dict[Cause, str] = {
    "batch": "its batches take far longer than the others', and are out of date when they end",
    "device": "its contributions are ready later than the others'",
    "uplink": "its uploads take longer than the others'",
    "downlink": "it fetches each result more slowly than the others",
    "reducing": "it reduces more slowly than the others",
    "silence": "it keeps falling silent",
}
_FASTER_LINK = "A faster link would help, or less other traffic on this one"
_REMEDIES: dict[Cause, str] = {
    "uplink": _FASTER_LINK,
    "downlink": _FASTER_LINK,
    "reducing": _FASTER_LINK,
    "batch": "A lower per_device_train_batch_size or gradient_accumulation_steps here would help",
    "device": "A faster device would help, or fewer other programs on this one",
    "silence": "Check that this machine does not sleep or swap, and that its link holds",
}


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

    def __init__(self, me: str, *, is_founder: bool) -> None:
        self._me = me
        self._is_founder = is_founder
        self._rounds: deque[RoundTimes] = deque(maxlen=_STEPS)
        self._quiet_until = self._own_quiet_until = -math.inf

    def own_delay(self, records: Sequence[Record], rules: CollaborativeArguments, now: float) -> str | None:
        """For the member that is late, or that the others keep waiting for."""
        member = records[-1].member(self._me)
        if not member or now < self._own_quiet_until:
            return None
        local, waited_for = rules.sync == "local", bottleneck.waited_for(records)
        if member.portion < 1 and (local or not member.work):
            link = f"This peer's uplink{f' of {member.bandwidth:g} Mbit/s' * bool(member.bandwidth)}"
            if local:
                text = (
                    f"{link} carries about {100 * member.portion:.2g}% of a contribution in the time of the others'. "
                )
                counts = member.work or not member.delay or member.delay.steps < _STEPS
                text += "It sends the rest in later steps" if counts else "Even that comes too late, and is not used"
            else:
                text = f"{link} cannot carry its gradients in the time of the others', so its work is not used"
            remedy = _REMEDIES["uplink"] + ("" if local else ". A run with sync: local could use this link")
        elif member.delay and member.delay.steps >= _STEPS and not member.work:
            text, remedy = f"This peer's work is not used: {_CAUSES[member.delay.cause]}", _REMEDIES[member.delay.cause]
        elif waited_for and waited_for[0] == self._me:
            text = f"The others wait for this peer, for {waited_for[2]:.0%} of each step: {_CAUSES[waited_for[1]]}"
            remedy = _REMEDIES[waited_for[1] if local or waited_for[1] != "device" else "batch"]
        else:
            return None
        self._own_quiet_until = now + _REPEAT_SECONDS
        return f"{text}. {remedy}"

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
            longer = "The leader lengthens the steps as far as it can"
        step = f"each step of {_seconds(whole)}"
        if stragglers >= max(exchange, rest):
            return f"the last trainer answers {_seconds(stragglers)} late in {step}. {_SEE_STATUS}"
        if exchange >= rest:
            cause, remedy = f"the exchange takes {_seconds(exchange)} in {step}", f"{_fewer_bytes(rules)}{longer}"
        elif rules.min_trainers > 1:
            cause, remedy = f"{step} may be waiting for the work of min_trainers, {rules.min_trainers}", longer
        else:
            cause, remedy = f"this machine takes {_seconds(rest)} to encode and apply {step}", longer
        return f"{cause}. {_SEE_STATUS}. {remedy}" if self._is_founder else f"{cause}. {_SEE_STATUS}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"


def _fewer_bytes(rules: CollaborativeArguments) -> str:
    if rules.sync == "gradients":
        lesser = ["compression: int8"] * (rules.compression != "int8") + ["overlap: true"] * (not rules.overlap)
        settings = "sync: local, as in configs/home-internet.yaml" + "".join(f", or {each}" for each in lesser)
    elif rules.compression != "sparse":
        settings = "compression: sparse"
    elif rules.overlap and rules.sparse_top_k == "auto":
        return ""
    else:
        settings = "sparse_top_k: auto" if rules.overlap else "overlap: true"
    return f"A new run would gain from {settings}. "
