"""The leader's view of one exchange: what its members have reported, and what follows from that."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from potluck.peer.protocol import stalls, validation
from potluck.peer.protocol.history import Member
from potluck.peer.protocol.messages import Heartbeat, Outcome
from potluck.peer.protocol.reputation import Reputation
from potluck.peer.protocol.stalls import Failure

LONGEST_HOLD = 1200.0  # seconds for which one member that may be making progress can hold up a step
_SLOWEST = 10  # times as long as the first member has taken, on top of that


class Agreed(NamedTuple):
    group: list[Member]  # with each contribution's agreement
    result: str
    norm: float
    began: float


class Exchange:
    """Collects a group's outcomes. It ends in one result that all hold, or in a failure with someone to blame."""

    def __init__(
        self,
        attempt: str,
        group: tuple[Member, ...],
        leader: str,
        reputation: Reputation,
        label: Callable[[str], str],
        now: float,
    ) -> None:
        self.group = group
        self.first_result_at = math.inf
        self._attempt = attempt
        self._leader = leader
        self._reputation = reputation
        self._label = label
        self._began = now
        self._outcomes: dict[str, Outcome] = {}

    @property
    def unreported(self) -> list[str]:
        return [member.peer for member in self.group if member.peer not in self._outcomes]

    def judge(self, heartbeats: Mapping[str, Heartbeat], now: float) -> Agreed | Failure | None:
        """`heartbeats` has the latest of each member that is still there. Returns None while reports are to come."""
        for member in self.group:
            heartbeat = heartbeats.get(member.peer)
            if heartbeat is None or heartbeat.phase is None:
                deed = f"{'began again' if heartbeat else 'was lost'} during the exchange"
                self._reputation.strike(member.peer, f"it {deed}")
                return Failure(f"{self._label(member.peer)} {deed}", stalls.EXCHANGE, [member.peer])
            if heartbeat.outcome and heartbeat.attempt == self._attempt:
                self._outcomes[member.peer] = heartbeat.outcome
        results = {}
        for peer, outcome in self._outcomes.items():
            if not outcome.result:
                return self._fail(peer, outcome, f"{self._label(peer)} reports: {outcome.failure}")
            results[peer] = outcome.result
        if self.unreported:
            return self._check_deadline(now) if results else None
        if len(set(results.values())) > 1:
            odd = self._reputation.weigh_results(results)
            return Failure("the members received different results", stalls.EXCHANGE, odd)
        own = self._outcomes[self._leader]
        group = with_agreement(self.group, [outcome.products for outcome in self._outcomes.values()])
        return self._check_norms() or Agreed(group, results[self._leader], own.norm, self._began)

    def _check_deadline(self, now: float) -> Failure | None:
        """Each member bounds a stall of its own streams, but that does not bound a member that never reports."""
        first = self.first_result_at = min(self.first_result_at, now)
        if now <= first + LONGEST_HOLD + _SLOWEST * (first - self._began):
            return None
        for peer in self.unreported:
            self._reputation.expel(peer, "it never finished the exchange")
        text = f"{', '.join(map(self._label, self.unreported))} never finished the exchange"
        return Failure(text, stalls.EXCHANGE, self.unreported)

    def _check_norms(self) -> Failure | None:
        for index, (sender, work) in enumerate((member.peer, member.work) for member in self.group if member.work):
            found = {peer: abs(o.squares[index]) for peer, o in self._outcomes.items() if index < len(o.squares)}
            if validation.exceeds(sum(found.values()), work.norm):
                text = f"the contribution of {self._label(sender)} is larger than it declared"
                accuser = max(found, key=found.__getitem__)
                return self._fail(accuser, Outcome(failure=text, other=sender, fault="contribution"), text)
        return None

    def _fail(self, reporter: str, outcome: Outcome, text: str) -> Failure:
        other = next((member for member in self.group if member.peer == outcome.other), None)
        self._reputation.weigh_failure(reporter, outcome if other else Outcome(failure=outcome.failure))
        if other and other.work and outcome.fault == "contribution":
            return Failure(text, stalls.MALFORMED, [other.peer])
        ends = {reporter, other.peer if other else reporter}
        return Failure(text, stalls.EXCHANGE, ends - {self._leader} or ends)


def with_agreement(group: Sequence[Member], products: Sequence[Sequence[float]]) -> list[Member]:
    """`products` has a row from each reducer, which is empty if it has measured nothing."""
    senders = [member for member in group if member.work]
    ordinary, measured = sum(not member.outlier for member in senders), {}
    for index, member in enumerate(senders):
        own = [row[index] for row in products if index < len(row)]
        if own and member.work and (others := ordinary - (not member.outlier)):
            cosine = min(max(sum(own) / max(member.work.norm * others, 1e-30), -1.0), 1.0)
            measured[member.peer] = replace(member, agreement=round(cosine, 6))
    return [measured.get(member.peer, member) for member in group]
