"""What a round holds against its members, so that no one of them can make it fail for ever."""

from collections import Counter
from collections.abc import Mapping

from potluck.peer.protocol.history import Record
from potluck.peer.protocol.messages import Outcome

PARDON_EVERY = 50  # steps after which a member that failed as a reducer is tried again
BAR_STEPS = 10  # for which a peer is kept out of the exchange
_STRIKES_TO_DEMOTE, _STRIKES_TO_BAR = 2, 4


class Reputation:
    def __init__(self, parent: Record, leader: str) -> None:
        self._step, self._leader = parent.step + 1, leader
        self.demoted = {member.peer for member in parent.members if member.demoted and parent.step % PARDON_EVERY}
        self.barred = {peer: until for peer, until in parent.barred.items() if until > self._step}
        self.suspects = set(parent.offences)
        self.offences: dict[str, str] = {}
        self.rejections: Counter[str] = Counter()
        self._strikes: Counter[str] = Counter()

    @property
    def leader_is_unfit(self) -> bool:
        return self._strikes[self._leader] >= _STRIKES_TO_BAR

    def reject(self, peer: str, reason: str) -> None:
        self.offences[peer] = reason
        self.suspects.add(peer)
        self.rejections[peer] += 1

    def bar(self, peer: str, reason: str) -> None:
        self.offences[peer], self.barred[peer] = reason, self._step + BAR_STEPS

    def weigh_failure(self, reporter: str, outcome: Outcome) -> None:
        reason, other = outcome.failure or "", outcome.other
        if other and outcome.fault == "contribution":
            self.bar(other, reason)
        elif other and outcome.fault == "result":
            self.offences[other] = reason
            self.demoted.add(other)
            self._strike(other, reason)
        elif other and outcome.fault == "dialling" and other not in (self._leader, *self.demoted):
            self.demoted.add(other)
        else:  # either end of a broken stream may be at fault, but a leader that all have reached is not
            for peer in {reporter, other} - {self._leader} if other else {reporter}:
                self._strike(peer, reason)

    def weigh_results(self, results: Mapping[str, str]) -> None:
        counts = Counter(results.values())
        usual = max(counts, key=lambda result: (counts[result], result == results[self._leader]))
        for peer, result in results.items():
            if result != usual:
                self._strike(peer, "its result differs from the others'")

    def _strike(self, peer: str, reason: str) -> None:
        self._strikes[peer] += 1
        if self._strikes[peer] >= _STRIKES_TO_DEMOTE:
            self.demoted.add(peer)
        if self._strikes[peer] >= _STRIKES_TO_BAR:
            self.bar(peer, f"the exchange keeps failing with it: {reason}")
