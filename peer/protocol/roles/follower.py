"""A member's side of one round, under one leader."""

from msgspec.structs import replace

from potluck.peer.errors import DamagedError, UnreachableError
from potluck.peer.protocol import notes, spans
from potluck.peer.protocol.discovery import Discovery
from potluck.peer.protocol.effects import AllReduce, Call, DiscardDownload, EndAllReduce, FetchStep, StoreStep
from potluck.peer.protocol.events import Event, Offered
from potluck.peer.protocol.history import Proof, Step
from potluck.peer.protocol.messages import (
    Committed,
    Heartbeat,
    NoPlace,
    NotLeading,
    Outcome,
    Phase,
    RoundState,
    Verdict,
)
from potluck.peer.protocol.pacing import RETRY_SECONDS, report_delay
from potluck.peer.protocol.roles.base import Elect, Follow, Role, Sync, Transition
from potluck.peer.protocol.scheduler import Procedure, Task
from potluck.peer.protocol.state import Held, NodeState

_MOST_CALLS = 3  # in flight for progress alone


class Follower(Role):
    """Keeps a heartbeat open to the leader, and does as the newest RoundState says, until the round ends.

    Each heartbeat says all that the leader needs to know, and each answer all that the follower does, so any of them
    can be lost or come late. The history moves only by a record that the leader has signed.
    """

    name = "follower"

    def __init__(self, state: NodeState, discovery: Discovery, leader: str) -> None:
        super().__init__(state, discovery)
        self.leader = self.donor = leader
        self.parent = state.history.head
        self.ending: Committed | Transition | None = None
        self._round_state: RoundState | None = None
        self._sent: Heartbeat | None = None  # the newest that has not been answered
        self._calls: list[Task[None]] = []
        self._report_at = 0.0
        self._replica_prepares = False
        # Of the present attempt:
        self._offered: Offered | None = None
        self._exchange: Task[None] | None = None
        self._outcome: Outcome | None = None
        self._offered_at = self._grouped_at = 0.0

    def __str__(self) -> str:
        return f"{self.name} of {self.leader} for step {self.parent.record.step + 1}"

    @property
    def phase(self) -> Phase:
        """The round's, as far as this member knows."""
        return "exchanging" if self.in_exchange else self._round_state.phase if self._round_state else "collecting"

    def run(self) -> Procedure[Transition]:
        state, waits = self.state, (0.0, 0.0)
        try:
            yield from self.scheduler.until(self._has_ended)
            if self._exchange:
                waits = (self._grouped_at - (self._offered_at or self._grouped_at), state.now - self._grouped_at)
        finally:
            self.close()
        assert self.ending is not None
        if isinstance(ending := self.ending, Committed):
            self.in_exchange = True
            ending = yield from self._adopt(Step.open(ending.record), waits)
        donor = self._round_state and self._round_state.repair_from
        if donor and not self.reason_to_resync():
            return Sync("its weights have drifted", donor, self.leader, repair=True)
        return ending

    def close(self) -> None:
        self._drop_attempt()
        self.scheduler.cancel(*self._calls)
        if self._replica_prepares and not isinstance(self.ending, Committed):
            self.state.tell(notes.Resume())

    def _has_ended(self) -> bool:
        if not self.ending:
            self.advance()
        if not self.ending and (why := self.reason_to_resync()):
            self.ending = Elect(why)
        return self.ending is not None

    def advance(self) -> None:
        """Sends a heartbeat if none is open, or if the leader should hear something before that one is answered."""
        state, sent, heartbeat = self.state, self._sent, self._heartbeat()
        self._calls = [call for call in self._calls if not call.done]
        if sent and not self._is_urgent(heartbeat, sent):
            progressed = heartbeat.samples != sent.samples and heartbeat.phase in (None, "collecting")
            if not (progressed and len(self._calls) < _MOST_CALLS and self.scheduler.reached(self._report_at)):
                return
        self._sent = replace(heartbeat, serial=next(state.serials), twins=self.discovery.twins.note_for(self.leader))
        self._calls.append(self.scheduler.spawn(self._call(self._sent)))
        left = None if state.due is None else state.due - state.now
        self._report_at = state.now + report_delay(left, overlap=bool(state.run.rules.overlap))

    def _heartbeat(self) -> Heartbeat:
        state, progress, known = self.state, self.state.progress, self._round_state
        ready = progress.head == self.parent.id
        may_offer = known and known.phase == "preparing" and self.scheduler.reached(state.offer_after)
        return Heartbeat(
            serial=0,
            step=self.parent.record.step,
            parent=self.parent.id,
            profile=state.profile,
            hold=state.config.heartbeat_interval,
            process=state.config.process,
            ready=ready,
            samples=progress.samples if ready else 0,
            beats=progress.beats,
            ticks=state.ticks,
            prepared=progress.prepared if ready else 0,
            rate=progress.rate,
            need=progress.need,
            lease=state.lease,
            gaps=progress.gaps,
            trainers=known.trainers if known else 0,
            attempt=known.attempt if known else "",
            phase=known.phase if known else None,
            offer=self._offered.offer if self._offered and may_offer else None,
            outcome=self._outcome,
            diverged=ready and progress.diverged,
        )

    def _is_urgent(self, new: Heartbeat, old: Heartbeat) -> bool:
        if (new.attempt, new.phase, new.offer, new.outcome) != (old.attempt, old.phase, old.offer, old.outcome):
            return True
        target = self.state.run.target_after(self.parent.record)
        if (new.phase == "preparing" and new.ticks != old.ticks) or old.samples < target <= new.samples:
            return True
        if (new.need, new.gaps) == (old.need, old.gaps):
            return False
        leased, before = (spans.size(spans.without(new.lease, heartbeat.gaps)) for heartbeat in (new, old))
        return (old.need <= before and leased < new.need) or leased < min(before, new.need)

    def _call(self, heartbeat: Heartbeat) -> Procedure[None]:
        state = self.state
        try:
            verdict = yield Call(self.leader, heartbeat, Verdict, state.failure_timeout)
        except UnreachableError as error:
            self.discovery.failures.call_failed(error)
            state.notice("leader_lost", None, leader=self.leader, cause=str(error))
            self.ending = Elect(f"{self.leader} is lost: {error}")
            return
        if heartbeat is self._sent:
            self._sent = None
        match verdict:
            case RoundState():
                self._follow(verdict)
            case Committed():
                self.ending = verdict
            case NotLeading():
                again = self.discovery.failures.declined_to_lead(self.leader)
                self.ending = Elect(f"{self.leader} does not lead", RETRY_SECONDS * again)
            case NoPlace():
                size = state.run.rules.target_group_size
                state.waiting(f"Waiting for a place: the run has its target_group_size of {size}")
                self.ending = Elect("the round is full", state.args.default_refresh_period)

    def _follow(self, new: RoundState) -> None:
        state, old = self.state, self._round_state
        if old and old.process == new.process and old.serial >= new.serial:
            return
        self._round_state = new
        self.discovery.failures.forget_refusals()
        self._take_news(new, old)
        if old and old.attempt != new.attempt:
            self._drop_attempt()
            if new.last_failure:
                step = self.parent.record.step + 1
                text = f"Step {step} failed, and is tried again: {new.last_failure}"
                state.notice("round_failed", text, warning=True, step=step)
        if new.phase == "collecting":
            if self._replica_prepares:
                self._replica_prepares = False
                state.tell(notes.Resume())
            if new.repair_from:
                self.ending = Elect("its weights have drifted")
        elif new.phase == "preparing":
            if not old or (old.attempt, old.phase) != (new.attempt, new.phase):
                self._replica_prepares = True
                state.tell(notes.Prepare(new.attempt, new.counted))
        elif self._exchange is None and any(member.peer == state.me for member in new.group):
            self._exchange = self.scheduler.spawn(self._all_reduce(new))
            self._grouped_at = state.now
            self.in_exchange = True

    def _take_news(self, new: RoundState, old: RoundState | None) -> None:
        state = self.state
        self.discovery.forks.count_active(new.active_trainers)
        state.due = None if new.seconds_left is None else state.now + new.seconds_left
        state.obstacle = None
        if new.waiting:
            state.waiting(new.waiting)
        if new.rejected and new.rejected != (old.rejected if old else 0):
            state.tell(notes.Reject(new.rejected))
        if not old or (old.lease, old.trainers) != (new.lease, new.trainers):
            state.lease = new.lease
            state.tell(notes.Joined(new.trainers, new.lease))

    def handle(self, event: Event) -> None:
        if isinstance(event, Offered) and self._round_state and event.attempt == self._round_state.attempt:
            state, step = self.state, self.parent.record.step + 1
            signed = step, self.parent.id, state.run.epoch, max(int(1000 * state.unix_time), 0)
            proof = Proof.by(state.config.key, *signed) if event.offer.work else None
            self._offered = Offered(event.attempt, replace(event.offer, proof=proof), event.parts)
            self._offered_at = self.state.now

    def _all_reduce(self, round_state: RoundState) -> Procedure[None]:
        group, offered = round_state.group, self._offered
        work = next(member.work for member in group if member.peer == self.state.me)
        if work and not (offered and work == offered.offer.work):
            self._outcome = Outcome(failure="the group names work that it did not offer")
        elif not any(member.work for member in group) or not any(member.share for member in group):
            self._outcome = Outcome(failure="the group has no work, or no reducer")
        else:
            outcome, parts = yield AllReduce(round_state.attempt, group, offered.parts if offered and work else None)
            self._outcome = outcome
            if outcome.result:
                self.state.held = Held(outcome.result, parts, self.leader)
                self.state.exchange_seconds = self.state.now - self._grouped_at

    def _drop_attempt(self) -> None:
        if self._exchange:
            self.scheduler.cancel(self._exchange)
            self.scheduler.emit(EndAllReduce())
        self._offered = self._exchange = self._outcome = None
        self._offered_at = 0.0
        self.in_exchange = False

    def _adopt(self, step: Step, waits: tuple[float, float]) -> Procedure[Transition]:
        """Takes the round's step, with the result that we hold or else with the leader's."""
        state, record = self.state, step.record
        if (record.parent, record.step) != (self.parent.id, self.parent.record.step + 1):
            raise DamagedError(f"its record does not follow step {self.parent.record.step}")
        took_part = state.held is not None and state.held.result == record.result
        if state.held and took_part:
            yield StoreStep(step, state.held.parts)
        else:
            self.fetched_through = self.parent.record.step
            with self.in_sight_of(self.leader):
                step = yield FetchStep(self.leader, self.parent)
        yield from self.append(step, seen_made=took_part, waits=waits)
        if not state.has_committed:
            state.has_committed = True
            yield DiscardDownload()
        self._warn_if_undialable(step)
        why = f"step {record.step} is committed"
        if not state.current or self.reason_to_resync():
            return Elect(why)
        self.discovery.forks.forget()
        # A leader that cannot be dialled led only because it was alone.
        return Elect(why) if self.leader == state.me and not state.profile.dialable else Follow(why, self.leader)

    def _warn_if_undialable(self, step: Step) -> None:
        state, member = self.state, step.record.member(self.state.me)
        if member and member.demoted and not any(state.me in each.record.offences for each in state.history.latest()):
            text = "Others cannot reach this peer, so it does no averaging: check announce_maddrs and the firewall"
            state.remind("undialable", text)
