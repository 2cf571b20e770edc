"""What a round holds against its members, so that no one of them can make it fail for ever."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from potluck.peer.protocol.assignments import Outcome
from potluck.peer.protocol.history import Record

PARDON_EVERY = 50  # steps after which a member that failed as a reducer is tried again
BAR_STEPS = 10  # for which a peer is kept out of the exchange
_STRIKES_TO_DEMOTE, _STRIKES_TO_BAR = 2, 4
_MOST_SHORT_OFFERS = 2
_MOST_LONE_ACCUSATIONS = 2


class Reputation:
    """Lays each failure of a round at some member's door, and answers with ever stronger measures.

    A suspect's samples are no longer counted on, a demoted member reduces no parts, and a barred one is kept out of the
    exchange. Records carry all three into later rounds, where they lapse.
    """

    def __init__(self, parent: Record, leader: str) -> None:
        self._step = parent.step + 1
        self._leader = leader
        self.demoted = {member.peer for member in parent.members if member.demoted and parent.step % PARDON_EVERY}
        self.barred = {peer: until for peer, until in parent.barred.items() if until > self._step}
        self.suspects = set(parent.offences)
        self.offences: dict[str, str] = {}
        self.refusals: Counter[str] = Counter()
        self._strikes: Counter[str] = Counter()
        self._short_offers: Counter[str] = Counter()
        self._accusations: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by the accused, then the accuser

    @property
    def leader_is_unfit(self) -> bool:
        return self._strikes[self._leader] >= _STRIKES_TO_BAR

    def refuse(self, peer: str, reason: str) -> None:
        self.offences[peer] = reason
        self.suspects.add(peer)
        self.refusals[peer] += 1

    def note_short_offer(self, peer: str) -> None:
        """An attempt has failed because the member offered fewer samples than it had reported."""
        self._short_offers[peer] += 1
        if self._short_offers[peer] >= _MOST_SHORT_OFFERS:
            self.suspects.add(peer)

    def weigh_failure(self, reporter: str, outcome: Outcome) -> str:
        """Returns the member that the exchange should go on without."""
        reason, other = outcome.failure or "", outcome.other
        if not other:
            self.strike(reporter, reason)
            return reporter
        if outcome.fault in ("contribution", "result") and self._accuses_alone(reporter, other):
            self.expel(reporter, "it keeps finding faults that nobody else does")
            return reporter
        if outcome.fault == "contribution":
            self._bar(other, reason)
        elif outcome.fault == "dialling" and other not in self.demoted:
            self.demoted.add(other)
        else:
            if outcome.fault == "result":
                self.offences[other] = reason
                self.demoted.add(other)
            self.strike(other, reason)
        return other

    def _accuses_alone(self, reporter: str, other: str) -> bool:
        self._accusations[other][reporter] += 1
        alone = sum(accusers[reporter] for accusers in self._accusations.values() if accusers.keys() == {reporter})
        return reporter != self._leader and alone > _MOST_LONE_ACCUSATIONS

    def weigh_results(self, results: Mapping[str, str]) -> list[str]:
        """Returns the members whose result differs from the usual one."""
        counts = Counter(results.values())
        usual = max(counts, key=lambda result: (counts[result], result == results[self._leader]))
        odd = [peer for peer, result in results.items() if result != usual]
        for peer in odd:
            self.strike(peer, "its result differs from the others'")
        return odd

    def strike(self, peer: str, reason: str) -> None:
        self._strikes[peer] += 1
        if self._strikes[peer] >= _STRIKES_TO_DEMOTE:
            self.demoted.add(peer)
        if self._strikes[peer] >= _STRIKES_TO_BAR:
            self._bar(peer, f"the exchange keeps failing with it: {reason}")

    def expel(self, peer: str, reason: str) -> None:
        """Bars the member at once, for a fault that has already cost as much as all its strikes would."""
        self._strikes[peer] = _STRIKES_TO_BAR
        self.demoted.add(peer)
        self._bar(peer, reason)

    def _bar(self, peer: str, reason: str) -> None:
        self.offences[peer] = reason
        self.barred[peer] = self._step + BAR_STEPS
