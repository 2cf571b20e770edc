"""Bulk transfers between simulated machines, which share their uplinks and downlinks as TCP would, roughly."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from potluck.testing.simulator.machine import Machine
    from potluck.testing.simulator.world import World

_TICK_SECONDS = (0.05, 0.5)  # for a few flows, and for thousands
_MANY_FLOWS = 1000
_PASSES = 2  # in which what a flow cannot use is shared among the others


@dataclass(eq=False)
class Flow:
    """It is dropped once it is no longer `wanted`, and told how it ends otherwise."""

    source: "Machine"
    target: "Machine"
    size: float
    wanted: Callable[[], bool]
    on_end: Callable[[str | None], None]  # with the cause of a failure
    available: Callable[[], float] = lambda: 1.0  # the share of its bytes that the source has; below 0, never
    timeout: float = math.inf  # of silence
    done: float = 0.0
    is_snapshot: bool = False  # real donors share one among them, so it does not count as sent by this one
    heard_at: float = 0.0
    processes: tuple[object, object] = field(init=False)

    def __post_init__(self) -> None:
        self.processes = self.source.node, self.target.node

    @property
    def share(self) -> float:
        return self.done / self.size


class Links:
    """Moves all flows on in ticks."""

    def __init__(self, world: "World") -> None:
        self._world = world
        self.are_limited = True
        self._flows: list[Flow] = []
        self._moved_at: float | None = None

    def start(self, flow: Flow) -> Flow:
        flow.heard_at = self._world.now
        self._flows.append(flow)
        if self._moved_at is None:
            self._schedule()
        return flow

    def _schedule(self) -> None:
        self._moved_at = self._world.now
        self._world.at(self._world.now + _TICK_SECONDS[len(self._flows) > _MANY_FLOWS], self._tick)

    def _tick(self) -> None:
        now, wants, ended = self._world.now, dict[Flow, float](), dict[Flow, str | None]()
        self._flows = [flow for flow in self._flows if flow.wanted()]
        for flow in self._flows:
            source, target = flow.source, flow.target
            is_open = source.side == target.side and source.frozen_until <= now >= target.frozen_until
            if source.side == target.side and (None in flow.processes or flow.processes != (source.node, target.node)):
                ended[flow] = "the connection closed"
            elif not is_open:
                if now - max(flow.heard_at, target.frozen_until) > flow.timeout:
                    ended[flow] = f"no answer in {flow.timeout:.0f} s"
            elif (available := flow.available()) < 0:
                ended[flow] = "it does not have that"
            else:
                flow.heard_at = now
                if (wanted := available * flow.size - flow.done) > 0:
                    wants[flow] = wanted
        self._move(wants, (now - (self._moved_at or now) or _TICK_SECONDS[0]) if self.are_limited else 1e9)
        ended |= {flow: None for flow in wants if flow.done >= flow.size * (1 - 1e-9)}
        self._flows = [flow for flow in self._flows if flow not in ended]
        self._moved_at = None
        if self._flows:
            self._schedule()
        for flow, failure in ended.items():
            flow.done = flow.done if failure else flow.size
            flow.on_end(failure)

    def _move(self, wants: dict[Flow, float], seconds: float) -> None:
        up = {flow.source: flow.source.habits.uplink * 1e6 / 8 * seconds for flow in wants}
        down = {flow.target: flow.target.habits.downlink * 1e6 / 8 * seconds for flow in wants}
        now = self._world.now
        for _ in range(_PASSES):
            ups, downs = Counter(flow.source for flow in wants), Counter(flow.target for flow in wants)
            each_up = {machine: up[machine] / count for machine, count in ups.items()}
            each_down = {machine: down[machine] / count for machine, count in downs.items()}
            left = {}
            for flow, wanted in wants.items():
                source, target = flow.source, flow.target
                moved = min(wanted, each_up[source], each_down[target])
                flow.done += moved
                up[source] -= moved
                down[target] -= moved
                source.sent_bytes += 0 if flow.is_snapshot else moved
                target.received_bytes += moved
                source.streamed[target.id] = target.streamed[source.id] = target.last_streamed = now
                if moved < wanted:
                    left[flow] = wanted - moved
            wants = {flow: wanted for flow, wanted in left.items() if up[flow.source] > 1 and down[flow.target] > 1}
