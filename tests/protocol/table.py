"""A leader's rounds on a clock that the test turns, and members that tell them things."""

import itertools
import math
from types import SimpleNamespace

from potluck.peer.network.allreduce import share_out
from potluck.peer.protocol.assignments import WHOLE, Measured, Outcome, peer_at, ranges_of
from potluck.peer.protocol.history import History, Step, Work
from potluck.peer.protocol.messages import Fingerprint, Heartbeat, Offer, Profile
from potluck.peer.protocol.round import Round
from potluck.testing.runs import HASH, KEYS, A, B, C, D, E, make_run, make_step, member

NAMES = {A: "ada", B: "bob", C: "cy", D: "dee", E: "eve"}
TRAINER, CLIENT = Profile(True, True, False, 100), Profile(True, False, False, 100)


def weights(offset=0.0):
    return Fingerprint(f"{int(offset * 1e9):064x}", (offset,) + (0.0,) * 15, 1.0)


class Table:
    """A round, and members that tell it things."""

    def __init__(self, profiles=None, leader=A, worked=None, **rules):
        self.profiles = profiles or dict.fromkeys((A, B, C), TRAINER)
        self.losses = {}
        self.now, self._serials = 0.0, itertools.count()
        parent = make_step(*map(member, self.profiles), *filter(None, [worked]))
        self.run, self.history = make_run(**rules), History.starting_with(parent)
        self.open(leader)

    def open(self, leader):
        env = SimpleNamespace(share_out=share_out, part_count=lambda: 13, streamed_with=lambda _: -math.inf)
        waits = {"averaging_expiration": 15, "averaging_timeout": 120}
        self.round, self._said = Round(self.run, self.history, leader, env, name="r", now=self.now, **waits), {}

    def say(self, peer, **fields):
        known = {"attempt": self.round.attempt, "phase": self.round.phase, "ready": True, "rate": 10.0}
        self._said[peer] = known = known | {"revision": self.round.news[2]} | fields
        profile = self.profiles.get(peer, TRAINER)
        heartbeat = Heartbeat(next(self._serials), 0, self.round.parent.id, profile, 1, **known)
        self.round.hear(peer, heartbeat, self.now, NAMES[peer])

    def offer(self, peer, samples, offset=0.0, positions=(), norm=1.0, weight=1, batches=1):
        work = Work(1, samples, samples * weight, self.losses.get(peer), positions, batches, norm) if samples else None
        self.say(peer, samples=samples, offer=Offer(weights(offset), work))

    def wait(self, seconds, talking=()):
        """Those that are `talking` repeat their last heartbeat every half second."""
        for _ in range(round(2 * seconds) if talking else 0):
            self.now, seconds = self.now + 0.5, 0
            for peer in talking:
                self.say(peer, **self._said[peer])
        self.now += seconds
        self.round.advance(self.now)

    def start_exchange(self, samples=5):
        for peer, profile in self.profiles.items():
            self.say(peer, samples=samples * profile.trains)
        for peer, profile in self.profiles.items():
            self.offer(peer, samples * profile.trains)
        return self

    def attempt(self, norms, cosines=None, weights=None, speeds=None):
        """One attempt, in which each of these trainers offers a whole step's samples and reports a result."""
        samples, cosines, weights = self.run.target_after(self.round.parent.record), cosines or {}, weights or {}
        for peer in norms:
            self.say(peer, samples=samples)
        while self.round.phase == "collecting":
            assert self.now < 1e5
            self.wait(0.5)
        for peer in norms:
            self.say(peer, samples=samples)
        for peer, norm in norms.items():
            speed = (speeds or {}).get(peer, 1)
            self.offer(peer, samples * speed, norm=norm, weight=weights.get(peer, 1), batches=speed)
        if self.round.phase == "exchanging":
            senders = list(self.senders.values())
            ordinary = sum(not each.outlier for each in senders)
            cosines = {peer: cosines.get(peer, 0) for peer in self.senders}
            products = (
                c * m.norm * (ordinary - (not m.outlier)) for c, m in zip(cosines.values(), senders, strict=True)
            )
            self.upload().finish(norms, products=tuple(products))

    def upload(self, **shares):
        """Each reducer reports all contributions as whole, but for those of these names."""
        arrived = bytes(int(WHOLE * shares.get(NAMES[peer], 1)) for peer in self.senders)
        for reducer in self.shares:
            self.say(reducer, arrived=arrived, revision=self._revision)
        return self

    def finish(self, peers=None, products=(), **fields):
        """These members, or all, report the result."""
        first, arrived = next(iter(self.shares)), bytes([WHOLE] * len(self.senders))
        known = {
            "attempt": self.round.attempt,
            "revision": self._revision,
            "arrived": arrived,
            "outcome": Outcome(HASH),
        }
        for peer in peers or [*self.round.members]:
            self.say(peer, **known | {"measured": Measured((), products if peer == first else ())} | fields)
        return self.round.record

    def step(self, norms, cosines=None, weights=None, speeds=None, most_attempts=4):
        """Returns the record of the next step, and opens the round after it."""
        for _ in range(most_attempts):
            self.attempt(norms, cosines, weights, speeds)
            if record := self.round.record:
                self.history.append(Step.open(KEYS[0].sign_value(record)))
                self.open(A)
                return record
        raise AssertionError(self.state.last_failure)

    @property
    def state(self):
        return self.round.round_state_for(A, self.now)

    @property
    def _assignment(self):
        assignment = self.round._exchange.dispatch.assignment_for(self.round.leader)
        self._revision = assignment.revision
        return assignment

    @property
    def senders(self):
        return {peer_at(each.place, self.round.parent.record): each for each in self._assignment.senders}

    @property
    def shares(self):
        """Of each reducer."""
        stripes, shares = self._assignment.stripes, {}
        for parts, stripe in zip(ranges_of(stripes), stripes, strict=True):
            reducer = peer_at(stripe.reducer, self.round.parent.record)
            shares[reducer] = shares.get(reducer, 0) + len(parts) / stripes[-1].stop
        return shares
