"""A member's side of one exchange: it uploads, reduces and fetches as its assignment says."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from potluck.peer.errors import DamagedError, UnreachableError
from potluck.peer.protocol.assignments import WHOLE, Assignment, Fault, Measured, Outcome, peer_at, ranges_of
from potluck.peer.protocol.effects import Assigned, Call, Conclude, EndExchange, FetchParts, Reduce, Upload
from potluck.peer.protocol.events import Offered
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.messages import AskAddresses, Located
from potluck.peer.protocol.pacing import SMALL_SWARM, short_delay
from potluck.peer.protocol.scheduler import Procedure, Task
from potluck.peer.protocol.state import Held, NodeState

_LOOK_SECONDS = 0.25
_RELAY_SILENCE = 5.0  # seconds. A source that has nothing yet says so more often
_REPORT_SECONDS, _REPORTED_SENDERS = (0.5, 4.0), 32  # a reducer reports sooner as fewer senders are missing


class Transfers:
    """Keeps what a member has to report of an exchange. A new revision keeps its uploads, and begins the rest again."""

    def __init__(self, state: NodeState, leader: str, parent: Record, attempt: str, offered: Offered | None) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._leader = leader
        self._parent = parent
        self._attempt = attempt
        self._offered = offered
        self.began = state.now
        self.revision = 0
        self.herald = leader
        self.measured: Measured | None = None
        self.outcome: Outcome | None = None
        self.is_fetching = False
        self._ranges: list[range] = []
        self.reduces = False
        self._uploads: list[tuple[str, list[range], Task[bool]]] = []
        self._tasks: list[Task[Any]] = []  # of the present revision
        self._locating: Task[None] | None = None
        self._arrived = b""
        self._report_at = self._look_at = -math.inf

    def assign(self, assignment: Assignment) -> None:
        """Raises DamagedError if it makes no sense."""
        state, parent, ranges = self._state, self._parent, ranges_of(assignment.stripes)
        if not all(ranges) or ranges[-1].stop != state.env.part_count():
            raise DamagedError("its stripes are not those of this step")
        reducers = [peer_at(stripe.reducer, parent) for stripe in assignment.stripes]
        relays = [[peer_at(place, parent) for place in stripe.relays] for stripe in assignment.stripes]
        senders = [peer_at(sender.place, parent) for sender in assignment.senders]
        own = [part for parts, reducer in zip(ranges, reducers, strict=True) if reducer == state.me for part in parts]
        if (own and not senders) or (senders and assignment.selected not in (0, len(senders))):
            raise DamagedError("its senders are not those that it has selected")
        self.herald = self._leader if assignment.herald is None else peer_at(assignment.herald, parent)
        self._scheduler.cancel(*self._tasks, self._locating)
        self.revision, self._ranges, self.reduces = assignment.revision, ranges, bool(own)
        self.measured = self.outcome = None
        self._arrived, self._report_at, self._look_at, self._tasks = b"", -math.inf, -math.inf, []
        work = self._offered.offer.work if self._offered else None
        sends = bool(self._offered and work and work.number == assignment.work)
        if not sends and (assignment.work or assignment.rank is not None or state.me in senders):
            self._fail("it is asked for work that it did not offer")
            return
        self._scheduler.emit(
            Assigned(self._attempt, assignment, senders, own, self._offered.parts if self._offered and sends else None)
        )
        named = {*reducers, self.herald, *(peer for each in relays for peer in each[:1])} - {state.me, self._leader}
        unknown = sorted(peer for peer in named if not state.env.addresses_of(peer))
        self._locating = self._scheduler.spawn(self._locate(unknown))
        self._upload_to(dict(zip(ranges, reducers, strict=True)) if sends else {})
        self.is_fetching = bool(assignment.selected)
        if assignment.selected:
            routes = [(*each, reducer) for each, reducer in zip(relays, reducers, strict=True)]
            self._spawn(self._get_result(routes, assignment.relay_seconds))

    def close(self, *, committed: bool) -> None:
        self._scheduler.cancel(*self._tasks, self._locating)
        self._upload_to({})
        self._scheduler.emit(EndExchange(committed))

    def arrived(self) -> bytes:
        """A reducer's report. It changes only as often as the leader should hear it, and at once when all is in."""
        state, members = self._state, len(self._parent.members)
        if not self.reduces or min(self._arrived or b"\0") == WHOLE or not self._scheduler.reached(self._look_at):
            return self._arrived
        # A leader looks at each of its events, which a large swarm gives it thousands of.
        self._look_at = state.now + _LOOK_SECONDS * (members > SMALL_SWARM)
        found = state.env.arrived(self.revision)
        missing = len(found) - found.count(WHOLE)
        if found != self._arrived and (not missing or self._scheduler.reached(self._report_at)):
            least = max(_REPORT_SECONDS[0], short_delay(members))
            self._report_at = state.now + min(max(missing / _REPORTED_SENDERS, least), _REPORT_SECONDS[1])
            self._arrived = found
        self._scheduler.reached(state.now + _LOOK_SECONDS)  # no event says that bytes have come
        return self._arrived

    def fetched(self) -> bytes:
        env = self._state.env
        return bytes(env.fetched(self.revision, parts) for parts in self._ranges) if self.is_fetching else b""

    def finish(self, is_done: Callable[[], object]) -> Procedure[None]:
        """After the commit, for as long as parts keep coming. A reducer that has not finished was replaced."""
        self._upload_to({})
        before = None
        while self.is_fetching and not is_done() and (self.measured or not self.reduces) and before != self.fetched():
            before = self.fetched()
            yield from self._scheduler.until(
                lambda: is_done() or not self.is_fetching, self._state.args.averaging_timeout
            )

    def _spawn(self, procedure: Procedure[None]) -> Task[None]:
        self._tasks.append(task := self._scheduler.spawn(procedure))
        return task

    def _fail(self, text: str, other: str | None = None, fault: Fault = "stream") -> None:
        self._state.trace(text)
        self.outcome = self.outcome or Outcome(failure=text[:400], other=other, fault=fault)

    def _locate(self, peers: Collection[str]) -> Procedure[None]:
        if peers:
            with contextlib.suppress(UnreachableError):
                yield Call(self._leader, AskAddresses(tuple(peers)), Located, self._state.failure_timeout)

    def _located(self) -> Procedure[None]:
        yield from self._scheduler.until(lambda: not self._locating or self._locating.done)

    def _upload_to(self, reducers: dict[range, str]) -> None:
        kept = [
            (reducer, ranges, task)
            for reducer, ranges, task in self._uploads
            if all(reducers.get(parts) == reducer for parts in ranges) and (not task.done or task.result)
        ]
        self._scheduler.cancel(*(each[2] for each in self._uploads if each not in kept))
        covered, due = {parts for _, ranges, _ in kept for parts in ranges}, defaultdict[str, list[range]](list)
        for parts, reducer in reducers.items():
            if parts not in covered and reducer != self._state.me:
                due[reducer].append(parts)
        self._uploads = kept + [
            (r, ranges, self._scheduler.spawn(self._upload(r, _flat(ranges)))) for r, ranges in due.items()
        ]

    def _upload(self, reducer: str, parts: Sequence[int]) -> Procedure[bool]:
        yield from self._located()
        try:
            yield Upload(reducer, parts)
        except UnreachableError:  # it may have moved, or a stream may have been reset
            yield from self._locate([reducer])
            try:
                yield Upload(reducer, parts)
            except UnreachableError as error:
                fault: Fault = "stream" if reducer in self._state.env.connected_peers() else "dialling"
                self._fail(f"cannot send to {reducer}: {error}", reducer, fault)
                return False
        return True

    def _get_result(self, routes: Sequence[tuple[str, ...]], relay_seconds: float) -> Procedure[None]:
        """Each route ends in the stripe's reducer. The leader, which must hold the result, is the last resort."""
        state, by_route = self._state, defaultdict[tuple[str, ...], list[range]](list)
        for parts, route in zip(self._ranges, routes, strict=True):
            if route[-1] != state.me:
                by_route[route].append(parts)
        failed: list[bool] = []
        tasks = [
            self._spawn(self._fetch(route, _flat(ranges), relay_seconds, failed)) for route, ranges in by_route.items()
        ]
        if self.reduces:
            if isinstance(found := (yield Reduce()), Outcome):
                self.outcome, self.is_fetching = found, False
                return
            self.measured = found
        yield from self._scheduler.until(lambda: failed or all(task.done for task in tasks))
        if not failed:
            self.outcome, parts = yield Conclude()
            if self.outcome and self.outcome.result:
                state.held = Held(self.outcome.result, parts, self._leader)
                state.exchange_seconds = state.now - self.began
        self.is_fetching = False

    def _fetch(
        self, route: Sequence[str], parts: Sequence[int], relay_seconds: float, failed: list[bool]
    ) -> Procedure[None]:
        state, scheduler, (*relays, reducer) = self._state, self._scheduler, route
        yield from self._located()
        for relay in (peer for peer in relays if peer != state.me):
            if not state.env.addresses_of(relay):
                yield from self._locate([relay])
            self._tasks.append(trying := scheduler.spawn(_attempt(FetchParts(relay, parts, _RELAY_SILENCE))))
            yield from scheduler.join([trying], relay_seconds)
            if trying.done and trying.result is None:
                return
            scheduler.cancel(trying)
        last = self._leader in (state.me, reducer)
        error = yield from _attempt(
            FetchParts(reducer, parts, state.args.averaging_timeout if last else state.failure_timeout)
        )
        if isinstance(error, UnreachableError):
            yield from self._locate([reducer])
            source = reducer if last else self._leader
            error = (yield from _attempt(FetchParts(source, parts, state.args.averaging_timeout))) and error
        if isinstance(error, DamagedError):
            self._fail(f"the result from {reducer} was refused: {error}", reducer, "result")
        elif error:
            self._fail(f"no whole result came from {reducer}: {error}", reducer)
        if error:
            failed.append(True)


def _attempt(fetch: FetchParts) -> Procedure[UnreachableError | DamagedError | None]:
    try:
        yield fetch
    except (UnreachableError, DamagedError) as error:
        return error
    return None


def _flat(ranges: Iterable[range]) -> list[int]:
    return [part for parts in ranges for part in parts]
