"""Compares other peers' histories and leaders with ours."""

from collections.abc import Mapping

from potluck.peer.protocol import forks
from potluck.peer.protocol.effects import Call
from potluck.peer.protocol.election import rank
from potluck.peer.protocol.failure_detector import FailureDetector
from potluck.peer.protocol.forks import Claim, Lead, Witness
from potluck.peer.protocol.history import MOST_PROOFS, Evidence, History
from potluck.peer.protocol.messages import AskEvidence, AskId, Status
from potluck.peer.protocol.scheduler import Procedure
from potluck.peer.protocol.state import NodeState

_MOST_FAILURES = 3  # after which a peer that cannot deliver its history is not believed for a while
_ROUNDS_KEPT = 4096
_ACTIVE_SECONDS = 3.0  # for which a count of the trainers at work holds


class ForkDetector:
    """Collects the claims of peers that are ahead of us or on another branch. The rule in forks.py weighs them."""

    def __init__(self, state: NodeState, failures: FailureDetector) -> None:
        self._state = state
        self._failures = failures
        self._claims: dict[str, Claim] = {}
        self._active_at: dict[int, float] = {}  # when so many trainers were last seen at work on our head
        self._at_work: Mapping[int, float] = {}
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
            self._at_work = self._witness().at_work
            self._last_at_work = state.history, state.history.step, state.now

    def _witness(self) -> Witness:
        """Several trainers count as at work from one sight of them to the next, unless two timeouts lie between."""
        state = self._state
        history, step, since = self._last_at_work or (None, 0, 0.0)
        at_work = dict(self._at_work) if history is state.history else {}
        if history is state.history and (gap := state.now - since) < 2 * state.failure_timeout:
            at_work[step] = at_work.get(step, 0.0) + gap
        if len(at_work) > _ROUNDS_KEPT:
            del at_work[next(iter(at_work))]
        return Witness(state.history, state.unix_time, at_work)

    @property
    def lead(self) -> Lead | None:
        """The peer whose history we should take, if there is one."""
        state = self._state
        if not self._claims or state.known_history is None:
            return None
        counts = [count for count, at in self._active_at.items() if not state.scheduler.reached(at + _ACTIVE_SECONDS)]
        # Peers that have only just started together have no work of their own to defend.
        active = max(counts, default=0) if state.has_committed else 0
        claims = [c for peer, c in self._claims.items() if self._failures.failed_downloads(peer) < _MOST_FAILURES]
        return forks.choose(state.run, state.history, claims, active)

    def is_news(self, status: Status) -> bool:
        history = self._state.known_history
        return bool(history and status.head and status.current and not history.holds(status.step, status.head))

    def evidence(self, question: AskEvidence) -> Evidence | None:
        state = self._state
        if state.known_history is None or question.shared > state.history.step:
            return None
        return self._witness().evidence(question.shared, question.trainers)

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

        if shared >= 0 and still_holds():
            question = AskEvidence(shared, tuple(history.proofs_after(shared + 1)))
            evidence = yield Call(peer, question, Evidence, state.failure_timeout)
            if still_holds():
                held = state.held[0] if state.held else None
                self._claims[peer] = claim = Claim.examine(self._witness(), peer, step, shared, evidence, held)
                if claim.forks or state.leader:
                    state.trace(f"hears from {peer} of a branch after step {shared}: {claim.branch}")

    def _last_shared_step(self, peer: str, highest: int) -> Procedure[int]:
        shared, different, step = -1, highest + 1, highest
        while shared + 1 < different:
            theirs = yield Call(peer, AskId(step), str | None, self._state.failure_timeout)
            shared, different = (step, different) if theirs == self._state.history.id_at(step) else (shared, step)
            step = (shared + different) // 2
        return shared
