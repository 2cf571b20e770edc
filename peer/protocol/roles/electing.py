"""The role of a node that knows of no leader."""

from msgspec.structs import replace

from potluck.peer.protocol.effects import FindCheckpoint
from potluck.peer.protocol.election import elect
from potluck.peer.protocol.messages import Status
from potluck.peer.protocol.pacing import RETRY_SECONDS
from potluck.peer.protocol.roles.base import Follow, Role, Sync, Transition
from potluck.peer.protocol.scheduler import Procedure

_QUIET_SECONDS = 2.0  # before it says what it waits for


class Electing(Role):
    """Asks other peers where they stand, until it has found a better history than its own, or a leader.

    There are no votes. Peers that see the same answers pick the same leader, by the fixed order of election.py, and a
    second leader yields when it meets the first.
    """

    name = "electing"

    def run(self) -> Procedure[Transition]:
        state, began = self.state, self.state.now
        while True:
            self.discovery.forks.forget()
            statuses = yield from self.discovery.survey()
            if claim := self.discovery.forks.winner:
                leader = statuses[claim.peer].leader if claim.peer in statuses else None
                why = "its branch loses" if claim.forks else f"it is behind step {claim.step}"
                return Sync(why, claim.peer, leader, claim, abandons_branch=claim.forks)
            if state.rolled_back and (yield FindCheckpoint()):
                return Sync("the run is rolled back", None, abandons_branch=True)
            lacks_state = state.known_history is None or state.needs_state or state.rolled_back
            if transition := self._find_donor(statuses) if lacks_state else self._elect(statuses, began):
                return transition
            if state.now - began > _QUIET_SECONDS:
                whom = "that holds the run's weights" if lacks_state else "that this one can dial, to lead the round"
                state.waiting(f"Waiting for a peer {whom}")
            pause = RETRY_SECONDS + (state.now - began) / 10
            yield from self.scheduler.sleep(min(pause, state.args.default_refresh_period))

    def _find_donor(self, statuses: dict[str, Status]) -> Sync | None:
        if not (donor := self.best_donor(statuses)):
            return None
        why = "the run is rolled back" if self.state.rolled_back else "it has no weights"
        return Sync(why, donor, statuses[donor].leader, abandons_branch=self.state.rolled_back)

    def _elect(self, statuses: dict[str, Status], began: float) -> Follow | None:
        state = self.state
        state.current = True
        statuses[state.me] = self.discovery.status_for(state.me)
        for peer in self.discovery.failures.will_not_lead() & statuses.keys() - {state.me}:
            statuses[peer] = replace(statuses[peer], profile=replace(statuses[peer].profile, dialable=False))
        leader = elect(state.history.head, state.me, statuses, patient=state.now - began < 2 * state.failure_timeout)
        return Follow("elected", leader or state.me) if leader or state.at_end else None
