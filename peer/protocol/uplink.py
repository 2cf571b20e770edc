"""Measures a peer's uplink, and keeps the figure current.

An exchange's own traffic shows little: buffers hide when its bytes leave, and a reducer sends no faster than its
slowest sender feeds it. So a peer sends bursts of padding to several members at once, between exchanges, and each says
when its part arrived. The bursts grow until they fill the link for a moment. Only the peer that measures sends any.

The figure is a lower bound, since the receivers' downlinks limit it too. So do they limit a reducer.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

from msgspec.structs import replace

from potluck.peer.errors import UnreachableError
from potluck.peer.protocol.effects import Call
from potluck.peer.protocol.history import Finite
from potluck.peer.protocol.messages import MOST_PADDING, Padding, Phase
from potluck.peer.protocol.scheduler import Procedure
from potluck.peer.protocol.state import NodeState

_FIRST_BURST, MOST_BURST = 2**13, 2**23  # bytes, to all receivers together
_GROWTH = 4
_BURST_SECONDS, _LONGEST_BURST = 0.25, 1.0  # that a burst should last, by the round trip
_ANSWER_SECONDS, _PROBE_SECONDS = 3.0, 6.0
_MOST_BURSTS = 12
_COUNTED = 0.8  # of a burst's bytes must have arrived. The first pass on a shaper's credit, and the last may be resent
_FEWEST_RECEIVERS, _MOST_RECEIVERS = 4, 32

_CHANGE = 1.3  # a smaller factor is taken for noise
_SHORTEST_PAUSE, _USUAL_PAUSE, _PAUSE_PER_MEMBER = 2.0, 300.0, 30.0
_PROBES_IN_A_ROW, _PROBES_PER_PAUSE = 8, 3  # so that a link that never holds still is not probed without end
_EXCHANGE_CHANGE, _EXCHANGE_NOISE = 1.5, 0.25  # a factor, and seconds


def _differ(first: float, second: float, factor: float) -> bool:
    return max(first, second) > factor * min(first, second)


def _pause(members: int) -> float:
    """A probe can hold a round up, so each member of a larger swarm probes less often."""
    return max(_USUAL_PAUSE, _PAUSE_PER_MEMBER * members)


def burst_rate(arrivals: Collection[tuple[float, int]]) -> float:
    """Mbit/s, from the seconds after which each part of a burst had arrived, and its bytes."""
    times, sizes = zip(*sorted(arrivals), strict=True)
    arrived = zip(times, accumulate(sizes), strict=True)
    return float(max(8e-6 * size / seconds for seconds, size in arrived if size >= _COUNTED * sum(sizes)))


class Estimate:
    """Turns probes into a figure that changes only when the link does, and says when the next probe is due.

    Other traffic can only lower a probe, so the figure is the higher of the last two, as in BBR's max filter.
    """

    def __init__(self) -> None:
        self.figure: float | None = None
        self._rates: deque[float] = deque(maxlen=2)
        self._probed_at = self._paid_at = -math.inf  # the second is when the probes so far are within the budget
        self._in_doubt = True
        self._last_exchange = self._usual_exchange = 0.0  # seconds. The usual one is the last before a probe

    def add(self, rate: float | None, now: float, members: int) -> None:
        """None stands for a probe that found nothing."""
        before = self.figure
        if rate:
            self._in_doubt = before is None or _differ(rate, before, _CHANGE)
            self._rates.append(rate)
            if before is None or _differ(max(self._rates), before, _CHANGE):
                self.figure = float(f"{max(self._rates):.2g}")
        self._probed_at, self._usual_exchange = now, self._last_exchange
        self._paid_at = max(self._paid_at, now) + _pause(members) / _PROBES_PER_PAUSE

    def hear_exchange(self, seconds: float) -> None:
        """A change in a link that matters changes how long exchanges take."""
        self._last_exchange, self._usual_exchange = seconds, self._usual_exchange or seconds
        self._in_doubt |= _differ(seconds + _EXCHANGE_NOISE, self._usual_exchange + _EXCHANGE_NOISE, _EXCHANGE_CHANGE)

    def due_at(self, members: int) -> float:
        pause = _pause(members)
        affordable_at = self._paid_at - (_PROBES_IN_A_ROW - 1) * pause / _PROBES_PER_PAUSE
        return max(self._probed_at + (_SHORTEST_PAUSE if self._in_doubt else pause), affordable_at)


class _Receiver:
    """The way to one member, during one probe."""

    def __init__(self, state: NodeState, peer: str) -> None:
        self._state = state
        self._peer = peer
        self._offset = math.inf  # its clock less ours, plus the way there while that is empty
        self.round_trip = math.inf
        self.size = 0  # of its part of the next burst

    def send(self, size: int) -> Procedure[float | None]:
        """Returns the seconds that the bytes have spent in queues. The answer's own way back does not count."""
        sent = self._state.now
        try:
            arrived: float = yield Call(self._peer, Padding(bytes(size)), Finite, _PROBE_SECONDS)
        except UnreachableError:
            return None
        waited = max(self._state.now - sent, 1e-4)
        self._offset, self.round_trip = min(self._offset, arrived - sent), min(self.round_trip, waited)
        # Our own clock bounds what a wrong one can make us believe, and send.
        return min(max(arrived - sent - self._offset, waited / _GROWTH), waited)

    def pieces(self) -> list[int]:
        return [min(self.size - start, MOST_PADDING) for start in range(0, self.size, MOST_PADDING)] or [0]

    def resize(self, seconds: float, most: int) -> None:
        """Aims at a burst that outlasts TCP's slow start."""
        aim = min(max(_BURST_SECONDS, 3 * self.round_trip), _LONGEST_BURST)
        self.size = int(min(self.size * min(max(aim / seconds, 1), _GROWTH), most))


