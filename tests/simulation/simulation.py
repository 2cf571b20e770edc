"""Whole runs on a virtual clock. The decisions are Potluck's own; the peers that act on them and their links are not.

Each second, every peer computes, and calls its leader over a link that delays, reorders and loses messages.
"""

import itertools
import random

from potluck.peer.protocol import spans
from potluck.peer.protocol.election import elect, rank
from potluck.peer.protocol.forks import Claim, choose
from potluck.peer.protocol.history import History, Member, Proof, Record, Step, Work
from potluck.peer.protocol.messages import Fingerprint, Heartbeat, Offer, Outcome, Profile, Status
from potluck.peer.protocol.round import Round, failure_timeout
from potluck.peer.protocol.signing import Key, digest
from potluck.testing.runs import HASH, make_run

KEYS = [Key.from_seed(number.to_bytes(32)) for number in range(100)]
WEIGHTS = Fingerprint(HASH, (0.0,) * 16, 1.0)
EXPIRATION = 8
serials = itertools.count(1)


def copy_of(history):
    return History(history._ids, history._recent, history._last_worked, history.credit)


class Peer:
    def __init__(self, world, key, profile, speed):
        self.world, self.key, self.id, self.profile, self.speed = world, key, key.peer_id, profile, speed
        self.history, self.side, self.frozen_until = None, 0, 0
        self.start()

    def start(self):
        """A process begins with nothing but the history on its disk."""
        self.alive, self.started, self.has_committed = True, next(serials), False
        self.unsent, self.cuts, self.lease, self.held, self.active_trainers = [], {}, (), None, 0
        self.follow(None)

    def follow(self, leader):
        self.leader, self.round, self.round_state, self.offer, self.outcome = leader, None, None, None, None
        self.heard = self.world.now
        if leader == self.id:
            self.round = Round(
                self.world.run,
                self.history,
                self.id,
                name=str(next(serials)),
                averaging_expiration=EXPIRATION,
                share_out=lambda links: [link / sum(links) for link in links],
                now=self.world.now,
            )

    def status(self):
        return Status(self.profile, self.history.step, self.history.head.id, True, self.leader)

    def adopt(self, step):
        if work := step.record.works.get(self.id):
            counted = self.cuts.get(work.number, self.unsent)
            self.unsent = [batch for batch in self.unsent if batch not in counted]
        self.history.append(step)
        self.cuts, self.held = {}, None

    def look_at(self, others):
        """Returns whether it moved to another's history."""
        claims = []
        for other in others:
            if not self.history.holds(other.history.step, other.history.head.id):
                shared = min(self.history.step, other.history.step)
                while self.history.id_at(shared) != other.history.id_at(shared):
                    shared -= 1
                evidence = other.history.evidence_since(shared)
                claims.append(Claim.examine(self.history, other.id, other.history.step, shared, evidence, self.held))
        lead = choose(self.history, claims, self.active_trainers if self.has_committed else 0)
        if lead and lead.forks:
            self.world.check_switch(self.history, self.world.peers[lead.peer].history)
            self.history, self.unsent, self.cuts = copy_of(self.world.peers[lead.peer].history), [], {}
        elif lead:
            for number in range(self.history.step + 1, lead.step + 1):
                self.adopt(self.world.steps[self.world.peers[lead.peer].history.id_at(number)])
        if lead:
            self.follow(None)
        return bool(lead)

    def act(self):
        world, now = self.world, self.world.now
        if self.leader is None:
            others = world.in_reach(self)
            self.active_trainers = sum(
                p.profile.trains and p.history.head is self.history.head for p in [self, *others]
            )
            self.look_at(others)
            self.follow(elect(self.history.head, self.id, {peer.id: peer.status() for peer in [self, *others]}))
            return
        if world.random.random() < 0.2:
            others = world.in_reach(self)
            others = world.random.sample(others, min(len(others), 4))
            if self.look_at(others) or (self.round and any(map(self.is_outranked_by, others))):
                return self.follow(None)
        if self.round:
            for peer in self.round.silent(2, now):
                if not world.peers[peer].alive:
                    self.round.lose(peer, now)
            for peer in self.round.silent(failure_timeout(EXPIRATION), now):
                self.round.lose(peer, now)
            self.round.advance(now)
        if not world.peers[self.leader].alive or now - self.heard > failure_timeout(EXPIRATION):
            return self.follow(None)
        self.compute()
        self.exchange()
        world.send(self, world.peers[self.leader], world.peers[self.leader].hear, self, self.heartbeat())

    def is_outranked_by(self, other):
        head = self.history.head
        senior = rank(head, other.id, other.profile.trains) < rank(head, self.id, self.profile.trains)
        rival = other.history.head is head and other.profile.dialable
        return rival and (not self.profile.dialable or (other.leader == other.id and senior))

    def compute(self):
        if self.profile.trains and len(self.unsent) < self.world.target and self.world.random.random() < self.speed:
            free = spans.without(spans.common(self.lease, self.history.head.record.unread), self.positions(self.unsent))
            if free:
                self.unsent.append((next(serials), free[0][0]))

    def positions(self, batches):
        return spans.of(position for _, position in batches)

    def exchange(self):
        if not (self.round_state and self.group and self.outcome is None and self.round_state.phase == "exchanging"):
            return
        reducers = [self.world.peers[member.peer] for member in self.group if member.share]
        members = [self.world.peers[member.peer] for member in self.group]
        if not all(member.alive for member in members):
            self.outcome = Outcome(failure="a stream closed")
        elif all(self.world.connected(reducer, member) for reducer in reducers[:2] for member in [self, *members]):
            self.held = digest(repr([(m.peer, m.work.number) for m in self.group if m.work]).encode())
            self.outcome = Outcome(result=self.held)
            self.world.received.add((self.id, self.held))

    def heartbeat(self):
        round_state = self.round_state
        return Heartbeat(
            next(serials),
            self.history.step,
            self.history.head.id,
            self.profile,
            1,
            started=self.started,
            ready=True,
            samples=len(self.unsent),
            beats=int(self.world.now),
            need=(len(self.unsent) + 3) * self.profile.trains,
            lease=self.lease,
            attempt=round_state.attempt if round_state else "",
            phase=round_state.phase if round_state else None,
            offer=self.offer,
            outcome=self.outcome,
        )

    def hear(self, caller, heartbeat):
        world, round, answer = self.world, self.round, self.history.after(heartbeat.parent)
        if round and round.parent.id == heartbeat.parent:
            round.hear(caller.id, heartbeat, world.now)
            if round.record:
                answer = world.commit(self, round.record)
                self.receive(self, heartbeat, answer)
            else:
                answer = round.round_state_for(caller.id, world.now)
        world.send(self, caller, caller.receive, self, heartbeat, answer)

    def receive(self, leader, asked, answer):
        if (self.leader, self.history.head.id) != (leader.id, asked.parent):
            return
        self.heard = self.world.now
        if answer is None:
            return self.follow(None)
        if isinstance(answer, Step):
            self.adopt(answer)
            self.has_committed = True
            return self.follow(leader.id if leader.profile.dialable else None)
        before = self.round_state
        if before and before.serial >= answer.serial and before.attempt.split("-")[0] == answer.attempt.split("-")[0]:
            return
        if not before or before.attempt != answer.attempt:
            self.offer, self.outcome, self.group = None, None, ()
        self.round_state, self.lease, self.active_trainers = answer, answer.lease, answer.active_trainers
        self.group = self.group or [m for m in answer.group if any(m.peer == self.id for m in answer.group)]
        if answer.phase == "preparing" and self.offer is None:
            number, count, work = next(serials), len(self.unsent), None
            if count:
                self.cuts[number] = self.world.batches[number] = list(self.unsent)
                work = Work(number, count, count, None, self.positions(self.unsent), count, 1.0)
            self.offer = Offer(WEIGHTS, work, work and Proof.by(self.key, self.history.step + 1, self.history.head.id))


