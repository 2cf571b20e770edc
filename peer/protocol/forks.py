"""The fork rule: whether to give up our history for another peer's.

A branch with clearly more work wins. A claim to work cannot be checked, so it is believed only as far as the speeds
that the other side has witnessed allow. Otherwise the branch with more trainers wins, and then that with more samples.
Each side tells the other how much it believes, so both reach the same verdict.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from statistics import median
from typing import Self

from potluck.peer.errors import DamagedError
from potluck.peer.protocol.branches import last_shared_step
from potluck.peer.protocol.history import Evidence, History, Step
from potluck.peer.protocol.manifest import Run

_CLEARLY_MORE = 1.5  # times the other side's samples
_STEPS_IN_HAND = 2  # that the other side is credited with, for the work that it has not committed yet
_SPEED_UP = 2.0  # while we were away, since a trainer that is alone waits for nobody
_USUAL_STEPS = 9
_YOUNG_BRANCH_STEPS = 4


@dataclass(frozen=True)
class Branch:
    """One side of a fork, since the last step that both have."""

    trainers: int
    samples: int  # as its holder says
    believed: int  # the most samples that the other side finds possible
    id: str

    def __str__(self) -> str:
        return f"{self.samples} samples from {self.trainers} trainers, who could have done {self.believed}"

    def beats(self, other: "Branch", step_samples: int) -> bool:
        for first, second in ((self, other), (other, self)):
            if min(first.samples, first.believed) > _CLEARLY_MORE * (second.samples + _STEPS_IN_HAND * step_samples):
                return first is self
        return (self.trainers, self.samples, self.id) > (other.trainers, other.samples, other.id)


@dataclass(frozen=True)
class Witness:
    """What one side has seen, by which it judges how much the other can have done."""

    history: History
    now: float  # Unix time
    at_work: Mapping[int, float] = field(default_factory=dict)  # seconds with several trainers, after each step

    def possible_samples(self, shared: int, trainers: Iterable[str]) -> int:
        """What these trainers can have computed elsewhere since the step `shared`, while they did not work with us."""
        history, seconds_after = self.history, cache(self._seconds_after)
        total = sum(
            speed * seconds_after(min(max(history.last_step_of(trainer) or 0, shared), history.step))
            for trainer in set(trainers)
            if (speed := history.speed_of(trainer))
        )
        return int(min(total, 2**62)) if total > 0 else 0

    def _seconds_after(self, step: int) -> float:
        """A round that we were at work on counts for no longer than a usual one, or stalling us would earn time."""
        usual = median(record.seconds for record in self.history.last_records(_USUAL_STEPS))
        rounds = [seconds for parent, seconds in self.at_work.items() if parent >= step]
        away = max(self.now - self.history.time_at(step) - sum(rounds), 0.0)
        return _SPEED_UP * away + sum(min(seconds, usual) for seconds in rounds)

    def evidence(self, shared: int, their_trainers: Iterable[str]) -> Evidence:
        ours = self.history
        following = ours.after(ours.id_at(shared) or "")
        return Evidence(
            ours.head.id,
            ours.head.record.total_samples,
            ours.proofs_after(shared),
            following.signed if following else None,
            self.possible_samples(shared, their_trainers),
        )


@dataclass(frozen=True)
class Claim:
    """Another peer's history, as far as it has proved it."""

    peer: str
    step: int
    shared: int  # the last step that is in both histories
    against: str  # our head when it was examined
    forks: bool
    branch: Branch
    believes: int  # of our side
    witnessed: bool  # it goes on from our head with a result that we received ourselves

    @classmethod
    def examine(cls, witness: Witness, peer: str, step: int, shared: int, shown: Evidence, held: str | None) -> Self:
        ours = witness.history
        # A signature on a parent that we have too may have been given to our own branch, and copied from there.
        trainers = [
            trainer
            for trainer, proof in shown.proofs.items()
            if proof.step > shared and not ours.holds(proof.step - 1, proof.parent) and proof.is_by(trainer)
        ]
        forks, witnessed = shared < ours.step, False
        if shown.next and not forks:
            try:
                witnessed = Step.open(shown.next).record.result == held
            except DamagedError:
                trainers = []
        samples = shown.total_samples - ours.samples_at(shared)
        branch = Branch(len(trainers), samples, witness.possible_samples(shared, trainers), shown.head)
        return cls(peer, step, shared, ours.head.id, forks, branch, shown.believes, witnessed)

    def beats(self, run: Run, ours: History, active_trainers: int) -> bool:
        """Two or more trainers that are at work on our head are a branch before they have made a step."""
        # Not for long, or an idle trainer would count on its own side only, and neither side would yield.
        young = active_trainers > 1 and ours.step - self.shared <= _YOUNG_BRANCH_STEPS
        trainers = max(len(ours.proofs_after(self.shared + 1)), active_trainers if young else 0)
        samples = ours.head.record.total_samples - ours.samples_at(self.shared)
        own = Branch(trainers, samples, self.believes, ours.head.id)
        return self.branch.beats(own, run.at(self.shared + 1).target_batch_size)


@dataclass(frozen=True)
class Lead:
    """A peer to follow, and how far."""

    peer: str
    step: int
    forks: bool


def choose(run: Run, ours: History, claims: Iterable[Claim], active_trainers: int) -> Lead | None:
    live = [claim for claim in claims if claim.forks or claim.against == ours.head.id]
    if witnessed := next((claim for claim in live if claim.witnessed), None):
        further = witnessed.beats(run, ours, active_trainers)
        return Lead(witnessed.peer, witnessed.step if further else ours.step + 1, forks=False)

    def credible(claim: Claim) -> tuple[int, int]:
        return ours.samples_at(claim.shared) + min(claim.branch.samples, claim.branch.believed), claim.step

    best = max((claim for claim in live if claim.beats(run, ours, active_trainers)), key=credible, default=None)
    return Lead(best.peer, best.step, best.forks) if best else None


def supersedes(newer: tuple[Run, History], older: tuple[Run, History]) -> bool:
    """The fork rule, for two checkpoints of one run. None of the founder's changes is given up for it."""
    (new_run, new), (old_run, old) = newer, older
    if not new_run.includes(old_run):
        return False
    if new.head.id == old.head.id:
        return new_run.amends(old_run)
    if new_run.accepts(new.head) != new_run.accepts(old.head):
        return new_run.accepts(new.head)
    if old.holds(new.step, new.head.id) or new.holds(old.step, old.head.id):
        return new.step > old.step
    shared = max(last_shared_step(new, old), 0)

    def branch(history: History, other: History) -> Branch:
        trainers, samples = history.proofs_after(shared + 1), history.samples_at(history.step) - new.samples_at(shared)
        believed = Witness(other, history.time_at(history.step)).possible_samples(shared, trainers)
        return Branch(len(trainers), samples, believed, history.head.id)

    return branch(new, old).beats(branch(old, new), new_run.at(shared + 1).target_batch_size)
