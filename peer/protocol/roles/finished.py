"""The roles of a node that makes no more steps."""

import contextlib

from potluck.peer.errors import UnreachableError
from potluck.peer.protocol import notes
from potluck.peer.protocol.effects import Call, Left
from potluck.peer.protocol.messages import Heartbeat, Verdict
from potluck.peer.protocol.pacing import RETRY_SECONDS
from potluck.peer.protocol.roles.base import Elect, Role, Transition
from potluck.peer.protocol.scheduler import Procedure

_GOODBYE_SECONDS = 1.0


class Finished(Role):
    """Stands at the run's last step and serves others, until the run is lengthened or a better branch appears."""

    name = "finished"

    def run(self) -> Procedure[Transition]:
        self.state.obstacle = None
        self.state.tell(notes.Ended())
        yield from self.scheduler.until(lambda: self.reason_to_resync() or not self.state.at_end)
        return Elect(self.reason_to_resync() or "the run is lengthened")


class Leaving(Role):
    """Spares the others a wait: it tells its leader, and at the run's end it stays until they have the last step."""

    name = "leaving"

    def leave(self, leader: str | None, linger: float) -> Procedure[None]:
        state = self.state
        if state.current and state.at_end:
            staying = self.scheduler.spawn(self._stay_for_others())
            yield from self.scheduler.join([staying], linger)
            self.scheduler.cancel(staying)
        state.current = False
        if leader and leader != state.me and not state.at_end:
            head, serial = state.history.head, next(state.serials)
            goodbye = Heartbeat(serial, head.record.step, head.id, state.profile, 0, state.config.process, leaving=True)
            with contextlib.suppress(UnreachableError):
                yield Call(leader, goodbye, Verdict, _GOODBYE_SECONDS)
        yield from self.scheduler.sleep(RETRY_SECONDS)  # for our last answers to leave p2pd
        self.scheduler.emit(Left())

    def _stay_for_others(self) -> Procedure[None]:
        state = self.state
        while True:
            suspects = self.discovery.failures.suspects()
            peers = [peer for peer in state.env.connected_peers() if peer not in suspects]
            visits = [self.scheduler.spawn(self.discovery.visit(peer)) for peer in peers]
            yield from self.scheduler.join(visits)
            statuses = [visit.result for visit in visits if visit.result]
            if all(status.profile.relays or status.step >= state.history.step for status in statuses):
                return
            yield from self.scheduler.sleep(RETRY_SECONDS)
