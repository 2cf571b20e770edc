"""The leader's side of one round."""

import math

from msgspec.structs import replace

from potluck.peer.protocol import notes
from potluck.peer.protocol.discovery import Discovery
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.joiners import PACE_STEPS, pace_of
from potluck.peer.protocol.messages import Committed, Heartbeat, NoPlace, Roster, RosterEntry, RoundState, RunPace
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL
from potluck.peer.protocol.roles.base import Elect
from potluck.peer.protocol.roles.follower import Follower
from potluck.peer.protocol.round import Round
from potluck.peer.protocol.scheduler import Procedure, Signal, Task
from potluck.peer.protocol.state import NodeState

_TICK_SECONDS = 0.25
_PROBE_AFTER = 1.5 * HEARTBEAT_INTERVAL
_MOST_REPLICA_LAG = 8  # steps


class Leader(Follower):
    """Feeds the members' heartbeats and the time to a Round, and answers with its decisions.

    It is a follower of itself too. A round is a two-phase commit with the leader as its coordinator: the leader signs
    one record at most, and adopts it before it does anything else.
    """

    name = "leader"

    def __init__(self, state: NodeState, discovery: Discovery) -> None:
        super().__init__(state, discovery, state.me)
        signed, signed_at = state.signed or (None, None)
        self.round = Round(
            state.run,
            state.history,
            state.me,
            state.env,
            name=f"{state.random.getrandbits(48):012x}",
            averaging_expiration=state.args.averaging_expiration,
            averaging_timeout=state.args.averaging_timeout,
            now=state.now,
            began=signed_at if signed and signed.id == self.parent.id else None,
        )
        self.is_open = True
        discovery.in_own_round = self.round.members
        self._news = self.round.news
        self._held: dict[str, Signal] = {}  # for each member's call that waits for news
        self._ticked_at = state.now
        self._probes: dict[str, Task[None]] = {}
        self._survey: Task[object] | None = None
        self._pause_if_outnumbered()
        for peer in discovery.failures.suspects():
            self.round.lose(peer, state.now)  # it has had its wait, as the leader before us

    def __str__(self) -> str:
        return f"{self.name} for step {self.parent.record.step + 1}"

    def close(self) -> None:
        super().close()
        self.is_open = False
        self.discovery.in_own_round = None
        self.scheduler.cancel(self._survey, *self._probes.values())
        self._answer_all()

    def _answer_all(self) -> None:
        while self._held:
            self.scheduler.fire(self._held.pop(next(iter(self._held))))

    def advance(self) -> None:
        state, round = self.state, self.round
        if self.is_open and self.scheduler.reached(self._ticked_at + _TICK_SECONDS):
            self._tick()
            self.scheduler.notify()
        if round.record:
            signed = state.config.key.sign_value(replace(round.record, time=max(state.unix_time, 0.0)))
            state.signed = Step.open(signed), state.now
            self.ending = Committed(None)
        elif self.discovery.forks.outranked and not self.in_exchange:
            self.ending = Elect("another peer has the better right to lead")
        elif self.is_open:
            self._announce()
            super().advance()

    def _announce(self) -> None:
        round, old = self.round, self._news
        self._news = round.news
        if self._news != old:
            self._answer_all()
            if old[:2] != self._news[:2]:
                self.state.trace(f"round: {old[1]} -> {round.phase}")

    def _tick(self) -> None:
        state, round, now = self.state, self.round, self.state.now
        if now - self._ticked_at > state.failure_timeout / 2:  # we were frozen, and the others may have gone on
            self.scheduler.cancel(self._survey)
            self._survey = self.scheduler.spawn(self.discovery.survey())
        self._note_pause()
        self._ticked_at = now
        if self._survey and not self._survey.done:
            return
        if round.reputation.leader_is_unfit:  # while we restart, the others elect another
            self.is_open = False
            return state.tell(notes.Lost("its exchanges keep failing"))
        round.run = state.run
        round.replica_lags = state.history.step - state.progress.step >= _MOST_REPLICA_LAG
        # On a thin link calls queue behind the exchange's data. A frozen member soon stops all of that.
        congested = round.phase == "exchanging" and now - state.env.streamed_at() < state.failure_timeout
        silent = [] if congested else round.quorum.unheard_for(state.failure_timeout, now)
        for peer in silent:
            self.discovery.failures.suspect(peer)
        self._pause_if_outnumbered()
        for peer in silent:
            self._lose(peer)
        for peer in round.quorum.unheard_for(_PROBE_AFTER, now):
            if peer not in self._probes or self._probes[peer].done:
                self._probes[peer] = self.scheduler.spawn(self._probe(peer))
        round.advance(now)

    def _pause_if_outnumbered(self) -> None:
        """The steps of a minority that is cut off are given up when it returns, so it lets a short partition pass."""
        record, round = self.parent.record, self.round
        if 2 * sum(peer in record.places for peer in self.discovery.failures.suspects()) <= len(record.members):
            round.paused_until = -math.inf
        elif round.paused_until == -math.inf:
            round.paused_until = self.state.now + self.state.failure_timeout

    def _note_pause(self) -> None:
        """Nobody could be heard while this process stood still."""
        if self.state.now - self._ticked_at > HEARTBEAT_INTERVAL:
            self.round.quorum.awake_since = self.state.now

    def _probe(self, peer: str) -> Procedure[None]:
        """Tells a dead member from a slow one, and asks whether it holds a record that we lack."""
        if (yield from self.discovery.visit(peer, self.state.failure_timeout)) is None:
            self._lose(peer)
        yield from self.scheduler.sleep(HEARTBEAT_INTERVAL)

    def _lose(self, peer: str) -> None:
        if peer in self.round.members:
            self.state.trace(f"round: loses {peer}")
        self.round.lose(peer, self.state.now)

    def hear(self, peer: str, heartbeat: Heartbeat) -> Procedure[RoundState | NoPlace | None]:
        """Holds the answer back until there is news, or a newer heartbeat. None if the peer is out of the round."""
        state, round = self.state, self.round
        if not round.has_place_for(peer):
            return NoPlace()
        self._note_pause()
        round.hear(peer, heartbeat, state.now, state.env.name_of(peer))
        self._announce()
        self.scheduler.notify()
        slot = round.quorum.slots.get(peer)
        if slot and slot.heartbeat is heartbeat:
            if earlier := self._held.pop(peer, None):
                self.scheduler.fire(earlier)
            if not round.has_news_for(peer, heartbeat):
                self._held[peer] = signal = Signal()
                yield from self.scheduler.wait(signal, heartbeat.hold)
        if round.record:  # `advance` is about to sign it
            yield from self.scheduler.until(lambda: not self.is_open)
        if not self.is_open or peer not in round.members:
            return None
        is_latest = round.quorum.slots[peer].heartbeat is heartbeat
        return replace(
            round.round_state_for(peer, state.now, is_latest=is_latest),
            serial=next(state.serials),
            process=state.config.process,
            twins=self.discovery.twins.note_for(peer),
        )

    def hear_catching_up(self, peer: str, step: int) -> RunPace | None:
        round, state = self.round, self.state
        if round.has_place_for(peer):
            round.joiners.hear(peer, step, state.now)
        return None if round.joiners.would_wait_for(peer) else pace_of(state.history.last_records(PACE_STEPS))

    def has_heard_all(self) -> bool:
        return len(self.round.quorum.heartbeats()) == len(self.round.members)

    def roster(self) -> Roster:
        env = self.state.env
        return {
            peer: RosterEntry(env.name_of(peer), env.nickname_of(peer), h.profile, h.rate, h.samples, h.diverged)
            for peer, h in self.round.quorum.heartbeats().items()
        }
