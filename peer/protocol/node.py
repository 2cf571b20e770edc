"""The protocol as one state machine: `Node.handle(event, now)` returns effects, and does nothing else.

    joining --> electing <--> syncing
                 |    ^          |
                 v    |          v
            follower, leader, finished --+
                    ^--------------------+  each step

From any role, a node that is told to leave goes to `leaving`. `_role_for` makes every other transition.

As in etcd's raft, the node has no I/O, clock or thread. A driver carries its effects out, feeds their results back as
events, and sends a Tick by `wake_at`. In a peer that is network/driver.py, and in tests a simulator.
"""

from potluck.peer.errors import DamagedError, UnreachableError
from potluck.peer.protocol import events, heralds, messages, notes
from potluck.peer.protocol.discovery import Discovery
from potluck.peer.protocol.effects import Call, Effect, Reply
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.messages import Committed, Heartbeat, NotLeading, Phase, Question, Roster, Verdict
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL, RETRY_SECONDS, SMALL_SWARM, SURVEY_SECONDS
from potluck.peer.protocol.repairs import Repairs
from potluck.peer.protocol.roles.base import Elect, Follow, Role, Sync, Transition
from potluck.peer.protocol.roles.electing import Electing
from potluck.peer.protocol.roles.finished import Finished, Leaving
from potluck.peer.protocol.roles.follower import Follower
from potluck.peer.protocol.roles.joining import Joining
from potluck.peer.protocol.roles.leader import Leader
from potluck.peer.protocol.roles.syncing import Syncing
from potluck.peer.protocol.scheduler import Procedure, Task
from potluck.peer.protocol.state import NodeState
from potluck.peer.protocol.uplink import UplinkMeter