class UplinkMeter:
    """Keeps the bandwidth in this peer's Profile up to date, unless the user has stated one.

    A probe lasts for about a second. It sends under 32 MiB, and on a thin link a few times 8 KiB.
    """

    def __init__(
        self, state: NodeState, others: Callable[[], Collection[str]], phase: Callable[[], Phase | None]
    ) -> None:
        self._state = state
        self._others = others  # that may be sent to
        self._phase = phase  # of its round, if it is in one
        self._estimate = Estimate()

    def run(self) -> Procedure[None]:
        state, estimate = self._state, self._estimate
        while True:
            yield from state.scheduler.until(self._is_due)
            others = list(self._others())
            # A fast link is filled only by many slower ones, and a thin one cannot afford many calls.
            count = min(max(int(estimate.figure or 0), _FEWEST_RECEIVERS), _MOST_RECEIVERS, len(others))
            # With overlap, one exchange can follow another with no gap.
            state.offer_after = state.now + min(_PROBE_SECONDS, state.args.averaging_expiration / 2)
            rate = yield from self._probe([_Receiver(state, peer) for peer in state.random.sample(others, count)])
            state.offer_after = -math.inf
            estimate.add(rate, state.now, self._members)
            if estimate.figure != state.profile.bandwidth:
                state.profile = replace(state.profile, bandwidth=estimate.figure)
                state.notice("bandwidth", None, mbits=estimate.figure)
            state.trace(f"has probed its uplink: {f'{rate:.3g} Mbit/s' if rate else 'no result'}")

    @property
    def _members(self) -> int:
        return len(self._state.history.head.record.members)

    def _is_due(self) -> bool:
        state = self._state
        if state.exchange_seconds is not None:
            self._estimate.hear_exchange(state.exchange_seconds)
            state.exchange_seconds = None
        if self._phase() != "collecting":  # or one probe after another could hold an offer past its deadline
            return False
        return state.scheduler.reached(self._estimate.due_at(self._members)) and bool(self._others())

    def _is_quiet(self) -> bool:
        return self._phase() in ("collecting", "preparing")

    def _probe(self, receivers: list[_Receiver]) -> Procedure[float | None]:
        """Ends after two bursts that could not usefully be larger, since a busy machine can delay any one."""
        deadline, rates = self._state.now + _PROBE_SECONDS, list[float]()
        for _ in range(2):  # the first call may have to dial
            receivers = list((yield from self._burst(receivers)))
        for receiver in receivers:
            receiver.size = _FIRST_BURST // len(receivers)
        sent = 0
        for _ in range(_MOST_BURSTS):
            size = sum(receiver.size for receiver in receivers)
            if len(rates) == 2 or self._state.now > deadline or (sent := sent + size) > 4 * MOST_BURST:
                break
            if not (arrivals := (yield from self._burst(receivers))):
                break
            receivers = list(arrivals)
            for receiver, pieces in arrivals.items():
                receiver.resize(max(pieces)[0], MOST_BURST // len(receivers))
            pieces = [piece for each in arrivals.values() for piece in each]
            if sum(receiver.size for receiver in receivers) < 2 * sum(size for _, size in pieces):
                rates.append(burst_rate(pieces))
        return max(rates, default=None)

    def _burst(self, receivers: Sequence[_Receiver]) -> Procedure[dict[_Receiver, list[tuple[float, int]]]]:
        """The arrivals at those that have received all of their part in time. An exchange voids them all."""
        scheduler = self._state.scheduler
        calls = {each: [(scheduler.spawn(each.send(size)), size) for size in each.pieces()] for each in receivers}
        tasks = [task for pieces in calls.values() for task, _ in pieces]
        yield from scheduler.until(lambda: all(task.done for task in tasks) or not self._is_quiet(), _ANSWER_SECONDS)
        arrivals = {
            receiver: arrived
            for receiver, pieces in calls.items()
            if len(arrived := [(task.result, size) for task, size in pieces if task.done and task.result])
            == len(pieces)
        }
        scheduler.cancel(*tasks)
        return arrivals if self._is_quiet() else {}
