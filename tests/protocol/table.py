"""A leader's rounds on a clock that the test turns, and members that tell them things."""

import itertools

from potluck.peer.network.allreduce import share_out
from potluck.peer.protocol.history import History, Step, Work
from potluck.peer.protocol.messages import Fingerprint, Heartbeat, Offer, Outcome, Profile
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
        self._open(leader)

    def _open(self, leader):
        self.round = Round(
            self.run, self.history, leader, name="r", averaging_expiration=15, share_out=share_out, now=self.now
        )

    def say(self, peer, **fields):
        known = {"attempt": self.round.attempt, "phase": self.round.phase, "ready": True, "rate": 10.0} | fields
        profile = self.profiles.get(peer, TRAINER)
        heartbeat = Heartbeat(next(self._serials), 0, self.round.parent.id, profile, 1, **known)
        self.round.hear(peer, heartbeat, self.now, NAMES[peer])

    def offer(self, peer, samples, offset=0.0, positions=(), norm=1.0, weight=1, batches=1):
        work = Work(1, samples, samples * weight, self.losses.get(peer), positions, batches, norm) if samples else None
        self.say(peer, samples=samples, offer=Offer(weights(offset), work))

    def wait(self, seconds):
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
            senders = [each for each in self.group.values() if each.work]
            ordinary = sum(not each.outlier for each in senders)
            products = tuple(cosines.get(m.peer, 0) * m.work.norm * (ordinary - (not m.outlier)) for m in senders)
            for peer in norms:
                self.say(peer, outcome=Outcome(HASH, products=products if peer == A else ()))

    def step(self, norms, cosines=None, weights=None, speeds=None, most_attempts=4):
        """Returns the record of the next step, and opens the round after it."""
        for _ in range(most_attempts):
            self.attempt(norms, cosines, weights, speeds)
            if record := self.round.record:
                self.history.append(Step.open(KEYS[0].sign_value(record)))
                self._open(A)
                return record
        raise AssertionError(self.state.last_failure)

    @property
    def state(self):
        return self.round.round_state_for(A, self.now)

    @property
    def group(self):
        self.say(A, phase="preparing")
        return {member.peer: member for member in self.round.round_state_for(A, 0).group}
