"""A member's side of one round, under one leader."""

import contextlib
import math

from msgspec.structs import replace

from potluck.peer.errors import DamagedError, OutpacedError, UnreachableError
from potluck.peer.protocol import heralds, notes, spans
from potluck.peer.protocol.discovery import Discovery
from potluck.peer.protocol.effects import Call, DiscardDownload, FetchStep, StoreStep
from potluck.peer.protocol.events import Event, Offered
from potluck.peer.protocol.history import Proof, Step
from potluck.peer.protocol.messages import (
    AskRecord,
    Committed,
    Heartbeat,
    NoPlace,
    NotLeading,
    Phase,
    RoundState,
    Verdict,
)
from potluck.peer.protocol.outlook import collecting_seconds
from potluck.peer.protocol.pacing import RETRY_SECONDS, SMALL_SWARM, SURVEY_SECONDS, crowd, report_delay, short_delay
from potluck.peer.protocol.roles.base import Elect, Follow, Role, Sync, Transition
from potluck.peer.protocol.roles.transfers import Transfers
from potluck.peer.protocol.scheduler import Procedure, Task
from potluck.peer.protocol.state import NodeState

_MOST_CALLS = 3  # in flight for progress alone
_LONGEST_HOLD = 60.0  # seconds. A frozen leader is noticed only after a hold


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
        self._sent: Heartbeat | None = None  # the newest
        self._is_answered = True
        self._delivered: Heartbeat | None = None  # the last that has been answered
        self._calls: list[Task[None]] = []
        self._report_at = self._poll_at = -math.inf
        self._size = len(self.parent.record.members)
        last = self.parent.record
        self._is_new = not (state.took_part_in == self.parent.id and last.leader == leader)
        if self._size > SMALL_SWARM:  # its leader may not say when this step is due
            state.due = state.now + collecting_seconds(state.run, last)
        self._replica_prepares = False
        # Of the present attempt:
        self._offered: Offered | None = None
        self._transfers: Transfers | None = None
        self._offered_at = 0.0

    def __str__(self) -> str:
        return f"{self.name} of {self.leader} for step {self.parent.record.step + 1}"

    @property
    def phase(self) -> Phase:
        """The round's, as far as this member knows."""
        return "exchanging" if self.in_exchange else self._round_state.phase if self._round_state else "collecting"

    def run(self) -> Procedure[Transition]:
        try:
            try:
                yield from self.scheduler.until(self._has_ended)
            finally:
                self.close()
            assert self.ending is not None
            ending = (yield from self._adopt(self.ending)) if isinstance(self.ending, Committed) else self.ending
        finally:
            self._drop_attempt(committed=self.state.history.head is not self.parent)
        donor = self._round_state and self._round_state.repair_from
        if donor and not self.reason_to_resync():
            return Sync("its weights have drifted", donor, self.leader, repair=True)
        return ending

    def close(self) -> None:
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
        if (
            sent
            and not self._is_urgent(heartbeat, sent)
            and not (self._is_answered and self.scheduler.reached(self._poll_at))
        ):
            progressed = heartbeat.samples != sent.samples and heartbeat.phase in (None, "collecting")
            if not (progressed and len(self._calls) < _MOST_CALLS and self.scheduler.reached(self._report_at)):
                return
        self._sent = replace(heartbeat, serial=next(state.serials), twins=self.discovery.twins.note_for(self.leader))
        self._is_answered = False
        self._calls.append(self.scheduler.spawn(self._call(self._sent)))
        left = None if state.due is None else state.due - state.now
        self._report_at = state.now + report_delay(left, self._size, overlap=bool(state.run.rules.overlap))

    def _heartbeat(self) -> Heartbeat:
        state, progress, known = self.state, self.state.progress, self._round_state
        ready = progress.head == self.parent.id
        may_offer = known and known.phase == "preparing" and self.scheduler.reached(state.offer_after)
        transfers = self._transfers
        return Heartbeat(
            serial=0,
            step=self.parent.record.step,
            parent=self.parent.id,
            profile=state.profile,
            hold=state.config.heartbeat_interval * self._spacing(),
            process=state.config.process,
            ready=ready,
            samples=progress.samples if ready else 0,
            beats=progress.beats,
            ticks=state.ticks,
            prepared=progress.prepared if ready else 0,
            rate=progress.rate,
            batch_seconds=progress.batch_seconds,
            probing=state.now < state.offer_after,
            need=progress.need,
            lease=state.lease,
            gaps=progress.gaps,
            trainers=known.trainers if known else 0,
            attempt=known.attempt if known else "",
            phase=known.phase if known else None,
            offer=self._offered.offer if self._offered and may_offer else None,
            revision=transfers.revision if transfers else 0,
            arrived=transfers.arrived() if transfers else b"",
            fetched=transfers.fetched() if transfers and self.leader == state.me else b"",
            measured=transfers.measured if transfers else None,
            outcome=transfers.outcome if transfers else None,
            is_new=self._is_new and not known,
            diverged=ready and progress.diverged,
        )

    def _spacing(self) -> float:
        """The leader must notice soon if a reducer stops, and a lease that it could not deal yet is asked for again."""
        state = self.state
        if self._size <= SMALL_SWARM or self.leader == state.me or spans.size(state.lease) < state.progress.need:
            return 1.0
        if self._transfers and self._transfers.reduces:
            return max(crowd(self._size) / 4, 1.0)
        return min(max(crowd(self._size), self.parent.record.seconds / 2), _LONGEST_HOLD)

    def _is_urgent(self, new: Heartbeat, old: Heartbeat) -> bool:
        if (new.offer, new.outcome, new.arrived) != (old.offer, old.outcome, old.arrived) or new.probing > old.probing:
            return True
        if new.measured != old.measured and (new.outcome or self._size > SMALL_SWARM):  # or it goes with the outcome
            return True
        target, is_small = self.state.run.target_after(self.parent.record), self._size <= SMALL_SWARM
        if (new.phase == "preparing" and new.ticks != old.ticks and is_small) or old.samples < target <= new.samples:
            return True
        if (new.need, new.gaps) == (old.need, old.gaps):
            return False
        leased, before = (spans.size(spans.without(new.lease, heartbeat.gaps)) for heartbeat in (new, old))
        return (old.need <= before and leased < new.need) or leased < min(before, new.need)

    def _without_repeats(self, heartbeat: Heartbeat) -> Heartbeat:
        """A reducer's figures are long, and the leader keeps them for the revision."""
        old = self._delivered
        if not (old and old.measured and (old.attempt, old.revision) == (heartbeat.attempt, heartbeat.revision)):
            return heartbeat
        return replace(heartbeat, measured=None, arrived=b"" if old.arrived == heartbeat.arrived else heartbeat.arrived)

    def _call(self, heartbeat: Heartbeat) -> Procedure[None]:
        state = self.state
        try:
            verdict = yield Call(
                self.leader,
                self._without_repeats(heartbeat),
                Verdict,
                state.failure_timeout + max(heartbeat.hold - 1, 0),
            )
        except UnreachableError as error:
            self.discovery.failures.call_failed(error)
            state.notice("leader_lost", None, leader=self.leader, cause=str(error))
            self.ending = Elect(f"{self.leader} is lost: {error}")
            return
        self._is_answered |= heartbeat is self._sent
        self._delivered = heartbeat
        match verdict:
            case RoundState():
                try:
                    self._follow(verdict)
                except DamagedError as error:
                    self.ending = Elect(f"{self.leader} has given a false assignment: {error}", RETRY_SECONDS)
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
        is_called = new.phase == "preparing" and (not old or (old.attempt, old.phase) != (new.attempt, new.phase))
        if not old or (old.attempt, old.phase) != (new.attempt, new.phase) or new.assignment:
            self._is_answered = True  # the leader would hold an open call as one that knows of this
        self._poll_at = state.now + short_delay(self._size) * is_called  # an offer may be ready by then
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
        elif is_called:
            self._replica_prepares = True
            state.tell(notes.Prepare(new.attempt, new.counted, new.portion))
        elif new.assignment and new.assignment.revision > (self._transfers.revision if self._transfers else 0):
            self._transfers = self._transfers or Transfers(
                state, self.leader, self.parent.record, new.attempt, self._offered
            )
            self.in_exchange = True
            self._transfers.assign(new.assignment)

    def _take_news(self, new: RoundState, old: RoundState | None) -> None:
        state = self.state
        self.discovery.forks.count_active(new.active_trainers)
        state.due = None if new.seconds_left is None else state.now + new.seconds_left
        state.obstacle = None
        if new.waiting:
            state.waiting(new.waiting)
        if new.rejected and new.rejected != (old.rejected if old else 0):
            state.tell(notes.Reject(new.rejected))
        if not old or (old.lease, old.trainers, old.patience) != (new.lease, new.trainers, new.patience):
            state.lease = new.lease
            state.tell(notes.Joined(new.trainers, new.lease, new.patience))

    def handle(self, event: Event) -> None:
        if isinstance(event, Offered) and self._round_state and event.attempt == self._round_state.attempt:
            state, step = self.state, self.parent.record.step + 1
            signed = step, self.parent.id, state.run.epoch, max(int(1000 * state.unix_time), 0)
            proof = Proof.by(state.config.key, *signed) if event.offer.work else None
            self._offered = Offered(event.attempt, replace(event.offer, proof=proof), event.parts)
            self._offered_at = self.state.now

    def _drop_attempt(self, *, committed: bool = False) -> None:
        if self._transfers:
            self._transfers.close(committed=committed)
        self._offered = self._transfers = None
        self._offered_at = 0.0
        self.in_exchange = False

    def _record(self, committed: Committed) -> Procedure[Step | None]:
        """None if it is of no use without its result, which would come with it."""
        state, packed = self.state, committed.record
        if self.leader == state.me and state.signed:
            return state.signed[0]
        if not (self._transfers or state.held):
            return None
        if packed is None and self._transfers and self._transfers.herald != self.leader:
            with contextlib.suppress(UnreachableError, DamagedError):
                packed = yield Call(self._transfers.herald, AskRecord(self.parent.id), bytes, SURVEY_SECONDS)
                if (step := heralds.unpack(packed)).record.leader == self.leader:
                    return step
            packed = None
        return heralds.unpack(
            packed or (yield Call(self.leader, AskRecord(self.parent.id), bytes, state.failure_timeout))
        )

    def _adopt(self, committed: Committed) -> Procedure[Transition]:
        """Takes the round's step, with the result that we hold or are fetching, or else with the leader's."""
        state, transfers, waits = self.state, self._transfers, (0.0, 0.0)
        self.in_exchange = True
        if step := (yield from self._record(committed)):
            if (step.record.parent, step.record.step) != (self.parent.id, self.parent.record.step + 1):
                raise DamagedError(f"its record does not follow step {self.parent.record.step}")
            state.announced = step
            self.scheduler.notify()

        def holds_result() -> bool:
            return bool(step and state.held and state.held.result == step.record.result)

        if holds_result():
            state.pursuit.keep_up()
        self.fetched_through = self.parent.record.step
        with contextlib.nullcontext() if holds_result() else self.in_sight_of(self.leader):
            if transfers:
                yield from transfers.finish(lambda: holds_result() or state.pursuit.verdict)
                waits = (transfers.began - (self._offered_at or transfers.began), state.now - transfers.began)
            if (took_part := holds_result()) and step and state.held:
                yield StoreStep(step, state.held.parts)
            elif state.pursuit.verdict:
                raise OutpacedError(state.pursuit.verdict)
            else:
                step = yield FetchStep(self.leader, self.parent)
        assert step is not None
        record, state.took_part_in = step.record, step.id if took_part else None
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
        if self.leader == state.me and not state.profile.dialable:
            return Elect(why)
        # A peer that is behind hears of an old step from the present leader.
        return Follow(why, record.successor if record.successor and record.leader == self.leader else self.leader)

    def _warn_if_undialable(self, step: Step) -> None:
        state, member = self.state, step.record.member(self.state.me)
        if member and member.demoted and not any(state.me in each.record.offences for each in state.history.latest()):
            text = "Others cannot reach this peer, so it does no averaging: check announce_maddrs and the firewall"
            state.remind("undialable", text)
