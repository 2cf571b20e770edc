"""One round, as its leader decides it. All its transitions are here.

    collecting --enough samples--> preparing --all offers in, or time up--> exchanging --one result--> committed
         ^--------- too little was offered ---------'                           |
         '------------------------- a member failed or was lost ----------------'

Invariants: a round commits at most once; it commits at least the samples that it needs from at least min_trainers
trainers; every member of the group has reported the same result; no position is leased to two members.
"""

from collections.abc import Collection

from msgspec.structs import replace

from potluck.peer.protocol import spans, stalls, validation
from potluck.peer.protocol.drift import find_drifted
from potluck.peer.protocol.exchange import LONGEST_HOLD, Agreed, Exchange
from potluck.peer.protocol.gain import gain_for
from potluck.peer.protocol.history import RECENT_RECORDS, History, Member, Offence, Record, Work
from potluck.peer.protocol.leases import Leases
from potluck.peer.protocol.manifest import OWN_DATA, Run
from potluck.peer.protocol.messages import Heartbeat, Offer, Phase, RoundState
from potluck.peer.protocol.quorum import Quorum
from potluck.peer.protocol.reducers import ShareOut, deal_shares
from potluck.peer.protocol.reputation import Reputation
from potluck.peer.protocol.stalls import Failure
from potluck.peer.protocol.tuning import plan_next
from potluck.peer.protocol.validation import Finding, Validator

_MIN_FAILURE_TIMEOUT = 5.0
_ACTIVE_SECONDS = 3.0
_QUIET_SECONDS = 3.0  # for which a new round gives no reason for waiting
_IDLE_TIMEOUTS = 4  # failure timeouts without a new sample, after which a step is planned without that trainer
_MOST_LAG = 3  # steps, which every journal keeps
_CLAIM_SECONDS = 3.0  # for which a new leader deals no samples, unless every member has said which it holds
OVERDUE = 3  # times its planned length
_FREE_RETRIES = 3  # after which the attempts are spaced out, and the members are told why


