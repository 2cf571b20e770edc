"""The fork rule: whether to give up our history for another peer's.

A branch with clearly more work wins. A claim to work cannot be checked, so it is believed only as far as the speeds
that the other side has witnessed allow. Otherwise the branch with more trainers wins, and then that with more samples.
Each side tells the other how much it believes, so both reach the same verdict.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import median
from typing import Self

from potluck.peer.protocol.branches import last_shared_step, samples_after
from potluck.peer.protocol.history import RECENT_RECORDS, Evidence, History, Proof, Step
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

    def beats(self, other: "Branch", in_a_step: int) -> bool:
        for first, second in ((self, other), (other, self)):
            if min(first.samples, first.believed) > _CLEARLY_MORE * (second.samples + _STEPS_IN_HAND * in_a_step):
                return first is self
        return (self.trainers, self.samples, self.id) > (other.trainers, other.samples, other.id)


@dataclass(frozen=True)
class Witness:
    """What one side has seen, by which it judges how much the other can have done."""

    history: History
    now: float  # Unix time
    at_work: Mapping[int, float] = field(default_factory=dict)  # seconds with several trainers, after each step

    def possible_samples(self, shared: int, trainers: Iterable[str], claimant: str) -> int:
        """What these trainers can have computed elsewhere since the step `shared`, while they did not work with us."""
        history, seconds_after = self.history, cache(lambda step: self._seconds_after(max(step or 0, shared)))
        speeds = {trainer: history.speed_of(trainer) for trainer in trainers}
        total = sum(speed * seconds_after(history.last_step_of(peer)) for peer, speed in speeds.items() if speed)
        # A member that has been away may have found a trainer that we never saw.
        if not all(speeds.values()) and (left_at := history.last_seen(claimant)) is not None:
            total += history.usual_speed() * seconds_after(left_at)
        return int(min(total, 2**62)) if total > 0 else 0

    def _seconds_after(self, step: int) -> float:
        """A round that we were at work on counts for no longer than a usual one, or stalling us would earn time."""
        history = self.history
        step = min(step, history.step)
        usual = median(record.seconds for record in history.last_records(_USUAL_STEPS))
        rounds = [seconds for parent, seconds in self.at_work.items() if parent >= step]
        # Nobody knows when a step of protocol 1 was made. That counts for a claim only just after the upgrade.
        dates = map(history.time_at, range(step, max(history.step - RECENT_RECORDS, step) + 1))
        away = max(self.now - next(filter(None, dates), 0.0) - sum(rounds), 0.0)
        return _SPEED_UP * away + sum(min(seconds, usual) for seconds in rounds)

    def evidence(self, shared: int, their_trainers: Iterable[str], caller: str) -> Evidence:
        ours = self.history
        following = ours.after(ours.id_at(shared) or "")
        return Evidence(
            ours.head.id,
            ours.head.record.total_samples,
            ours.proofs_after(shared),
            following.signed if following else None,
            self.possible_samples(shared, their_trainers, caller),
        )


def step_samples(run: Run, shared: int, shared_samples: int) -> int:
    """What a step after a fork is taken to hold. Its plan may be forgotten, but both sides know the shared step."""
    return run.at(shared + 1).rules.batch_or(shared_samples)


def _trainers(run: Run, proofs: Mapping[str, Proof], other: Mapping[str, Proof], shared: int) -> set[str]:
    """Those of one side. A trainer counts for the side on which it has worked last, by its own signature."""

    def counts(trainer: str, proof: Proof | None) -> bool:
        # Both sides can hold work from the step at which they part.
        return bool(proof and proof.step > shared + 1 and proof.epoch == run.epoch and proof.is_by(trainer))

    def has_left(trainer: str, proof: Proof) -> bool:
        return trainer in other and other[trainer].time > proof.time and counts(trainer, other[trainer])

    return {trainer for trainer, proof in proofs.items() if counts(trainer, proof) and not has_left(trainer, proof)}


@dataclass(frozen=True)
class Claim:
    """Another peer's history as far as it has proved it, beside ours as that was then."""

    peer: str
    step: int
    shared: int  # the last step that is in both histories
    forks: bool
    theirs: Branch
    ours: Branch
    next: Step | None  # its record after our head
    shared_samples: int  # in the step `shared`

    @classmethod
    def examine(cls, run: Run, witness: Witness, peer: str, step: int, shared: int, shown: Evidence) -> Self:
        history, own = witness.history, witness.history.proofs_after(shared)
        # A signature on a parent that we have too may have been given to our own branch, and copied from there.
        proofs = {p: proof for p, proof in shown.proofs.items() if not history.holds(proof.step - 1, proof.parent)}
        trainers, base = _trainers(run, proofs, own, shared), history.samples_at(shared)
        believed = witness.possible_samples(shared, trainers, peer)
        theirs = Branch(len(trainers), shown.total_samples - base, believed, shown.head)
        samples = samples_after(history, shared)
        ours = Branch(len(_trainers(run, own, proofs, shared)), samples, shown.believes, history.head.id)
        forks = shared < history.step
        following = Step.open(shown.next) if shown.next and not forks else None
        return cls(peer, step, shared, forks, theirs, ours, following, history.samples_in(shared))

    def beats(self, run: Run, own_step: int, active_trainers: int = 0, *, insisting: bool = False) -> bool:
        """`insisting` on our own work, whether or not the other side believes it."""
        # Trainers at work are a branch before they have made a step. Not for long, or an idle one would count on its
        # own side only, and neither side would yield.
        young = active_trainers > 1 and own_step - self.shared <= _YOUNG_BRANCH_STEPS
        trainers = max(self.ours.trainers, active_trainers if young else 0)
        ours = replace(self.ours, trainers=trainers, believed=self.ours.samples if insisting else self.ours.believed)
        return self.theirs.beats(ours, step_samples(run, self.shared, self.shared_samples))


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
        trainers = _trainers(new_run, history.proofs_after(shared), other.proofs_after(shared), shared)
        witness, samples = Witness(other, history.time_at(history.step)), samples_after(history, shared)
        believed = witness.possible_samples(shared, trainers, history.head.record.leader)
        return Branch(len(trainers), samples, believed, history.head.id)

    return branch(new, old).beats(branch(old, new), step_samples(new_run, shared, new.samples_in(shared)))
