"""The rules that every history must keep. A breach is an AssertionError."""

from potluck.peer.protocol import spans
from potluck.peer.protocol.branches import last_shared_step, samples_after
from potluck.peer.protocol.forks import step_samples
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.round import LEAST_KEPT, OVERDUE
from potluck.testing.simulator.replica import Sample


class Rules:
    """Sees all that any machine commits or gives up."""

    def __init__(self, founding: Step) -> None:
        self.steps = {founding.id: founding}  # of all branches
        self.counted: dict[str, frozenset[Sample]] = {founding.id: frozenset()}  # up to each step
        self.offers: dict[int, list[Sample]] = {}
        self.received: set[tuple[str, str]] = set()  # who has had which result
        self.offered: dict[str, set[str]] = {}  # who has offered work on top of each step
        self.attempts: dict[str, int] = {}  # that have failed, on top of each step
        self._rounds: set[tuple[int, str, int]] = set()

    def check_commit(self, run: Run, step: Step, process: int) -> None:
        record = step.record
        if step.id in self.steps:
            return
        assert (process, record.parent, record.epoch) not in self._rounds, "a leader signed two records for one round"
        self._rounds.add((process, record.parent, record.epoch))

        def least(name: str, auto: int = 0) -> int:  # the leader may have taken an amendment since it closed the group
            return min(n if isinstance(n := each[name], int) else auto for each in run.stages if name in each)

        parent = self.steps[record.parent].record
        planned = min(run.target_after(parent), parent.next_samples)
        if parent.plan and record.seconds > OVERDUE * parent.plan.seconds:  # it may have been overdue
            planned = 1
        length = run.at(record.step).length
        assert not (length and length.unit == "samples" and parent.total_samples >= length.count), "the run was over"
        # Only the loss of a sender on the way can make a step short.
        is_cut = any(self.offered.get(record.parent, set()) - record.works.keys())
        kept = (LEAST_KEPT if run.rules.sync == "gradients" else 0) if is_cut else 1
        assert record.samples >= kept * least("target_batch_size", planned), "a step was short of samples"
        assert len(record.works) >= least("min_trainers"), "a step was short of trainers"
        assert (record.leader, record.result) in self.received, "its leader does not hold it"
        leases = [member.lease for member in record.members]
        assert spans.size(spans.union(*leases)) == sum(map(spans.size, leases)), "a position is leased twice"
        samples = {sample for work in record.works.values() for sample in self.offers[work.number]}
        assert not samples & self.counted[record.parent], "work was counted twice"
        self.steps[step.id], self.counted[step.id] = step, self.counted[record.parent] | samples

    def check_switch(self, run: Run, old: History, new: History) -> None:
        """`old` is given up to the fork rule."""
        shared = last_shared_step(old, new)
        lost, won = (samples_after(history, shared) for history in (old, new))
        trainers = len(new.proofs_after(shared + 1)) >= len(
            old.proofs_after(shared + 1).keys() - new.proofs_after(shared)
        )
        assert trainers or won > lost, "fewer trainers with less work won"
        in_hand = 2 * step_samples(run, shared, old.samples_in(shared))
        assert lost <= 2 * (won + in_hand), "clearly more work was given up"