def failure_timeout(averaging_expiration: float) -> float:
    """Seconds of silence after which a peer is given up. Being late is cheap, but being given up can fork a run."""
    return max(averaging_expiration, _MIN_FAILURE_TIMEOUT)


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
        *,
        name: str,
        averaging_expiration: float,
        share_out: ShareOut,
        now: float,
        began: float | None = None,
    ) -> None:
        parent = history.head.record
        self.run = run
        self.parent = history.head
        self.leader = leader
        self.phase: Phase = "collecting"
        self.record: Record | None = None
        self.committed_at = now
        self.reputation = Reputation(parent, leader)
        self._quorum = Quorum(parent, leader, self.reputation, now)
        self._slots = self._quorum.slots
        self._leases = Leases(parent)
        self._step = parent.step + 1
        self._epoch = run.epoch
        self._history = history
        self._recent = history.last_records(RECENT_RECORDS)
        self._name = name
        self._names = {member.peer: member.name for member in parent.members}
        self._expiration = averaging_expiration
        self._share_out = share_out
        self._opened = now
        self._began = began or now
        self._claims_deadline = now if leader == parent.leader else now + _CLAIM_SECONDS
        self._catching_up: dict[str, float] = {}  # when each was last heard
        self._parent_digest: str | None = None
        self._is_overdue = False
        self._attempts = 0
        self._retry_at = now
        self._failure: Failure | None = None  # of the last attempt
        # Of the current attempt:
        self._called_at = now  # for offers
        self._counted_on: dict[str, int] = {}
        self._findings: dict[str, Finding] = {}
        self._exchange: Exchange | None = None

    @property
    def attempt(self) -> str:
        return f"{self._name}-{self._attempts}"

    @property
    def members(self) -> Collection[str]:
        return self._slots.keys()

    @property
    def trainers(self) -> int:
        """Those that have called, or were in the last step and are still expected."""
        return len(self._quorum.trainers())

    def heartbeats(self) -> dict[str, Heartbeat]:
        return self._quorum.heartbeats()

    def has_place_for(self, peer: str) -> bool:
        return peer in self._slots or len(self._slots) < self.run.rules.target_group_size

    def silent(self, seconds: float, now: float) -> list[str]:
        return [peer for peer, slot in self._slots.items() if now - slot.heard > seconds and peer != self.leader]

    def has_news_for(self, peer: str, heartbeat: Heartbeat) -> bool:
        known = (heartbeat.attempt, heartbeat.phase, heartbeat.lease, heartbeat.trainers)
        return self.record is not None or known != (self.attempt, self.phase, self._leases.of(peer), self.trainers)

    def is_latest(self, peer: str, heartbeat: Heartbeat) -> bool:
        return peer in self._slots and self._slots[peer].heartbeat is heartbeat

    def hear(self, peer: str, heartbeat: Heartbeat, now: float, name: str | None = None) -> None:
        if heartbeat.leaving:
            return self.lose(peer, now)
        if self._quorum.hear(peer, heartbeat, now):
            self._names[peer] = name
            claims_are_in = now >= self._claims_deadline or all(slot.heartbeat for slot in self._slots.values())
            self._leases.renew(peer, heartbeat, may_deal=claims_are_in)
            self.advance(now)

    def hear_catching_up(self, peer: str, step: int, now: float) -> None:
        """A peer that is catching up has the steps up to `step`."""
        if peer in self._catching_up or (self.parent.record.step - step >= _MOST_LAG and self.has_place_for(peer)):
            self._catching_up[peer] = now

    def held_for(self, now: float) -> list[str]:
        """No link sets the pace of a lone trainer, so its steps can come faster than anyone can fetch them."""
        if not self._catching_up or now > self._opened + LONGEST_HOLD:
            return []
        if len(self._quorum.trainers() - self._catching_up.keys()) > 1:
            return []
        ready = {peer for peer, heartbeat in self.heartbeats().items() if heartbeat.ready}
        horizon = now - failure_timeout(self._expiration)
        return [peer for peer, heard in self._catching_up.items() if heard > horizon and peer not in ready]

    def lose(self, peer: str, now: float) -> None:
        """The member has left, or cannot be reached. Its unread samples go back to be dealt again."""
        self._catching_up.pop(peer, None)
        if peer == self.leader or self.record or peer not in self._slots:
            return
        del self._slots[peer]
        self._leases.release(peer)
        self.advance(now)

    def advance(self, now: float) -> None:
        if self.record:
            return
        ending = self._exchange.judge(self.heartbeats(), now) if self._exchange else None
        if isinstance(ending, Agreed):
            self._commit(ending, now)
        elif ending:
            self._start_over(ending, now)
        if self.phase == "collecting":
            plan = self.parent.record.plan
            self._is_overdue = bool(plan and now - self._opened > OVERDUE * plan.seconds + _ACTIVE_SECONDS)
            self._quorum.find_idle(now - _IDLE_TIMEOUTS * failure_timeout(self._expiration), self._target)
            counted = self._counted()
            if now >= self._retry_at and self._enough(counted.values()) and not self.held_for(now):
                self.phase, self._called_at = "preparing", now
                heartbeats = self.heartbeats()
                prepared = {peer: min(count, heartbeats[peer].prepared) for peer, count in counted.items()}
                self._counted_on = prepared if self._enough(prepared.values()) else counted
        if self.phase == "preparing" and not any(self._has_time(peer, now) for peer in self._awaited()):
            self._close_group(now)

    def round_state_for(self, peer: str, now: float) -> RoundState:
        slot, slots = self._slots[peer], self._slots.values()
        missing = self._target - sum(self._counted().values())
        rate = sum(each.rate for each in slots)
        knows_group = slot.heartbeat and (slot.heartbeat.attempt, slot.heartbeat.phase) == (self.attempt, self.phase)
        return RoundState(
            serial=0,  # the leader numbers it
            attempt=self.attempt,
            phase=self.phase,
            lease=self._leases.of(peer),
            seconds_left=min(max(missing, 0) / rate, 1e9) if rate else None,
            trainers=self.trainers,
            active_trainers=sum(s.trains and now - s.heard < _ACTIVE_SECONDS for s in slots if s.heartbeat),
            rejected=slot.refused,
            counted=self._counted_on.get(peer, 0),
            group=self._exchange.group if self._exchange and not knows_group else (),
            repair_from=slot.repair_from,
            last_failure=self._failure.text if self._failure else None,
            waiting=(self._why_waiting(now) or "")[:400] or None,
        )

    def _why_waiting(self, now: float) -> str | None:
        if now - self._opened < _QUIET_SECONDS:
            return None
        trainers = self._quorum.trainers()
        long_ago = now - failure_timeout(self._expiration)
        if len(trainers) < self._min_trainers:
            return stalls.too_few_trainers(len(trainers), self._min_trainers, full=not self.has_place_for(""))
        if self._failure and self._attempts > _FREE_RETRIES and (peers := self._slots.keys() & self._failure.peers):
            return stalls.keeps_failing(self._failure.kind, self._labels(peers), needed=self._are_needed(peers))
        if self.phase == "preparing":
            return stalls.no_answer(self._labels(self._awaited()), "offer") if self._called_at < long_ago else None
        if self._exchange:
            is_late = self._exchange.first_result_at < long_ago
            return stalls.no_answer(self._labels(self._exchange.unreported), "result") if is_late else None
        if held_for := self.held_for(now):
            return stalls.catching_up(self._labels(held_for))
        diverged = {peer for peer, heartbeat in self.heartbeats().items() if heartbeat.diverged}
        if len(trainers - diverged) < self._min_trainers:
            return stalls.diverged()
        counted = self._counted()
        stuck = trainers - self._quorum.at_work()
        without = {peer for peer in stuck if not counted.get(peer)}
        if stuck == trainers or len(trainers - without) < self._min_trainers:
            return stalls.no_samples(self._labels(without or stuck), needed=stuck != trainers)
        return None

    def _label(self, peer: str) -> str:
        """Many members can hold one invite, so its name comes with the end of the id."""
        return f"{name} ({peer[-6:]})" if (name := self._names.get(peer)) else peer

    def _labels(self, peers: Collection[str]) -> list[str]:
        return [self._label(peer) for peer in peers]

    def _are_needed(self, peers: Collection[str]) -> bool:
        return 0 < len(self._quorum.trainers().difference(peers)) < self._min_trainers

    @property
    def _target(self) -> int:
        """A planned step does not wait for the samples of trainers that have left or slowed down."""
        if self._is_overdue:
            return self.run.at(self._step).rules.batch_or(1)
        return self.run.target_after(self.parent.record)

    @property
    def _min_trainers(self) -> int:
        return self.run.at(self._step).rules.min_trainers

    def _counted(self) -> dict[str, int]:
        return self._quorum.counted(self._min_trainers)

    def _awaited(self) -> list[str]:
        return self._quorum.awaited(self.attempt, self._quorum.barred(self._min_trainers))

    def _enough(self, samples: Collection[int]) -> bool:
        return sum(samples) >= self._target and sum(count > 0 for count in samples) >= self._min_trainers

    def _has_time(self, peer: str, now: float) -> bool:
        """The deadline bounds silence. A trainer that is still encoding its samples is not a straggler."""
        slot = self._slots[peer]
        encoding = slot.heartbeat and slot.heartbeat.samples and now - slot.worked < failure_timeout(self._expiration)
        return now < self._called_at + self._expiration + (LONGEST_HOLD if encoding else 0)

    def _close_group(self, now: float) -> None:
        barred = self._quorum.barred(self._min_trainers)
        missing = self._awaited()
        for peer in missing:
            self._slots[peer].late = self._slots[peer].excused = True
            if now >= self._called_at + self._expiration + LONGEST_HOLD:
                self.reputation.expel(peer, "it never finished its contribution")
                barred.add(peer)
        # Only those that answered the call for offers are known to be there for the exchange.
        present = {
            peer: heartbeat
            for peer, heartbeat in sorted(self.heartbeats().items())
            if peer == self.leader
            or (peer not in barred and (heartbeat.attempt, heartbeat.phase) == (self.attempt, "preparing"))
        }
        offers = {peer: s.offer for peer, s in present.items() if s.offer and s.attempt == self.attempt}
        self._order_repairs(offers)
        sound = [peer for peer in offers if peer not in barred and not self._slots[peer].repair_from]
        works = self._validate({peer: work for peer in sound if (work := offers[peer].work)})
        if self.leader not in present or not self._enough([work.samples for work in works.values()]):
            return self._start_over(self._shortfall(works, missing), now)
        profiles = {peer: heartbeat.profile for peer, heartbeat in present.items()}
        shares = deal_shares(profiles, self.reputation.demoted, self.leader, self._share_out)
        group = tuple(
            Member(
                peer,
                heartbeat.profile.trains,
                heartbeat.profile.dialable,
                works.get(peer),
                rate=heartbeat.rate,
                share=shares[peer],
                late=self._slots[peer].late and peer not in offers,
                demoted=peer in self.reputation.demoted,
                proof=offers[peer].proof if peer in works else None,
                name=self._names.get(peer),
                outlier=self._findings[peer].outlier if peer in works else None,
                bandwidth=heartbeat.profile.bandwidth or 0.0,
            )
            for peer, heartbeat in present.items()
        )
        self.phase = "exchanging"
        self._exchange = Exchange(self.attempt, group, self.leader, self.reputation, self._label, now)

    def _order_repairs(self, offers: dict[str, Offer]) -> None:
        if weights := {peer: offer.weights for peer, offer in offers.items()}:
            reference, drifted = find_drifted(weights, self.leader, exact=self.run.rules.sync == "local")
            self._parent_digest = weights[reference].digest
            for peer in drifted:
                self._slots[peer].repair_from = reference

    def _validate(self, works: dict[str, Work]) -> dict[str, Work]:
        """Returns those that are not refused."""
        past = [
            record
            for record in self._recent[-validation.PAST_STEPS :]
            if record.data == self.run.data_changes(self._step)
        ]
        target = self.run.target_after(self.parent.record)
        own_data = self.run.at(self._step).settings.get("dataset") in (None, OWN_DATA)  # a script's is unknown
        validator = Validator(past, local=self.run.rules.sync == "local", target=target, own_data=own_data)
        self._findings = validator.judge(works, self.reputation.refusals, len(self._quorum.at_work()))
        for peer, finding in self._findings.items():
            if finding.refused:
                self.reputation.refuse(peer, finding.offence or "")
                self._slots[peer].refused = works[peer].number
        return {peer: work for peer, work in works.items() if not self._findings[peer].refused}

    def _shortfall(self, works: dict[str, Work], missing: list[str]) -> Failure:
        """Says why too little was offered, and holds it against those that had reported more."""
        offered = {peer: work.samples for peer, work in works.items()}
        refused = [peer for peer, finding in self._findings.items() if finding.refused]
        drifted = [peer for peer, slot in self._slots.items() if slot.repair_from]
        short = [peer for peer in self._slots if offered.get(peer, 0) < self._counted_on.get(peer, 0)]
        for peer in short:
            self.reputation.note_short_offer(peer)
        causes = [f"{self._label(peer)} made no offer in {self._expiration:g} s" for peer in missing]
        causes += [f"the weights of {self._label(peer)} have drifted" for peer in drifted]
        if not (causes or refused):
            causes.append("a trainer has left, or offered fewer than it had reported")
        samples, trainers = sum(offered.values()), self._min_trainers
        need = f"it has {samples} of {self._target} samples, from {len(works)} of at least {trainers} trainers"
        kinds = [(stalls.REFUSED, refused), (stalls.DRIFTED, drifted), (stalls.NO_OFFER, missing)]
        kinds += [(stalls.REFUSED, list(self.reputation.refusals.keys() & short)), (stalls.SHORT, short)]
        kind, peers = next((each for each in kinds if each[1]), (stalls.SHORT, []))
        return Failure(f"{need}: {', '.join(causes)}" if causes else need, kind, peers)

    def _start_over(self, failure: Failure, now: float) -> None:
        for member in self._exchange.group if self._exchange and failure.kind == stalls.MALFORMED else ():
            if member.work and member.peer in failure.peers:
                self._slots[member.peer].refused = member.work.number
        refused = ((self._label(peer), finding.offence) for peer, finding in self._findings.items() if finding.refused)
        refusals = [f"the work of {label} was left out, since {reason}" for label, reason in refused]
        self._failure = failure._replace(text="; ".join([*refusals, failure.text])[:400])
        self._attempts += 1
        # A fault that lasts must not keep the links busy, nor the trainers from computing.
        self._retry_at = now + min(max(self._attempts - _FREE_RETRIES, 0) / 2, self._expiration)
        self.phase, self._exchange, self._findings = "collecting", None, {}
        self._quorum.start_over(now)

    def _commit(self, agreed: Agreed, now: float) -> None:
        group, result, norm, closed_at = agreed
        parent = self.parent.record
        works = {member.peer: member.work for member in group if member.work}
        unread = self._leases.unread_after({peer: work.positions for peer, work in works.items()})
        offences = self.reputation.offences | {peer: f.offence for peer, f in self._findings.items() if f.offence}
        self.committed_at = now
        record = Record(
            step=self._step,
            parent=self.parent.id,
            leader=self.leader,
            members=tuple(replace(m, lease=spans.common(self._leases.of(m.peer), unread)) for m in group),
            result=result,
            lr_factor=self.run.lr_factor(self._step, self._history),
            total_samples=parent.total_samples + sum(work.samples for work in works.values()),
            unread=unread,
            epoch=self._epoch,
            offences={peer: Offence(self._names.get(peer), why[:400]) for peer, why in offences.items()},
            barred=self.reputation.barred,
            seconds=now - self._began,
            norm=norm,
            parent_digest=self._parent_digest,
            data=self.run.data_changes(self._step),
            gain=gain_for(group, norm, parent.members) if self.run.rules.compression == "sparse" else None,
            offer_seconds=closed_at - self._called_at,
            exchange_seconds=now - closed_at,
            joiners=len(self._catching_up),
        )
        self.record = replace(record, plan=plan_next(self.run, [*self._recent, record]))
