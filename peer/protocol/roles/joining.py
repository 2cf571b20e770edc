"""The first role of every node."""

import itertools

from potluck.peer.errors import DamagedError, RefusedError, UnreachableError, UsageError
from potluck.peer.protocol import notes
from potluck.peer.protocol.discovery import Discovery
from potluck.peer.protocol.effects import Call, CheckReachability, Connected, FetchFiles, Prefetch
from potluck.peer.protocol.events import Begin, Event
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Announce, AskManifest, Ping
from potluck.peer.protocol.pacing import DELIVERY_SECONDS, RETRY_SECONDS
from potluck.peer.protocol.roles.base import Elect, Role, Transition
from potluck.peer.protocol.scheduler import Procedure
from potluck.peer.protocol.signing import Signed
from potluck.peer.protocol.state import NodeState

_REMEMBERED_TRIED = 16


class Joining(Role):
    """Gets the run's manifest and files from a peer, and waits for its replica to be built.

    A node that has initial peers waits for them, and never founds a run instead. It gives up only if all refuse it.
    """

    name = "joining"

    def __init__(self, state: NodeState, discovery: Discovery, *, reach: bool) -> None:
        super().__init__(state, discovery)
        self._reach = reach and bool(state.env.initial_peers())
        self._begin: Begin | None = None

    def handle(self, event: Event) -> None:
        if isinstance(event, Begin):
            self._begin = event

    def run(self) -> Procedure[Transition]:
        state = self.state
        is_new = state.known_run is None and not state.profile.relays
        if self._reach:
            yield from self._reach_swarm()
        self.scheduler.emit(Connected())
        early = is_new and state.known_run and not state.env.snapshot_is_small()
        prefetch = self.scheduler.spawn(self._prefetch()) if early else None
        yield from self.scheduler.until(lambda: self._begin)
        self.scheduler.cancel(prefetch)
        assert self._begin is not None
        run = self._begin.run
        state.adopt_run(run.merged(state.run) if state.known_run else run)
        if state.run is not run:
            state.tell(notes.Amended(state.run.signed))
        state.args, state.known_history = self._begin.args, self._begin.history
        self.discovery.watch()
        yield from self.scheduler.until(lambda: not state.profile.relays)  # a relay takes no other role
        return Elect("its replica is built")

    def _reach_swarm(self) -> Procedure[None]:
        state, initial = self.state, self.state.env.initial_peers()
        remembered = itertools.cycle(state.env.known_peers()[len(initial) :] if state.known_run else ())
        while errors := (
            yield from self._enter_through_any([*initial, *itertools.islice(remembered, _REMEMBERED_TRIED)])
        ):
            causes = {initial[peer][0] or peer: errors[peer] for peer in initial}
            if all(isinstance(error, RefusedError) for error in causes.values()):
                raise UsageError("cannot join through {}: {}".format(*causes.popitem()))
            for address, error in causes.items():
                state.waiting(f"Waiting for the initial peer at {address}: {error}")
            yield from self.scheduler.sleep(2 * RETRY_SECONDS)

    def _enter_through_any(self, peers: list[str]) -> Procedure[dict[str, Exception] | None]:
        """Takes the first that answers. If none lets us in, it returns why each did not."""
        errors: dict[str, Exception] = {}

        def ask(peer: str) -> Procedure[Run | None]:
            try:
                return (yield from self._ask_for_run(peer))
            except (UnreachableError, DamagedError) as error:
                errors[peer] = error
                return None

        calls = {peer: self.scheduler.spawn(ask(peer)) for peer in dict.fromkeys(peers)}
        try:
            while calls:
                yield from self.scheduler.until(lambda: any(call.done for call in calls.values()))
                peer = next(peer for peer, call in calls.items() if call.done)
                try:
                    if run := calls.pop(peer).result:
                        yield from self._enter(peer, run)
                        return None
                except (UnreachableError, DamagedError) as error:
                    errors[peer] = UnreachableError(f"it did not send the run's files: {error}")
        finally:
            self.scheduler.cancel(*calls.values())
        return errors

    def _ask_for_run(self, peer: str) -> Procedure[Run]:
        state = self.state
        if peer == state.me:
            raise RefusedError("that is this peer's own id; two peers must not share an identity")
        signed = yield Call(peer, AskManifest(), Signed | None, state.failure_timeout)
        if signed is None:
            if state.known_run is None:
                raise UnreachableError("it is a relay that no member has reached yet")
            yield Call(peer, Announce(state.run.signed), bool, DELIVERY_SECONDS)
            return state.run
        return state.open_manifest(signed)

    def _enter(self, peer: str, run: Run) -> Procedure[None]:
        state = self.state
        state.adopt_run(state.run.merged(run) if state.known_run else run)
        yield Call(peer, Ping(), int, state.failure_timeout)  # greets it again, now that we know who needs an invite
        yield FetchFiles(state.run, peer)
        state.profile = yield CheckReachability(peer)
        state.trace(f"has entered through {peer}")

    def _prefetch(self) -> Procedure[None]:
        """Starts on the run's weights while the model is built. No leader waits for us meanwhile."""
        pause = RETRY_SECONDS
        while True:
            if donor := self.best_donor((yield from self.discovery.survey())):
                try:
                    yield Prefetch(donor)
                    return
                except (UnreachableError, DamagedError) as error:
                    self.discovery.failures.download_failed(donor, error)
            yield from self.scheduler.sleep(pause)
            pause = min(2 * pause, self.state.args.max_refresh_period)
