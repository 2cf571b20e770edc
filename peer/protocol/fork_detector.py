"""Compares other peers' histories and leaders with ours."""

from potluck.peer.protocol.branches import last_shared_step
from potluck.peer.protocol.effects import Call
from potluck.peer.protocol.election import rank
from potluck.peer.protocol.failure_detector import FailureDetector
from potluck.peer.protocol.forks import Claim, Witness
from potluck.peer.protocol.history import MOST_PROOFS, Evidence, History
from potluck.peer.protocol.messages import AskEvidence, AskId, Status
from potluck.peer.protocol.scheduler import Procedure
from potluck.peer.protocol.state import NodeState

_MOST_FAILURES = 3  # after which a peer that cannot deliver its history is not believed for a while
_INSIST_SECONDS = 120.0
_ROUNDS_KEPT = 4096
_ACTIVE_SECONDS = 3.0  # for which a count of the trainers at work holds


class ForkDetector:
    """Collects the claims of peers that are ahead of us or on another branch. The rule in forks.py weighs them."""

    def __init__(self, state: NodeState, failures: FailureDetector) -> None:
        self._state = state
        self._failures = failures
        self._claims: dict[str, Claim] = {}
        self._active_at: dict[int, float] = {}  # when so many trainers were last seen at work on our head
        self._disputed: tuple[str | None, float] = (None, 0.0)  # the last shared step, and since when
        self._at_work: dict[int, float] = {}
        self._last_at_work: tuple[History, int, float] | None = None
        self.outranked = False  # another peer leads the same round as we do, with the better right

    def forget(self) -> None:
        self._claims = {}
        self.outranked = False

    def count_active(self, trainers: int) -> None:
        """The highest recent count holds, since each round begins with nobody heard."""
        state = self._state
        self._active_at[min(trainers, MOST_PROOFS)] = state.now
        if trainers > 1 and state.known_history and state.has_committed:
            self._add_time_at_work(self._at_work)
            self._last_at_work = state.history, state.history.step, state.now

    def _add_time_at_work(self, at_work: dict[int, float]) -> None:
        """Several trainers count as at work from one sight of them to the next, unless two timeouts lie between."""
        state = self._state
        history, step, since = self._last_at_work or (None, 0, 0.0)
        if history is not state.history:
            at_work.clear()
        elif (gap := state.now - since) < 2 * state.failure_timeout:
            at_work[step] = at_work.get(step, 0.0) + gap
        if len(at_work) > _ROUNDS_KEPT:
            del at_work[next(iter(at_work))]

    def _witness(self) -> Witness:
        self._add_time_at_work(at_work := dict(self._at_work))
        return Witness(self._state.history, self._state.unix_time, at_work)

    @property
    def winner(self) -> Claim | None:
        """The claim of the peer whose history we should take, if there is one."""
        state = self._state
        if not self._claims or state.known_history is None:
            return None
        counts = [count for count, at in self._active_at.items() if not state.scheduler.reached(at + _ACTIVE_SECONDS)]
        # Peers that have only just started together have no work of their own to defend.
        active = max(counts, default=0) if state.has_committed else 0
        history = state.history
        claims = [
            claim
            for peer, claim in self._claims.items()
            if self._failures.failed_downloads(peer) < _MOST_FAILURES and claim.ours.id == history.head.id
        ]
        if witnessed := next(filter(self.is_witnessed, claims), None):
            return witnessed

        def credible(claim: Claim) -> tuple[int, int]:
            return history.samples_at(claim.shared) + min(claim.theirs.samples, claim.theirs.believed), claim.step

        return max((claim for claim in claims if self._wins(claim, active)), key=credible, default=None)

    def is_witnessed(self, claim: Claim) -> bool:
        """Whether it goes on from our head with a result that we have received ourselves."""
        held, step = self._state.held, claim.next
        return bool(held and step and step.record.parent == self._state.history.head.id and held.is_named_by(step))

    def _wins(self, claim: Claim, active: int) -> bool:
        """One peer's disbelief may be its own fault, so those that do believe us get time to come over."""
        state, step = self._state, self._state.history.step
        if not claim.beats(state.run, step, active):
            return False
        if claim.beats(state.run, step, active, insisting=True):
            return True
        if self._disputed[0] != (fork := state.history.id_at(claim.shared)):
            self._disputed = fork, state.now
        return state.scheduler.reached(self._disputed[1] + _INSIST_SECONDS)

    def bears_out(self, claim: Claim, offered: History) -> bool:
        """Whether a snapshot's history is what its donor has claimed: ours and more, or a branch that wins."""
        state, ours = self._state, self._state.history
        shared = last_shared_step(ours, offered)
        if shared == ours.step or shared < 0 or not claim.forks:
            return shared == ours.step
        proofs = {
            p: each for p, each in offered.proofs_after(shared).items() if offered.holds(each.step - 1, each.parent)
        }
        shown = Evidence(offered.head.id, offered.head.record.total_samples, proofs, None, claim.ours.believed)
        return Claim.examine(state.run, self._witness(), claim.peer, offered.step, shared, shown).beats(
            state.run, ours.step
        )

    def is_news(self, status: Status) -> bool:
        history = self._state.known_history
        return bool(history and status.head and status.current and not history.holds(status.step, status.head))

    def evidence(self, peer: str, question: AskEvidence) -> Evidence | None:
        state = self._state
        if state.known_history is None or question.shared > state.history.step:
            return None
        return self._witness().evidence(question.shared, question.trainers, peer)

    def compare(self, peer: str, status: Status) -> Procedure[None]:
        state = self._state
        if not status.current or state.known_history is None or status.epoch != state.run.epoch or state.rolled_back:
            return
        head = state.history.head
        if status.head == head.id and status.profile.dialable and state.leader == state.me:
            senior = rank(head, peer, status.profile.trains) < rank(head, state.me, state.profile.trains)
            self.outranked |= not state.profile.dialable or (status.leader == peer and senior)
        elif self.is_news(status):
            yield from self._examine(peer, status.step)

    def _examine(self, peer: str, step: int) -> Procedure[None]:
        state = self._state
        history, head = state.history, state.history.head
        shared = yield from self._last_shared_step(peer, min(step, head.record.step))

        def still_holds() -> bool:
            # If our head has moved meanwhile, the peer may only have heard of the same commit a moment sooner.
            return state.history is history and (shared < head.record.step or history.head is head)

        if 0 <= shared < step and still_holds():
            question = AskEvidence(shared, tuple(history.proofs_after(shared + 1)))
            evidence = yield Call(peer, question, Evidence, state.failure_timeout)
            if still_holds():
                self._claims[peer] = claim = Claim.examine(state.run, self._witness(), peer, step, shared, evidence)
                if claim.forks or state.leader:
                    state.trace(f"hears from {peer} of a branch after step {shared}: {claim.theirs}")

    def _last_shared_step(self, peer: str, highest: int) -> Procedure[int]:
        shared, different, step = -1, highest + 1, highest
        while shared + 1 < different:
            theirs = yield Call(peer, AskId(step), str | None, self._state.failure_timeout)
            shared, different = (step, different) if theirs == self._state.history.id_at(step) else (shared, step)
            step = (shared + different) // 2
        return shared
