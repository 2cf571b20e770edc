"""One round, as its leader decides it. All its transitions are here.

    collecting --enough samples--> preparing --offers in, or time up--> exchanging --one result--> committed
         ^--------- too little was offered ---------'                       |
         '---------------- too little is left, or the leader has no result -'

Invariants: a round commits at most once. The contributions that it accepts hold the samples that it needs, and those
that it commits are from at least min_trainers trainers. The leader holds the result. No position is leased twice.
"""

import math
from collections.abc import Collection
from typing import Protocol

from msgspec.structs import replace

from potluck.peer.protocol import election, spans, stalls
from potluck.peer.protocol.dispatch import Dispatch
from potluck.peer.protocol.exchange import Agreed, Exchange, Setting
from potluck.peer.protocol.gain import gain_for
from potluck.peer.protocol.history import RECENT_RECORDS, History, Member, Offence, Record
from potluck.peer.protocol.joiners import Joiners
from potluck.peer.protocol.layouts import bits_of
from potluck.peer.protocol.leases import Leases
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.members import DOUBTED_STEPS, member_of, with_delay, with_doubtful_links
from potluck.peer.protocol.messages import Heartbeat, Phase, RoundState
from potluck.peer.protocol.offers import OfferCall, patience_for, usual_batch_seconds
from potluck.peer.protocol.outlook import ACTIVE_SECONDS, Outlook, active_trainers, unreported_samples, why_no_samples
from potluck.peer.protocol.pacing import SMALL_SWARM, failure_timeout
from potluck.peer.protocol.quorum import Quorum
from potluck.peer.protocol.reputation import Reputation
from potluck.peer.protocol.screening import Screening
from potluck.peer.protocol.stalls import Failure
from potluck.peer.protocol.tuning import plan_next

_QUIET_SECONDS = 3.0  # for which a new round gives no reason for waiting
_IDLE_TIMEOUTS = 4  # failure timeouts without a new sample, after which a step is planned without that trainer
_CLAIM_SECONDS = 3.0  # for which a new leader deals no samples, unless every member has said which it holds
OVERDUE = 3  # times its planned length
LEAST_KEPT = 1 / 4  # of a step of gradients, if senders are lost on the way
_FREE_RETRIES = 3  # after which the attempts are spaced out, and the members are told why
_FREE_SHARE = 0.8  # of a step's computing, that an overlapped exchange may take for the sake of a slow member


class Surroundings(Protocol):
    """As much of a node's Environment as a round looks up."""

    def share_out(self, parts: int, bandwidths: tuple[float, ...]) -> list[int]: ...

    def part_count(self) -> int: ...

    def streamed_with(self, peer: str) -> float: ...


