"""One round, as its leader decides it. All its transitions are here.

    collecting --enough samples--> cutting --all offers in, or time up--> exchanging --one result--> committed
         ^-------- too little was offered --------'                           |
         '------------------------ a member failed or was lost ---------------'

Invariants: a round commits at most once; it commits at least target_batch_size samples from at least min_trainers
trainers; every member of the group has reported the same result; no position is leased to two members.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from potluck.peer.protocol import spans, validation
from potluck.peer.protocol.history import History, Member, Offence, Record, Work
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Fingerprint, Heartbeat, Offer, Outcome, Phase, RoundState
from potluck.peer.protocol.reputation import Reputation
from potluck.peer.protocol.spans import Spans

# Unlike processors round a gradient step differently. This is a quarter of bfloat16's own rounding of a weight.
DRIFT_TOLERANCE = 1e-3
_MIN_FAILURE_TIMEOUT = 5.0
_ACTIVE_SECONDS = 3.0
_MOST_LAG, _LONGEST_HOLD = 3, 1200.0  # steps, which every journal keeps; and seconds, for one step
_CLAIM_SECONDS = 3.0  # for which a new leader deals no samples, unless every member has said which it holds


def failure_timeout(averaging_expiration: float) -> float:
    """Seconds of silence after which a peer is given up. Being late is cheap, but being given up can fork a run."""
    return max(averaging_expiration, _MIN_FAILURE_TIMEOUT)


def drift(first: Fingerprint, second: Fingerprint) -> float:
    """An estimate of the distance between two replicas, relative to their size."""
    if first.digest == second.digest:
        return 0.0
    return max(math.dist(first.sketch, second.sketch) / max(min(first.norm, second.norm), 1e-30), 1e-30)


@dataclass
class _Slot:
    heard: float
    heartbeat: Heartbeat | None = None  # None for a member of the last step that has not called yet
    late: bool = False
    excused: bool = False  # neither counted nor waited for, until it shows progress
    repair_from: str | None = None
    rejected: int = 0
    worked: float = -math.inf  # when its encoding last moved on


class Round:
    def __init__(
        self,
        run: Run,
        history: History,
        leader: str,
        *,
        name: str,
        averaging_expiration: float,
        share_out: Callable[[tuple[float, ...]], Sequence[float]],
        now: float,
        began: float | None = None,
    ) -> None:
        parent = history.head
        self.run, self.parent, self.leader = run, parent, leader
        self._step, self._epoch = parent.record.step + 1, run.epoch
        self._recent = history.last_records(validation.RECENT_STEPS)
        self._began, self.committed_at = began or now, now
        self.phase: Phase = "collecting"
        self.record: Record | None = None
        self._name, self._attempts, self._round_states = name, 0, 0
        self._expiration, self._share_out = averaging_expiration, share_out
        self._deadline = math.inf
        self._failures, self._retry_at = 0, now
        self._claims_deadline = now if leader == parent.record.leader else now + _CLAIM_SECONDS
        self._counted_on: dict[str, int] = {}
        self._catching_up: dict[str, float] = {}  # when each was last heard
        self._hold_deadline = now + _LONGEST_HOLD
        self._group: tuple[Member, ...] = ()
        self._last_failure: str | None = None
        self._parent_digest: str | None = None
        members = parent.record.members
        self._slots = {member.peer: _Slot(now, late=member.late) for member in members}
        self._slots.setdefault(leader, _Slot(now))
        self._leases = {member.peer: member.lease for member in members}
        self._rates = {member.peer: member.rate for member in members}
        self._names = {member.peer: member.name for member in members}
        self.reputation = Reputation(parent.record, leader)

    @property
    def attempt(self) -> str:
        return f"{self._name}-{self._attempts}"

    @property
    def trainers(self) -> int:
        """Those that have called, or were in the last step and are still expected."""
        return len(self._trainers())

    def _trainers(self) -> set[str]:
        expected = {member.peer for member in self.parent.record.members if member.trains}
        return {
            p for p, slot in self._slots.items() if (slot.heartbeat.profile.trains if slot.heartbeat else p in expected)
        }

    def _at_work(self) -> set[str]:
        return {peer for peer in self._trainers() if not self._slots[peer].excused}

    def has_place_for(self, peer: str) -> bool:
        return peer in self._slots or len(self._slots) < self.run.rules.target_group_size

    def silent(self, seconds: float, now: float) -> list[str]:
        return [peer for peer, slot in self._slots.items() if now - slot.heard > seconds and peer != self.leader]

    def hear(self, peer: str, heartbeat: Heartbeat, now: float, name: str | None = None) -> None:
        if heartbeat.leaving:
            return self.lose(peer, now)
        slot = self._slots.setdefault(peer, _Slot(now, late=True))
        before = slot.heartbeat
        if before and before.process == heartbeat.process and before.serial >= heartbeat.serial:
            return
        slot.heard, slot.heartbeat, self._names[peer] = now, heartbeat, name
        if before and heartbeat.ticks != before.ticks:
            slot.worked = now
        if not before or heartbeat.offer or (heartbeat.beats, heartbeat.ready) != (before.beats, before.ready):
            slot.excused = False
        if heartbeat.phase is None:  # it has come anew, as it does after a repair
            slot.repair_from = None
        self._rates[peer] = heartbeat.rate
        self._renew_lease(peer, heartbeat, now)
        self.advance(now)

    def hear_catching_up(self, peer: str, step: int, now: float) -> None:
        """A peer that is catching up has the steps up to `step`."""
        if peer in self._catching_up or (self.parent.record.step - step >= _MOST_LAG and self.has_place_for(peer)):
            self._catching_up[peer] = now

    def held_for(self, now: float) -> list[str]:
        """No link sets the pace of a lone trainer, so its steps can come faster than anyone can fetch them."""
        if not self._catching_up or len(self._trainers() - self._catching_up.keys()) > 1 or now > self._hold_deadline:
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
        self._leases.pop(peer, None)
        self._rates.pop(peer, None)
        if self.phase == "exchanging" and any(member.peer == peer for member in self._group):
            self._start_over(f"{peer} was lost during the exchange")
        self.advance(now)

    def advance(self, now: float) -> None:
        if self.record:
            return
        if self.phase == "exchanging":
            self._judge_exchange(now)
            if self.phase != "exchanging":  # a fault that nobody is blamed for must not keep the links busy
                self._failures += 1
                self._retry_at = now + min(max(self._failures - 3, 0) / 2, self._expiration)
        may_cut = self.phase == "collecting" and now >= self._retry_at and not self.held_for(now)
        if may_cut and self._enough(list(self._counted().values())):
            self.phase, self._deadline = "preparing", now + self._expiration
            counted, heartbeats = self._counted(), self.heartbeats()
            prepared = {peer: min(count, heartbeats[peer].prepared) for peer, count in counted.items()}
            self._counted_on = prepared if self._enough(list(prepared.values())) else counted
        if self.phase == "preparing" and not any(self._has_time(peer, now) for peer in self._awaited()):
            self._close_group()

    def _has_time(self, peer: str, now: float) -> bool:
        """The deadline bounds silence. A trainer that is still encoding its samples is not a straggler."""
        slot = self._slots[peer]
        encoding = slot.heartbeat and slot.heartbeat.samples and now - slot.worked < failure_timeout(self._expiration)
        return now < self._deadline + (_LONGEST_HOLD if encoding else 0)

    def round_state_for(self, peer: str, now: float) -> RoundState:
        slot = self._slots[peer]
        missing = self._target - sum(self._counted().values())
        rate = sum(self._rates.values())
        knows_group = slot.heartbeat and (slot.heartbeat.attempt, slot.heartbeat.phase) == (self.attempt, self.phase)
        self._round_states += 1
        return RoundState(
            serial=self._round_states,
            attempt=self.attempt,
            phase=self.phase,
            lease=self._leases.get(peer, ()),
            seconds_left=min(max(missing, 0) / rate, 1e9) if rate else None,
            trainers=self.trainers,
            active_trainers=sum(
                s.profile.trains and now - self._slots[p].heard < _ACTIVE_SECONDS for p, s in self.heartbeats().items()
            ),
            rejected=slot.rejected,
            counted=self._counted_on.get(peer, 0),
            group=() if knows_group else self._group,
            repair_from=slot.repair_from,
            last_failure=self._last_failure,
        )

    def has_news_for(self, peer: str, heartbeat: Heartbeat) -> bool:
        known = (heartbeat.attempt, heartbeat.phase, heartbeat.lease, heartbeat.trainers)
        return self.record is not None or known != (self.attempt, self.phase, self._leases.get(peer, ()), self.trainers)

    def is_latest(self, peer: str, heartbeat: Heartbeat) -> bool:
        return peer in self._slots and self._slots[peer].heartbeat is heartbeat

    @property
    def members(self) -> Collection[str]:
        return self._slots.keys()

    def heartbeats(self) -> dict[str, Heartbeat]:
        return {peer: slot.heartbeat for peer, slot in self._slots.items() if slot.heartbeat}

    @property
    def _target(self) -> int:
        return self.run.at(self._step).target_batch_size

    @property
    def _min_trainers(self) -> int:
        return self.run.at(self._step).rules.min_trainers

    def _barred(self) -> set[str]:
        """A bar lasts for a number of steps, so it is lifted when no step could be made."""
        barred = set(self.reputation.barred)
        if not barred or len(self._at_work() - barred) >= self._min_trainers:
            return barred
        return barred - self._trainers()

    def _counted(self) -> dict[str, int]:
        barred, suspects = self._barred(), self.reputation.suspects
        counts = {
            peer: heartbeat.samples
            for peer, heartbeat in self.heartbeats().items()
            if heartbeat.ready and not (self._slots[peer].excused or self._slots[peer].repair_from or peer in barred)
        }
        # A step is not planned around samples that will probably be left out again.
        doubtful = suspects if any(count for peer, count in counts.items() if peer not in suspects) else ()
        return {peer: min(count, 1) if peer in doubtful else count for peer, count in counts.items()}

    def _enough(self, samples: Sequence[int]) -> bool:
        return sum(samples) >= self._target and sum(count > 0 for count in samples) >= self._min_trainers

    def _awaited(self) -> list[str]:
        barred = self._barred()
        return [
            peer
            for peer, slot in self._slots.items()
            if not (slot.excused or slot.repair_from or peer in barred)
            and (not slot.late or (slot.heartbeat and slot.heartbeat.ready))
            and not (slot.heartbeat and slot.heartbeat.offer and slot.heartbeat.attempt == self.attempt)
        ]

    def _renew_lease(self, peer: str, heartbeat: Heartbeat, now: float) -> None:
        lease = spans.without(self._leases.get(peer, ()), _gaps_of(heartbeat))
        if heartbeat.lease == lease == self._leases.get(peer, ()) and spans.size(lease) >= heartbeat.need:
            return
        gaps = map(_gaps_of, self.heartbeats().values())
        free = spans.without(self.parent.record.unread, spans.union(*self._leases.values(), *gaps))
        # An earlier leader of this round may have dealt it more than the last record shows.
        claimed = spans.common(free, heartbeat.lease)
        lease = spans.union(lease, claimed)
        claims_are_in = now >= self._claims_deadline or len(self.heartbeats()) == len(self._slots)
        if spans.size(lease) < heartbeat.need and claims_are_in:
            lease = spans.union(lease, spans.first(spans.without(free, claimed), heartbeat.need))
        self._leases[peer] = lease

    def _close_group(self) -> None:
        for peer in (missing := self._awaited()):
            self._slots[peer].late = self._slots[peer].excused = True
        barred = self._barred()
        # Only those that answered the call for offers are known to be there for the exchange.
        present = {
            peer: heartbeat
            for peer, heartbeat in sorted(self.heartbeats().items())
            if peer == self.leader
            or (peer not in barred and (heartbeat.attempt, heartbeat.phase) == (self.attempt, "preparing"))
        }
        offers = {peer: s.offer for peer, s in present.items() if s.offer and s.attempt == self.attempt}
        self._find_drifted({peer: offer.weights for peer, offer in offers.items()})
        sound = [peer for peer in offers if peer not in barred and not self._slots[peer].repair_from]
        works = self._screen({peer: work for peer in sound if (work := offers[peer].work)})
        if not self._enough([work.samples for work in works.values()]):
            return self._start_over(self._shortfall(works, missing, offers))
        shares = self._shares(present)
        self._group = tuple(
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
            )
            for peer, heartbeat in present.items()
        )
        self.phase = "exchanging"

    def _shortfall(self, works: dict[str, Work], missing: list[str], offers: dict[str, Offer]) -> str:
        causes = [f"{peer} made no offer in {self._expiration:g} s" for peer in missing]
        for peer in offers.keys() - works.keys():
            if self._slots[peer].repair_from:
                causes.append(f"the weights of {peer} have drifted")
            elif offers[peer].work:
                causes.append(f"the work of {peer} was left out")
        samples, trainers = sum(work.samples for work in works.values()), self._min_trainers
        need = f"it has {samples} of {self._target} samples, from {len(works)} of at least {trainers} trainers"
        return f"{need}: {', '.join(causes) or 'a trainer has left, or offered fewer than it had reported'}"

    def _screen(self, works: dict[str, Work]) -> dict[str, Work]:
        # History moves on only with steps, so a lone trainer whose norm has really risen has to be believed in the end.
        lone = len(works) == 1 and self._at_work() <= works.keys()
        leniency = 2 ** min(self.reputation.rejections[next(iter(works))], 4) if lone else 1
        local = self.run.rules.sync == "local"
        found = validation.objections(works, self._recent, local=local, target=self._target, leniency=leniency)
        for peer, reason in found.items():
            self.reputation.reject(peer, reason)
            self._slots[peer].rejected = works[peer].number
        return {peer: work for peer, work in works.items() if peer not in found}

    def _find_drifted(self, weights: dict[str, Fingerprint]) -> None:
        tolerance = DRIFT_TOLERANCE if self.run.rules.sync == "gradients" else 0.0
        distinct = Counter(weights.values())
        if not distinct:
            return
        support = {a: sum(count for b, count in distinct.items() if drift(a, b) <= tolerance) for a in distinct}
        reference = max(weights, key=lambda peer: (support[weights[peer]], peer == self.leader))
        self._parent_digest = weights[reference].digest
        for peer, fingerprint in weights.items():
            if drift(weights[reference], fingerprint) > tolerance:
                self._slots[peer].repair_from = reference

    def _shares(self, present: dict[str, Heartbeat]) -> dict[str, float]:
        able = {p: s.profile for p, s in present.items() if s.profile.dialable and p not in self.reputation.demoted}
        direct = {peer: profile for peer, profile in able.items() if not profile.relayed}
        willing = {peer: profile for peer, profile in direct.items() if profile.trains or profile.assists}
        for reducers in (willing, direct, able):
            links = tuple(reducers[peer].bandwidth if peer in reducers else 0.0 for peer in present)
            if any(links):
                return dict(zip(present, self._share_out(links), strict=True))
        return {peer: float(peer == self.leader) for peer in present}  # every member has reached the leader

    def _judge_exchange(self, now: float) -> None:
        outcomes: dict[str, Outcome | None] = {}
        for member in self._group:
            heartbeat = self._slots[member.peer].heartbeat
            assert heartbeat is not None
            if heartbeat.phase is None:
                return self._start_over(f"{member.peer} began again during the exchange")
            outcomes[member.peer] = heartbeat.outcome if heartbeat.attempt == self.attempt else None
        for peer, outcome in outcomes.items():
            if outcome and not outcome.result:
                return self._fail(peer, outcome, f"{peer} reports: {outcome.failure}")
        results = {peer: outcome.result for peer, outcome in outcomes.items() if outcome and outcome.result}
        if len(results) < len(outcomes):
            return
        if len(set(results.values())) > 1:
            self.reputation.weigh_results(results)
            return self._start_over("the members received different results")
        measured = [outcome.squares for outcome in outcomes.values() if outcome]
        for index, (peer, work) in enumerate((member.peer, member.work) for member in self._group if member.work):
            if validation.exceeds(sum(abs(squares[index]) for squares in measured if index < len(squares)), work.norm):
                failure = f"the contribution of {peer} is larger than it declared"
                return self._fail(self.leader, Outcome(failure=failure, other=peer, fault="contribution"), failure)
        own = outcomes[self.leader]
        assert own is not None
        self._commit(results[self.leader], own.norm, now)

    def _fail(self, reporter: str, outcome: Outcome, failure: str) -> None:
        other = next((member for member in self._group if member.peer == outcome.other), None)
        self.reputation.weigh_failure(reporter, outcome if other else Outcome(failure=outcome.failure))
        if other and other.work and outcome.fault == "contribution":
            self._slots[other.peer].rejected = other.work.number
        self._start_over(failure)

    def _commit(self, result: str, norm: float, now: float) -> None:
        self.committed_at = now
        works = [member.work for member in self._group if member.work]
        parent = self.parent.record
        workers = {member.peer for member in self._group if member.work}
        gaps = (_gaps_of(heartbeat) for peer, heartbeat in self.heartbeats().items() if peer in workers)
        unread = spans.without(parent.unread, spans.union(*(work.positions for work in works), *gaps))
        self.record = Record(
            step=parent.step + 1,
            parent=self.parent.id,
            leader=self.leader,
            members=tuple(replace(m, lease=self._unread_lease(m.peer, unread)) for m in self._group),
            result=result,
            lr_factor=self.run.lr_factor(parent.step + 1),
            total_samples=parent.total_samples + sum(work.samples for work in works),
            unread=unread,
            epoch=self._epoch,
            offences={
                peer: Offence(self._names.get(peer), why[:400]) for peer, why in self.reputation.offences.items()
            },
            barred=self.reputation.barred,
            seconds=now - self._began,
            norm=norm,
            parent_digest=self._parent_digest,
            data=self.run.data_changes(self._step),
        )

    def _unread_lease(self, peer: str, unread: Spans) -> Spans:
        return spans.common(self._leases.get(peer, ()), unread)

    def _start_over(self, failure: str) -> None:
        self._attempts += 1
        self.phase, self._group, self._last_failure = "collecting", (), failure[:400]


def _gaps_of(heartbeat: Heartbeat) -> Spans:
    """Bounded, so that no member can use the order up."""
    return spans.first(spans.union(heartbeat.gaps), spans.MOST_SKIPPED)
