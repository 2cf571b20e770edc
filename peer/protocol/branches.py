"""What two branches of a run have in common, and the credit for work when a rollback moves from one to the other.

Work that has once been credited stays so, and counts once, whichever branch the run is on.
"""

import bisect
from collections import Counter
from typing import Self

from msgspec import Struct

from potluck.peer.protocol.history import RECENT_RECORDS, Count, History
from potluck.peer.protocol.manifest import Rollback, Run, Undone

_MOST_IDS = 32  # by which a later rollback recognises the branch that this one leaves


def last_shared_step(one: History, other: History) -> int:
    steps = range(min(one.step, other.step) + 1)
    return bisect.bisect_left(steps, True, key=lambda step: one.id_at(step) != other.id_at(step)) - 1


def samples_after(history: History, step: int) -> int:
    return history.head.record.total_samples - history.samples_at(max(step, 0))


class ForkPoint(Struct, frozen=True):
    """The last step that two branches share, and the credit up to it."""

    step: Count
    credit: dict[str, Count]

    @classmethod
    def of(cls, one: History, other: History, noted: Self | None = None) -> Self:
        """The credit is exact if either's records reach back so far, or for a name that has worked on one side only.

        Otherwise it is too high. So a peer notes the fork point when it gives a branch up, while the other is young.
        """
        step = last_shared_step(one, other)
        credit = _rewound(one, step) & _rewound(other, step)
        return cls(step, dict(credit & Counter(noted.credit) if noted and noted.step >= step else credit))


def _rewound(history: History, step: int) -> Counter[str]:
    credit = history.credit.copy()
    for record in history.last_records(RECENT_RECORDS):
        for member in record.members if record.step > step else ():
            if member.work and member.name:
                credit[member.name] -= member.work.samples
    return credit


def _carried_out(run: Run, history: History) -> tuple[Rollback, ...]:
    rollbacks, head = run.manifest.rollbacks, history.head
    done = (n for n, each in enumerate(rollbacks, 1) if each.order <= head.record.epoch or each.id == head.id)
    return rollbacks[: max(done, default=0)]


def total_credit(run: Run, history: History) -> Counter[str]:
    """The samples of each name, in the history and in the steps that rollbacks have undone."""
    undone = Counter[str]()
    for rollback in {each.order: each for each in _carried_out(run, history)}.values():
        undone = Counter(rollback.credit) + (Counter() if rollback.undone else undone)
    return history.credit + undone


def rollback_to(checkpoint: History, run: Run, history: History, noted: ForkPoint | None = None) -> Rollback:
    """From `history` to a checkpoint on any branch. `noted` is the fork point that the checkpoint holds."""
    fork = ForkPoint.of(history, checkpoint, noted)
    credited = Counter(fork.credit)  # the part of the checkpoint's work that has its credit already
    for earlier in _carried_out(run, history):
        credited |= _credited_by(earlier, checkpoint)
    steps = range(fork.step + 1, history.step + 1)
    ids = {step: _short_id(history, step) for step in steps[:: len(steps) // _MOST_IDS + 1]}
    credit = dict(total_credit(run, history) - credited)
    return Rollback(checkpoint.step, checkpoint.head.id, credit, Undone(ids, dict(history.credit)))


def _short_id(history: History, step: int) -> str:
    return (history.id_at(step) or "")[:12]


def _credited_by(rollback: Rollback, checkpoint: History) -> Counter[str]:
    """The work that the checkpoint shares with the branch that the rollback left. In doubt, it is taken to be more."""
    if not rollback.undone:  # 0.1.0 went back only along the history
        left = checkpoint.holds(rollback.step, rollback.id) and checkpoint.head.record.epoch < rollback.order
        return checkpoint.credit if left else Counter()
    ids = rollback.undone.ids
    lacking = [step for step, id in ids.items() if _short_id(checkpoint, step) != id]
    if len(lacking) == len(ids):
        return Counter()
    return _rewound(checkpoint, min(lacking) - 1 if lacking else checkpoint.step) & Counter(rollback.undone.credit)