class Round:
    """Takes the members' heartbeats and the time, and decides on one step. It is a two-phase commit with retries.

    No one member can keep it from committing, unless min_trainers needs that member. Whenever more than computing is
    missing, the RoundState that each member is given says what.
    """

    def __init__(
        self,
        run: Run,
        history: History,
        leader: str,
        env: Surroundings,
        *,
        name: str,
        averaging_expiration: float,
        averaging_timeout: float,
        now: float,
        began: float | None = None,
    ) -> None:
        parent = history.head.record
        self.run = run
        self.parent = history.head
        self.leader = leader
        self.phase: Phase = "collecting"
        self.record: Record | None = None
        self.reputation = Reputation(parent, leader)
        self._recent = history.last_records(RECENT_RECORDS)
        self.quorum = Quorum(self._recent, leader, self.reputation, env.streamed_with, now)
        self.joiners = Joiners(parent, self.quorum, failure_timeout(averaging_expiration), now)
        self.replica_lags = False  # the leader's own, so far that the steps must wait for it
        self.paused_until = -math.inf  # no group is called or closed before then
        self._env = env
        self._slots = self.quorum.slots
        self._leases = Leases(parent)
        self._step = parent.step + 1
        self._epoch = run.epoch
        self._history = history
        self._names = {member.peer: member.name for member in parent.members}
        self._name = name
        self._expiration = averaging_expiration
        self._stall_timeout = averaging_timeout
        self._opened = now
        self._began = began or now
        self._claims_deadline = now if leader == parent.next_leader else now + _CLAIM_SECONDS
        self._screening = Screening(self._recent, leader, run, self.quorum, self.reputation, self._label)
        self._is_overdue = False
        self._attempts = 0
        self._retry_at = now
        self._failure: Failure | None = None  # of the last attempt
        self._outlook = Outlook(trainers=len(self.quorum.trainers()), computing=parent.seconds)
        # Of the current attempt:
        self._call: OfferCall | None = None
        self._exchange: Exchange | None = None

    @property
    def attempt(self) -> str:
        return f"{self._name}-{self._attempts}"

    @property
    def members(self) -> Collection[str]:
        return self._slots.keys()

    @property
    def is_large(self) -> bool:
        return max(len(self._slots), len(self.parent.record.members)) > SMALL_SWARM

    @property
    def news(self) -> tuple[str, Phase, int, int]:
        """What all members should hear of at once. In a large swarm, the number of trainers is no news."""
        revision = self._exchange.dispatch.revision if self._exchange else 0
        return self.attempt, self.phase, revision, 0 if self.is_large else self._outlook.trainers

    def has_place_for(self, peer: str) -> bool:
        if peer in self._slots:
            return True
        senders = self._exchange.senders.keys() if self._exchange else ()  # a lost one can still be in the step
        return len({peer, *self._slots, *senders}) <= self.run.rules.target_group_size

    def has_news_for(self, peer: str, heartbeat: Heartbeat) -> bool:
        known = heartbeat.attempt, heartbeat.phase, heartbeat.revision, 0 if self.is_large else heartbeat.trainers
        if self.is_large and self.phase == "collecting" and not (heartbeat.phase or self._attempts or heartbeat.is_new):
            known = self.news  # it knows from the last round what this one will be like
        return self.record is not None or known != self.news or heartbeat.lease != self._leases.of(peer)

    def hear(self, peer: str, heartbeat: Heartbeat, now: float, name: str | None = None) -> None:
        """A large swarm's heartbeats take effect together, at the next `advance`."""
        if heartbeat.leaving:
            return self.lose(peer, now)
        if self.quorum.hear(peer, heartbeat, now):
            self._names[peer] = name
            claims_are_in = now >= self._claims_deadline or all(slot.heartbeat for slot in self._slots.values())
            ahead = min(int(heartbeat.rate * self._outlook.computing), self._target) if self.is_large else 0
            self._leases.renew(peer, heartbeat, may_deal=claims_are_in, ahead=2 * ahead)
            if self._exchange and heartbeat.attempt == self.attempt:
                self._exchange.hear(peer, heartbeat, now)
            if not self.is_large:
                self.advance(now)

    def lose(self, peer: str, now: float) -> None:
        """The member has left, or cannot be reached. Its unread samples go back to be dealt again."""
        self.joiners.forget(peer)
        if peer == self.leader or self.record or peer not in self._slots:
            return
        del self._slots[peer]
        if not (self._exchange and peer in self._exchange.senders):  # or its work may yet be in the step
            self._leases.release(peer)
        self.advance(now)

    def advance(self, now: float) -> None:
        if self.record:
            return
        ending = self._exchange.judge(now) if self._exchange else None
        if isinstance(ending, Agreed):
            return self._commit(ending, now)
        if ending:
            self._start_over(ending, now)
        may_go_on = now >= self.paused_until
        if self.phase == "collecting" and may_go_on:
            self._call_if_due(now)
        call, needed = self._call, [self.leader] * self.replica_lags
        if (
            call
            and may_go_on
            and not self._exchange
            and call.is_over(self._left_out(), needed, self._min_trainers, now)
        ):
            self._close_group(call, now)
        self._outlook = self._look_out(now)

    def _call_if_due(self, now: float) -> None:
        plan, timeout = self.parent.record.plan, failure_timeout(self._expiration)
        self._is_overdue = bool(plan and now - self._opened > OVERDUE * plan.seconds + ACTIVE_SECONDS)
        self.quorum.find_idle(now - _IDLE_TIMEOUTS * timeout, self._target)
        counted = self.quorum.counted(self._left_out(), self._min_trainers, now)
        if now < self._retry_at or not self._enough(counted.values()) or self.joiners.waited_for(now):
            return
        heartbeats, outlook = self.quorum.heartbeats(), self._look_out(now)
        prepared = {peer: min(count, heartbeats[peer].prepared) for peer, count in counted.items()}
        self.phase = "preparing"
        self._call = OfferCall(
            self.attempt,
            self.quorum,
            prepared if self._enough(prepared.values()) else counted,
            computing=outlook.computing,
            patience=outlook.patience,
            expiration=self._expiration,
            now=now,
        )

    def _look_out(self, now: float) -> Outlook:
        quorum, slots, left_out = self.quorum, self._slots, self._left_out()
        counted, batch_seconds = quorum.counted(left_out, self._min_trainers, now), usual_batch_seconds(quorum)
        rate = sum(slot.rate for peer, slot in slots.items() if peer not in left_out)
        missing = float(self._target - sum(counted.values()))
        if self.is_large:  # its members report only when the step is due
            before = self.parent.record.exchange_seconds * bool(self.run.rules.overlap)
            missing += rate * batch_seconds - unreported_samples(quorum, before, now)
        trainers = quorum.trainers()
        return Outlook(
            trainers=len(trainers),
            active_trainers=active_trainers(quorum, now),
            due=now + min(max(missing, 0) / rate, 1e9) if rate else None,
            computing=min(self._target / rate, 1e9) if rate else 0.0,
            patience=None if self.run.rules.sync == "local" else patience_for(batch_seconds, self._expiration),
            sitting_out=self._sitting_out(),
            waiting=(self._why_waiting(trainers, counted, now) or "")[:400] or None,
        )

    def round_state_for(self, peer: str, now: float, *, is_latest: bool = True) -> RoundState:
        """The answer to a call, which may not be the member's latest."""
        slot, outlook, exchange = self._slots[peer], self._outlook, self._exchange
        if is_latest:
            self.quorum.answer(peer, now)
        knows = slot.heartbeat and (slot.heartbeat.attempt, slot.heartbeat.revision) == self.news[:3:2]
        return RoundState(
            serial=0,  # the leader numbers it
            attempt=self.attempt,
            phase=self.phase,
            lease=self._leases.of(peer),
            seconds_left=None if outlook.due is None else max(outlook.due - now, 0.0),
            trainers=outlook.trainers,
            active_trainers=outlook.active_trainers,
            rejected=slot.refused,
            counted=self._call.counted_on.get(peer, 0) if self._call else 0,
            patience=outlook.patience,
            portion=slot.portion if self.run.rules.sync == "local" else float(peer not in outlook.sitting_out),
            assignment=exchange.dispatch.assignment_for(peer) if exchange and not knows else None,
            repair_from=slot.repair_from,
            last_failure=self._failure.text if self._failure else None,
            waiting=outlook.waiting,
        )

    def _why_waiting(self, trainers: set[str], counted: dict[str, int], now: float) -> str | None:
        if now - self._opened < _QUIET_SECONDS:
            return None
        if now < self.paused_until:
            return stalls.outnumbered()
        long_ago, least = now - failure_timeout(self._expiration), self._min_trainers
        if len(trainers) < least:
            return stalls.too_few_trainers(len(trainers), least, full=not self.has_place_for(""))
        if self._failure and self._attempts > _FREE_RETRIES and (peers := self._slots.keys() & self._failure.peers):
            return stalls.keeps_failing(
                self._failure.kind, self._labels(peers), needed=0 < len(trainers - peers) < least
            )
        if self._exchange:
            is_late = self._exchange.own_result_at < long_ago and self._exchange.awaited
            return stalls.no_answer(self._labels(self._exchange.awaited), "result") if is_late else None
        if self._call:
            return stalls.no_answer(self._labels(self._call.missing), "offer") if self._call.at < long_ago else None
        if held_for := self.joiners.waited_for(now):
            return stalls.catching_up(self._labels(held_for))
        return why_no_samples(self.quorum, counted, least, self._labels)

    def _label(self, peer: str) -> str:
        return stalls.label(self._names.get(peer), peer)

    def _labels(self, peers: Collection[str]) -> list[str]:
        return [self._label(peer) for peer in peers]

    @property
    def _target(self) -> int:
        """A planned step does not wait for the samples of trainers that have left or slowed down."""
        if self._is_overdue:
            return self.run.at(self._step).rules.batch_or(1)
        return self.run.target_after(self.parent.record)

    @property
    def _min_trainers(self) -> int:
        return self.run.at(self._step).rules.min_trainers

    def _sitting_out(self) -> set[str]:
        return set() if self.run.rules.sync == "local" else self.quorum.sitting_out(self._min_trainers)

    def _left_out(self) -> set[str]:
        return self.quorum.barred(self._min_trainers) | self._sitting_out()

    def _enough(self, samples: Collection[int]) -> bool:
        return sum(samples) >= self._target and sum(count > 0 for count in samples) >= self._min_trainers

    def _close_group(self, call: OfferCall, now: float) -> None:
        left_out, heartbeats = self._left_out(), dict(sorted(self.quorum.heartbeats().items()))
        for peer in call.missing:
            slot = self._slots[peer]
            slot.excused, slot.cause = True, slot.cause or "device"
            if call.has_held_too_long(now):
                self.reputation.expel(peer, "it never finished its contribution")
                left_out.add(peer)
        offers = {peer: each.offer for peer, each in heartbeats.items() if each.offer and each.attempt == self.attempt}
        screening = self._screening
        screening.order_repairs(offers)
        sound = [peer for peer in offers if peer not in left_out and not self._slots[peer].repair_from]
        works = screening.validate(self.run, {peer: work for peer in sound if (work := offers[peer].work)})
        if not self._enough([work.samples for work in works.values()]):
            return self._start_over(screening.shortfall(call, works, self._target, self._min_trainers, now), now)
        for peer in heartbeats.keys() - works.keys():
            if call.has_long_batch(peer) and peer not in left_out:
                self._slots[peer].cause = "batch"
        senders = [
            replace(self._member(peer), work=work, proof=offers[peer].proof, outlier=screening.findings[peer].outlier)
            for peer, work in works.items()
        ]
        is_free = self.run.rules.overlap and self.run.at(self._step).rules.target_batch_size != "auto"
        free_until = call.at + (_FREE_SHARE * (call.at - call.step_began) if is_free else 0.0)
        setting = Setting(
            self.leader,
            self.quorum,
            self.reputation,
            self._label,
            self._min_trainers,
            LEAST_KEPT * self._target if self.run.rules.sync == "gradients" else 0,
            call.step_began,
            free_until,
            self._stall_timeout,
            bool(self.run.rules.overlap),
            self._ends_run(sum(work.samples for work in works.values())),
        )
        self.phase = "exchanging"
        dispatch = self._dispatch(heartbeats, len(senders))
        dispatch.deferred = () if self.run.rules.overlap or setting.is_last else self._sitting_out()
        self._exchange = Exchange(setting, senders, dispatch, now)

    def _ends_run(self, samples: int) -> bool:
        length, total = self.run.at(self._step).length, self.parent.record.total_samples + samples
        return length is not None and (total if length.unit == "samples" else self._step) >= length.count

    def _dispatch(self, heartbeats: dict[str, Heartbeat], senders: int) -> Dispatch:
        """Only those that have answered the call for offers are known to be there."""
        parent, unable = self.parent.record, self.reputation.demoted | self.reputation.barred.keys()
        able = {
            peer: each.profile
            for peer, each in heartbeats.items()
            if peer not in unable and each.attempt == self.attempt and self._slots[peer].cause != "silence"
        }
        doubtful = with_doubtful_links(self._recent)
        doubtful |= {peer for peer, slot in self._slots.items() if slot.portion < 1 or (slot.new and self.is_large)}
        size = self.run.parameters * bits_of(self.run.rules, parent.layout, senders)[1] / 1e6
        members, parts = len(self._slots), self._env.part_count()
        return Dispatch(
            parent,
            self.leader,
            able,
            doubtful,
            members=members,
            parts=parts,
            result_mbits=size,
            share_out=self._env.share_out,
        )

    def _member(self, peer: str) -> Member:
        return member_of(peer, self._slots[peer], self._names.get(peer))

    def _start_over(self, failure: Failure, now: float) -> None:
        self._failure = failure._replace(text="; ".join([*self._screening.refusals(), failure.text])[:400])
        self._attempts += 1
        # A fault that lasts must not keep the links busy, nor the trainers from computing.
        self._retry_at = now + min(max(self._attempts - _FREE_RETRIES, 0) / 2, self._expiration)
        self.phase, self._call, self._exchange, self._screening.findings = "collecting", None, None, {}
        self.quorum.start_over(now)
        for peer in set(self._leases.holders()) - self._slots.keys():
            self._leases.release(peer)

    def _members_at_commit(self, exchange: Exchange, agreed: Agreed, unread: spans.Spans) -> tuple[Member, ...]:
        """Those that have called in this round and are not barred, and any whose work is in the step."""
        senders, members, local = {each.peer: each for each in agreed.senders}, [], self.run.rules.sync == "local"
        present = self.quorum.heartbeats().keys() - self.reputation.barred.keys()
        for peer in sorted({*present, *senders, self.leader}):
            member = replace(
                senders.get(peer) or self._member(peer),
                share=exchange.dispatch.share_of(peer),
                demoted=peer in self.reputation.demoted,
                lease=spans.common(self._leases.of(peer), unread) if peer in self._slots else (),
            )
            members.append(with_delay(member, self._slots.get(peer), exchange.uploads.lateness(peer), local=local))
        return tuple(members)

    def _commit(self, agreed: Agreed, now: float) -> None:
        parent, call, exchange, outcome = self.parent.record, self._call, self._exchange, agreed.outcome
        assert call and exchange and outcome.result
        works = {member.peer: member.work for member in agreed.senders if member.work}
        unread = self._leases.unread_after({peer: work.positions for peer, work in works.items()})
        found = {peer: each.offence for peer, each in self._screening.findings.items() if each.offence}
        offences = self.reputation.offences | found
        members = self._members_at_commit(exchange, agreed, unread)
        limits = [each for each in (call.deadline.limit("device"), *agreed.limits) if each]
        record = Record(
            step=self._step,
            parent=self.parent.id,
            leader=self.leader,
            members=members,
            result=outcome.result,
            lr_factor=self.run.lr_factor(self._step, self._history),
            total_samples=parent.total_samples + sum(work.samples for work in works.values()),
            unread=unread,
            epoch=self._epoch,
            offences={peer: Offence(self._names.get(peer), why[:400]) for peer, why in offences.items()},
            barred=self.reputation.barred,
            seconds=now - self._began,
            norm=outcome.norm,
            parent_digest=self._screening.parent_digest,
            data=self.run.data_changes(self._step),
            gain=gain_for(members, outcome.norm, parent.members) if self.run.rules.compression == "sparse" else None,
            offer_seconds=exchange.began - call.at,
            exchange_seconds=now - exchange.began,
            joiners=len(self.joiners),
            result_bytes=outcome.size,
            limit=max(limits, key=lambda each: each.seconds, default=None),
        )
        profiles = {peer: heartbeat.profile for peer, heartbeat in self.quorum.heartbeats().items()}
        able = {
            peer for peer in agreed.holders & profiles.keys() if profiles[peer].dialable and not profiles[peer].relayed
        }
        is_slow = self.replica_lags or agreed.leader_was_late
        successor = election.successor(record, self._recent[-DOUBTED_STEPS:], able, is_slow=is_slow)
        self.record = replace(record, plan=plan_next(self.run, [*self._recent, record]), successor=successor)