class Node:
    """One peer's part in the protocol. It has exactly one role at a time, and answers other peers in any of them.

    No other peer's fault escapes `handle`. It raises only a UsageError, when this peer itself cannot go on.
    """

    def __init__(self, state: NodeState) -> None:
        self.state = state
        self._scheduler = state.scheduler
        self._discovery = Discovery(state)
        self._repairs = Repairs()
        self.role: Role = Joining(state, self._discovery, reach=False)
        self._life: Task[None] | None = None
        self._leaving = False

    @property
    def wake_at(self) -> float:
        return self._scheduler.wake_at

    def handle(self, event: events.Event, now: float) -> list[Effect]:
        state, scheduler = self.state, self._scheduler
        scheduler.now = now
        match event:
            case events.Completed(operation):
                if isinstance(operation, Call):
                    self._discovery.twins.observe(operation.peer, event.result)
                scheduler.complete(event)
            case events.Request(peer, question):
                self._discovery.failures.heard_from(peer)
                self._discovery.twins.observe(peer, question)
                scheduler.spawn(self._reply(event))
            case events.Tick(unix_time):
                state.clock_offset = unix_time - now
            case notes.Progress():
                state.progress = event
            case notes.Working():
                state.ticks += 1
            case notes.NeedState():
                state.needs_state, state.current = True, False
            case events.Listed(present):
                self._discovery.hear_listing(present)
            case events.Start(reach):
                self.role = Joining(state, self._discovery, reach=reach)
                self._life = scheduler.spawn(self._live())
                if state.profile.bandwidth is None:
                    scheduler.spawn(UplinkMeter(state, self._other_members, self._phase).run())
            case events.Leave(linger):
                scheduler.spawn(self._leave(linger))
            case _:
                self.role.handle(event)
        return scheduler.run()

    def _live(self) -> Procedure[None]:
        state, pause = self.state, RETRY_SECONDS
        while True:
            try:
                transition = yield from self.role.run()
                pause = RETRY_SECONDS if isinstance(self.role, Follower) else pause
            except (UnreachableError, DamagedError) as error:
                state.tell(notes.Resume())
                transition = self._give_up() if state.pursuit.verdict else self._try_again(error, pause)
                pause = min(2 * pause, state.args.max_refresh_period)
            if self._leaving:
                return
            self._become(self._role_for(transition), transition.why)
            if isinstance(transition, Elect):
                yield from self._scheduler.sleep(transition.pause)

    def _try_again(self, error: Exception, pause: float) -> Elect:
        self._discovery.failures.download_failed(self.role.donor, error)
        self.state.waiting(f"Catching up failed, and is tried again: {error}")
        return Elect(str(error), pause)

    def _give_up(self) -> Elect:
        state = self.state
        state.current, state.obstacle = False, state.pursuit.verdict
        state.notice("outpaced", state.obstacle, warning=True)
        return Elect("it cannot keep up", state.pursuit.rest())

    def _role_for(self, transition: Transition) -> Role:
        parts = self.state, self._discovery
        match transition:
            case Sync():
                return Syncing(*parts, transition, self._repairs)
            case Elect():
                return Electing(*parts)
            case Follow() if self.state.at_end:
                return Finished(*parts)
            case Follow(_, leader):
                return Leader(*parts) if leader == self.state.me else Follower(*parts, leader)

    def _become(self, role: Role, why: str) -> None:
        self.state.trace(f"{self.role.name} -> {role}: {why}")
        self.role = role
        self.state.leader = role.leader if isinstance(role, Follower) else None
        self._scheduler.notify()

    def _phase(self) -> Phase | None:
        return self.role.phase if isinstance(self.role, Follower) else None

    def _other_members(self) -> list[str]:
        """Those that this peer can call."""
        state, connected = self.state, self.state.env.connected_peers()
        last = [m.peer for m in state.history.head.record.members if m.dialable or m.peer in connected]
        known = dict.fromkeys([*(self._discovery.in_own_round or last), state.leader or state.me])
        skipped = {state.me, *self._discovery.failures.suspects()}
        return [peer for peer in known if peer not in skipped]

    def _leave(self, linger: float) -> Procedure[None]:
        state, deadline = self.state, self.state.now + linger
        self._leaving = True
        if self._life and self.role.in_exchange:
            yield from self._scheduler.join([self._life], linger)
        self._scheduler.cancel(self._life)
        leader, role = state.leader, Leaving(state, self._discovery)
        self._become(role, "the peer stops")
        yield from role.leave(leader, deadline - state.now)

    def _reply(self, request: events.Request) -> Procedure[None]:
        self._scheduler.emit(Reply(request, (yield from self._answer(request.peer, request.question))))

    def _answer(self, peer: str, question: Question) -> Procedure[object]:
        state, discovery = self.state, self._discovery
        match question:
            case Heartbeat():
                return (yield from self._answer_heartbeat(peer, question))
            case messages.Status():
                return discovery.answer(peer, question)
            case messages.Ping():
                return state.config.process
            case messages.Padding():
                return state.now
            case messages.CatchUpProgress(step) if leader := self._leader():
                return leader.hear_catching_up(peer, step)
            case messages.AskRecord(parent):
                yield from self._scheduler.until(lambda: self._after(parent, adopted=False), SURVEY_SECONDS)
                return (found := self._after(parent, adopted=False)) and heralds.pack(found.signed)
            case messages.AskAddresses(peers):
                return messages.Located(state.address_book(peers))
            case messages.AskRoster():
                return (yield from self._roster())
            case messages.AskManifest() if state.known_run:
                return state.run.signed
            case messages.AskId(step) if state.known_history:
                return state.history.id_at(step)
            case messages.AskEvidence():
                return discovery.forks.evidence(peer, question)
            case messages.Announce(manifest):
                try:
                    yield from discovery.gossip.merge(manifest, peer)
                except (UnreachableError, DamagedError):
                    return False
                return True
        return None

    def _leader(self, parent: str | None = None) -> Leader | None:
        role = self.role
        return role if isinstance(role, Leader) and role.is_open and parent in (None, role.parent.id) else None

    def _answer_heartbeat(self, peer: str, heartbeat: Heartbeat) -> Procedure[Verdict]:
        state, parent = self.state, heartbeat.parent
        if not heartbeat.leaving:  # the caller may have stored the last step a moment before we have
            seconds = HEARTBEAT_INTERVAL if state.swarm_size <= SMALL_SWARM else SURVEY_SECONDS
            yield from self._scheduler.until(lambda: self._leader(parent) or self._after(parent), seconds)
        if (leader := self._leader(parent)) and (verdict := (yield from leader.hear(peer, heartbeat))):
            return verdict
        if step := self._after(parent):
            is_short = len(step.record.members) <= SMALL_SWARM
            return Committed(heralds.pack(step.signed) if is_short else None)
        if state.known_history and not state.history.holds(heartbeat.step, parent):
            self._discovery.visit_soon(peer)
        return NotLeading()

    def _after(self, parent: str, *, adopted: bool = True) -> Step | None:
        """Our own last record may not be in our history yet."""
        state = self.state
        for step in (state.signed and state.signed[0], None if adopted else state.announced):
            if step and step.record.parent == parent and not state.history.after(parent):
                return step
        return state.history.after(parent) if state.known_history else None

    def _roster(self) -> Procedure[Roster | None]:
        def is_complete() -> bool:
            return (leader := self._leader()) is not None and leader.has_heard_all()

        yield from self._scheduler.until(is_complete, HEARTBEAT_INTERVAL)  # all call within moments of a step
        return leader.roster() if (leader := self._leader()) else None
