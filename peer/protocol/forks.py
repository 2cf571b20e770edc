"""Whether to give up our history for another peer's."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from potluck.peer.errors import DamagedError
from potluck.peer.protocol.history import Evidence, History, Step
from potluck.peer.protocol.manifest import Run

_YOUNG_BRANCH_STEPS = 4


@dataclass(frozen=True, order=True)
class Branch:
    """One side of a fork. The greater one wins, so a fast peer on its own cannot erase a majority's work."""

    trainers: int
    total_samples: int  # both sides count the samples before the fork, so these cancel
    id: str


@dataclass(frozen=True)
class Claim:
    """Another peer's history, as far as it has proved it."""

    peer: str
    step: int
    shared: int  # the last step that is in both histories
    against: str  # our head when it was examined
    forks: bool
    branch: Branch
    witnessed: bool  # it goes on from our head with a result that we received ourselves

    @classmethod
    def examine(cls, ours: History, peer: str, step: int, shared: int, evidence: Evidence, held: str | None) -> Self:
        # A signature on a parent that we have too may have been given to our own branch, and copied from there.
        trainers = sum(
            proof.step > shared and not ours.holds(proof.step - 1, proof.parent) and proof.is_by(trainer)
            for trainer, proof in evidence.proofs.items()
        )
        forks, witnessed = shared < ours.step, False
        if evidence.next and not forks:
            try:
                witnessed = Step.open(evidence.next).record.result == held
            except DamagedError:
                trainers = 0
        branch = Branch(trainers, evidence.total_samples, evidence.head)
        return cls(peer, step, shared, ours.head.id, forks, branch, witnessed)

    def beats(self, ours: History, active_trainers: int) -> bool:
        """`company` is the trainers at work on our head. Two or more are a branch before they have made a step."""
        # Not for long, or an idle trainer would count on its own side only, and neither side would yield.
        young = active_trainers > 1 and ours.step - self.shared <= _YOUNG_BRANCH_STEPS
        trainers = max(ours.trainers_since(self.shared + 1), active_trainers if young else 0)
        return self.branch > Branch(trainers, ours.head.record.total_samples, ours.head.id)


@dataclass(frozen=True)
class Lead:
    """A peer to follow, and how far."""

    peer: str
    step: int
    forks: bool


def choose(ours: History, claims: Iterable[Claim], active_trainers: int) -> Lead | None:
    live = [claim for claim in claims if claim.forks or claim.against == ours.head.id]
    if winners := [claim for claim in live if claim.beats(ours, active_trainers)]:
        best = max(winners, key=lambda claim: claim.branch)
        return Lead(best.peer, best.step, best.forks)
    return next((Lead(claim.peer, ours.step + 1, forks=False) for claim in live if claim.witnessed), None)


def supersedes(newer: tuple[Run, History], older: tuple[Run, History]) -> bool:
    """The fork rule, for two checkpoints of one run. None of the founder's changes is given up for it."""
    (new_run, new), (old_run, old) = newer, older
    if old_run.amends(new_run):
        return False
    if new.head.id == old.head.id:
        return new_run.amends(old_run)
    if new_run.accepts(new.head) != new_run.accepts(old.head):
        return new_run.accepts(new.head)
    if old.holds(new.step, new.head.id) or new.holds(old.step, old.head.id):
        return new.step > old.step
    steps = range(min(new.step, old.step) + 1)
    parted = bisect.bisect_left(steps, True, key=lambda step: new.id_at(step) != old.id_at(step))
    ours, theirs = (Branch(h.trainers_since(parted), h.head.record.total_samples, h.head.id) for h in (new, old))
    return ours > theirs
