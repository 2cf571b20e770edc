"""Histories that branch off one another."""

from msgspec.structs import replace

from potluck.peer.protocol.history import History, Step
from potluck.testing.runs import KEYS, A, make_step, member

FOUNDING = History.starting_with(make_step(member(A)))


def grown(history, steps, samples=1, name="guest", epoch=0):
    """A copy with so many more steps. Branches differ if their samples or names do."""
    history = history.copy()
    for _ in range(steps):
        record = make_step(member(A, samples, name=name), after=history.head).record
        history.append(Step.open(KEYS[0].sign_value(replace(record, epoch=epoch))))
    return history
