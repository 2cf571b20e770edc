"""Finds out where other peers stand."""

from collections.abc import Collection, Mapping

from potluck.peer.errors import DamagedError, UnreachableError
from potluck.peer.protocol.effects import Call
from potluck.peer.protocol.election import ranked
from potluck.peer.protocol.failure_detector import FailureDetector
from potluck.peer.protocol.fork_detector import ForkDetector
from potluck.peer.protocol.gossip import ManifestGossip
from potluck.peer.protocol.messages import Presence, Status
from potluck.peer.protocol.pacing import SURVEY_SECONDS, SURVEY_SIZE, crowd
from potluck.peer.protocol.scheduler import Procedure
from potluck.peer.protocol.state import NodeState
from potluck.peer.protocol.twins import TwinDetector

_STRANGER_SECONDS = 0.5
_VISITS_PER_LISTING = 4
_SEEK_SECONDS = 5.0
_SEEK_SIZE = 8
_NAMED_PEERS = 8


class Discovery:
    """Exchanges statuses with other peers, and passes what it learns to the detectors and to the gossip.

    It goes on calling peers that are not in our rounds, so two parts of a swarm that can reach each other meet again.
    """

    def __init__(self, state: NodeState) -> None:
        self._state = state
        self.failures = FailureDetector(state)
        self.forks = ForkDetector(state, self.failures)
        self.gossip = ManifestGossip(state, self.visit_soon)
        self.twins = TwinDetector(state)
        self.in_own_round: Collection[str] | None = None  # while this peer leads
        self._watching = False
        self._visiting: set[str] = set()

    def status_for(self, peer: str) -> Status:
        state, env = self._state, self._state.env
        step, head = (state.history.step, state.history.head) if state.known_history else (0, None)
        if head:
            named = [head.record.leader, *ranked(head)[: _NAMED_PEERS - 1]]
        else:  # a relay is the only peer that a newcomer knows
            named = [p for p in env.connected_peers() if state.profile.relays and env.addresses_of(p)][:SURVEY_SIZE]
        return Status(
            state.profile,
            step,
            head.id if head else None,
            state.current,
            state.leader,
            version=state.run.version if state.known_run else (0, ""),
            epoch=state.run.epoch if state.known_run else 0,
            addresses=state.address_book(named),
            process=state.config.process,
            twins=self.twins.note_for(peer),
        )

    def answer(self, peer: str, status: Status) -> Status:
        if self.gossip.is_news(status) or self.forks.is_news(status):
            self.visit_soon(peer)
        return self.status_for(peer)

    def visit(self, peer: str, timeout: float = SURVEY_SECONDS) -> Procedure[Status | None]:
        try:
            status: Status = yield Call(peer, self.status_for(peer), Status, timeout)
            self.failures.heard_from(peer)
            if self.gossip.is_news(status):
                yield from self.gossip.pull(peer, timeout)
            yield from self.forks.compare(peer, status)
        except (UnreachableError, DamagedError) as error:
            self.failures.call_failed(error)
            return None
        return status

    def visit_soon(self, peer: str) -> None:
        def visit() -> Procedure[None]:
            yield from self.visit(peer)
            self._visiting.remove(peer)

        if self._watching and peer not in self._visiting and peer != self._state.me:
            self._visiting.add(peer)
            self._state.scheduler.spawn(visit())

    def survey(self) -> Procedure[dict[str, Status]]:
        """The status of every peer that answers, this one included."""
        state, scheduler = self._state, self._state.scheduler
        # In one order, so that all survey those who would be elected.
        members = ranked(state.history.head) if state.known_history else ()
        near = dict.fromkeys([*members, *state.env.connected_peers()])
        skipped = {state.me, *self.failures.suspects()}
        peers = [peer for peer in near | dict.fromkeys(state.env.known_peers()) if peer not in skipped][:SURVEY_SIZE]
        visits = {peer: scheduler.spawn(self.visit(peer)) for peer in peers}

        def answers() -> dict[str, Status]:
            return {peer: visit.result for peer, visit in visits.items() if visit.done and visit.result}

        yield from scheduler.join([visit for peer, visit in visits.items() if peer in near])
        # Most of the peers that a long run remembers have gone for good, and their routers do not say so.
        if state.has_committed or any(status.current for status in answers().values()):
            yield from scheduler.join(visits.values(), _STRANGER_SECONDS)
        else:
            yield from scheduler.join(visits.values())
        # A newcomer knows only its initial peer, which names the leader or, if it is a relay, those present.
        named = dict.fromkeys(status.leader for status in answers().values() if status.leader)
        named |= {peer: None for status in answers().values() if status.profile.relays for peer in status.addresses}
        visits |= {peer: scheduler.spawn(self.visit(peer)) for peer in named if peer not in {*skipped, *visits}}
        yield from scheduler.join([visits[peer] for peer in named if peer in visits])
        for peer in near | named:
            if peer in skipped:  # it may have been we who were frozen
                self.visit_soon(peer)
        statuses = answers() | {state.me: (own := self.status_for(state.me))}
        self.forks.count_active(sum(each.profile.trains and each.head == own.head for each in statuses.values()))
        return statuses

    def _in_touch(self) -> set[str]:
        """A leader that can make no step has lost members that its last record still names."""
        state = self._state
        members = state.history.head.record.members if state.known_history else ()
        return {state.me, *(self.in_own_round or (member.peer for member in members))}

    def hear_listing(self, present: Mapping[str, Presence]) -> None:
        """Visits a few of the peers that are in the DHT or remembered, but not in our rounds."""
        state = self._state
        members = self._in_touch()
        listed = [peer for peer, entry in present.items() if entry.addresses and peer not in members]
        remembered = [peer for peer in state.env.known_peers()[:SURVEY_SIZE] if peer not in members]
        amended = [peer for peer, entry in present.items() if self.gossip.is_news(entry)]
        for peers in (listed, remembered, amended):
            for peer in state.random.sample(peers, min(len(peers), _VISITS_PER_LISTING)):
                self.visit_soon(peer)

    def watch(self) -> None:
        """Begins the visits that no role asks for."""
        self._watching = True
        self._state.scheduler.spawn(self._seek_the_lost())

    def _seek_the_lost(self) -> Procedure[None]:
        """A partition splits the DHT too, so the trainers that have gone missing are called directly."""
        state, env = self._state, self._state.env
        while True:
            spacing = 1.0 if self.in_own_round else crowd(state.swarm_size) ** 2
            yield from state.scheduler.sleep(min(_SEEK_SECONDS, state.args.max_refresh_period) * spacing)
            if state.known_history:
                members = self._in_touch()
                known = dict.fromkeys([*state.history.past_trainers(), *env.known_peers()])
                for peer in [peer for peer in known if peer not in members and env.addresses_of(peer)][:_SEEK_SIZE]:
                    self.visit_soon(peer)