class World:
    def __init__(self, seed, size):
        self.random, self.now, self.target = random.Random(seed), 0, 2 * size
        self.run = make_run(target_batch_size=self.target, sync="local")
        self.peers, self.steps, self.batches, self.counted = {}, {}, {}, {}
        self.received, self.in_flight, self.switches = set(), [], 0
        for number, key in enumerate(KEYS[:size]):
            trains, dialable = number > 0 or seed % 2, number < 2 or self.random.random() < 0.6
            speed = 0 if number == 2 and seed % 5 == 0 else self.random.uniform(0.3, 1)  # some have a hung loop
            self.peers[key.peer_id] = Peer(self, key, Profile(bool(trains), dialable, True, 100), speed)
        members = tuple(Member(peer.id, peer.profile.trains, peer.profile.dialable) for peer in self.peers.values())
        founding = Step.open(
            KEYS[0].sign_value(Record(0, HASH, KEYS[0].peer_id, members, HASH, 0, 0, spans.EVERYTHING))
        )
        self.counted[founding.id] = frozenset()
        for peer in self.peers.values():
            peer.history = History.starting_with(founding)

    def connected(self, a, b):
        awake = all(peer.alive and peer.frozen_until <= self.now for peer in (a, b))
        return awake and a.side == b.side and (a is b or a.profile.dialable or b.profile.dialable)

    def in_reach(self, peer):
        return [other for other in self.peers.values() if other is not peer and self.connected(peer, other)][:32]

    def send(self, sender, receiver, deliver, *arguments):
        if self.connected(sender, receiver) and self.random.random() > 0.01:
            delay = self.random.choice([0] * 8 + [1, 2]) if sender is not receiver else 0
            self.in_flight.append((self.now + delay, receiver, receiver.started, deliver, arguments))

    def commit(self, leader, record):
        step = Step.open(leader.key.sign_value(record))
        assert record.samples >= self.target, "a step was short of samples"
        assert all((member.peer, record.result) in self.received for member in record.members), "not whole"
        leases = [member.lease for member in record.members]
        assert spans.size(spans.union(*leases)) == sum(map(spans.size, leases)), "a position is leased twice"
        batches = {batch for work in record.works.values() for batch in self.batches[work.number]}
        assert not batches & self.counted[record.parent], "work was counted twice"
        self.steps[step.id], self.counted[step.id] = step, self.counted[record.parent] | batches
        return step

    def check_switch(self, old, new):
        self.switches += 1
        shared = max(step for step in range(min(old.step, new.step) + 1) if old.id_at(step) == new.id_at(step))
        assert new.trainers_since(shared + 1) >= old.trainers_since(shared + 1), "fewer trainers erased more"

    def tick(self):
        self.now += 1
        for peer in self.random.sample(list(self.peers.values()), len(self.peers)):
            if self.connected(peer, peer):
                peer.act()
        for _ in ("calls", "answers"):
            due = [message for message in self.in_flight if message[0] <= self.now]
            self.in_flight = [message for message in self.in_flight if message[0] > self.now]
            for _, receiver, started, deliver, arguments in due:
                if self.connected(receiver, receiver) and receiver.started == started:
                    deliver(*arguments)

    def make_trouble(self):
        peers, kind = list(self.peers.values()), self.random.choice(["crash", "crash", "freeze", "partition"])
        leaders = [peer for peer in peers if peer.round]
        victim = self.random.choice(leaders if leaders and self.random.random() < 0.5 else peers)
        if kind == "crash" and victim.alive:
            victim.alive = False
        elif kind == "crash":
            victim.start()
        elif kind == "freeze":
            victim.frozen_until = self.now + self.random.randint(2, 15)
        else:
            for peer in peers:
                peer.side = self.random.randint(0, 1)

    def mend(self):
        for peer in self.peers.values():
            peer.side = peer.frozen_until = 0
            if not peer.alive:
                peer.start()

    def run_until_one_new_step(self, most_seconds):
        """Returns the seconds until all peers stand together on a step that did not exist before."""
        old, began = set(self.counted), self.now
        while True:
            self.tick()
            heads = {peer.history.head.id for peer in self.peers.values()}
            if len(heads) == 1 and not heads & old:
                return self.now - began
            assert self.now - began < most_seconds, f"no agreement: {[p.history.step for p in self.peers.values()]}"
