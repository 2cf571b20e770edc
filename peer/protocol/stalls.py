"""Why a round makes no step, and what can be done about it.

Members log these texts and show them in `potluck status`, so none holds a figure that changes while the cause lasts.
"""

from collections.abc import Collection
from typing import NamedTuple

# The kinds of failed attempt. Each has a place for the members behind it.
REFUSED = "the work of {} is left out, for the reason that each round_failed event gives"
MALFORMED = "the contributions of {} are malformed, not finite, or larger than declared"
DRIFTED = "the weights of {} drift from the others'"
NO_OFFER = "no offer comes from {}"
SHORT = "fewer samples come from {} than were reported"
EXCHANGE = "the exchange fails with {}"

_MOST_NAMED = 3
_REMEDY = "The founder can lower min_trainers with potluck amend, or remove a member with potluck revoke"


class Failure(NamedTuple):
    """Why an attempt has made no step."""

    text: str
    kind: str
    peers: Collection[str]  # those behind it


def label(name: str | None, peer: str) -> str:
    """Many members can hold one invite, so its name comes with the end of the id."""
    return f"{name} ({peer[-6:]})" if name else peer


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_MOST_NAMED]) + (" and others" if len(names) > _MOST_NAMED else "")


def too_few_trainers(present: int, needed: int, *, full: bool) -> str:
    remedy = "The founder can lower it with potluck amend" if present else "A trainer has to join"
    if full:
        remedy = "The round is full at its target_group_size, so a member that does not train has to leave"
    return f"Waiting for trainers: {present} present, and min_trainers is {needed}. {remedy}"


def catching_up(names: Collection[str]) -> str:
    return f"Waiting for {_listed(names)} to catch up: steps come faster than it can fetch them"


def outnumbered() -> str:
    return "Waiting a little longer for the others: most have fallen silent, so it may be this peer that is cut off"


def diverged() -> str:
    return "Waiting for the founder to run potluck rollback: the run has diverged"


def no_samples(names: Collection[str], *, needed: bool) -> str:
    text = f"Waiting for samples from {_listed(names)}: no batch has come for a long time"
    return f"{text}. {_REMEDY}" if needed else text


def no_answer(names: Collection[str], missing: str) -> str:
    return f"Waiting for the {missing} of {_listed(names)}"


def keeps_failing(kind: str, names: Collection[str], *, needed: bool) -> str:
    text = f"The step fails again and again: {kind.format(_listed(names))}"
    return f"{text}. min_trainers allows no step without it. {_REMEDY}" if needed else text
