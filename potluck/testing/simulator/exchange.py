"""A stand-in for a peer's all-reduce. Its parts have sizes but no values, and a result is a hash of who is in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from potluck.peer.errors import UnreachableError
from potluck.peer.protocol import effects
from potluck.peer.protocol.assignments import WHOLE, Measured, Outcome
from potluck.peer.protocol.layouts import bits_of
from potluck.peer.protocol.signing import digest
from potluck.peer.protocol.state import NodeState
from potluck.testing.simulator.links import Flow

if TYPE_CHECKING:
    from potluck.testing.simulator.machine import Machine

_LOOK_SECONDS = 0.05


@dataclass(frozen=True)
class Payload(list[bytes]):
    """What a replica offers in place of its parts."""

    portion: float = 1.0


class Revision:
    """How much of each stretch of a result a machine has."""

    def __init__(self, assigned: effects.Assigned) -> None:
        self.assigned = assigned
        self.key = assigned.attempt, assigned.assignment.revision
        self.progress: dict[int, Callable[[], float]] = {}  # by part

    def share_of(self, parts: Sequence[int]) -> float:
        first, last = self.progress.get(parts[0]), self.progress.get(parts[-1])
        return (first() if first is last else min(first(), last())) if first and last else 0.0


class Exchange:
    """One machine's side. A relay is taken to have as much of each part as it has of the stream."""

    def __init__(self, machine: "Machine") -> None:
        self._machine = machine
        self._world = machine.world
        self.current: Revision | None = None
        self._committed: Revision | None = None
        self._ended: set[str] = set()
        self._uploads: dict[tuple[str, str], list[tuple[Sequence[int], Flow]]] = {}  # by attempt and sender

    def assign(self, assigned: effects.Assigned, state: NodeState) -> None:
        self.current = Revision(assigned)
        self._ended.discard(assigned.attempt)
        senders = assigned.assignment.selected or 2
        bits = bits_of(state.run.rules, state.history.head.record.layout, senders)
        self._part_bytes = [max(state.run.parameters * each / 8 / self._world.parts, 1.0) for each in bits]

    def end(self, *, committed: bool) -> None:
        if revision := self.current:
            self._ended.add(revision.key[0])
            self._committed = revision if committed else self._committed
            self.current, self._uploads = (
                None,
                {key: each for key, each in self._uploads.items() if key[0] not in self._ended},
            )

    def is_at(self, revision: int) -> bool:
        return self.current is not None and self.current.key[1] == revision

    def _share_from(self, sender: str) -> float:
        assert self.current is not None
        reduces = self.current.assigned.reduces
        if sender == self._machine.id:
            return 1.0
        best: dict[int, tuple[int, float]] = {}  # of each stretch, by its first part
        for parts, flow in self._uploads.get((self.current.key[0], sender), ()):
            best[parts[0]] = len(parts), max(flow.share, best.get(parts[0], (0, 0.0))[1])
        return min(share for _, share in best.values()) if sum(n for n, _ in best.values()) >= len(reduces) else 0.0

    def arrived(self) -> bytes:
        assigned = self.current and self.current.assigned
        return (
            bytes(int(WHOLE * self._share_from(each)) for each in assigned.senders)
            if assigned and assigned.reduces
            else b""
        )

    def fetched(self, parts: Sequence[int]) -> int:
        return int(WHOLE * self.current.share_of(parts)) if self.current else 0

    def perform(self, operation: effects.Operation) -> None:
        machine, revision = self._machine, self.current
        assert revision is not None
        match operation:
            case effects.Upload(reducer):
                machine.visit(operation, reducer, None, partial(self._upload, operation, revision.assigned))
            case effects.FetchParts(source, _, timeout):
                machine.visit(operation, source, timeout, partial(self._fetch, operation, revision), opens_stream=True)
            case effects.Reduce():
                self._reduce(operation, revision, [0.0])
            case effects.Conclude():
                result = digest(repr(revision.key).encode())
                self._world.rules.received.add((machine.id, result))
                size = int(self._part_bytes[1] * self._world.parts)
                machine.later(0, partial(machine.complete, operation, (Outcome(result, 1.0, size), ())))

    def _ending(self, operation: effects.Operation, failure: str | None) -> None:
        error = UnreachableError(failure) if failure else None
        self._machine.later(0, partial(self._machine.complete, operation, error=error))

    def _upload(self, operation: effects.Upload, assigned: effects.Assigned, reducer: "Machine") -> None:
        def on_end(failure: str | None) -> None:
            self._ending(operation, failure)
            if not failure and reducer.exchange.current and min(reducer.exchange.arrived() or b"\0") == WHOLE:
                reducer.later(0, reducer.tick)

        portion = assigned.parts.portion if isinstance(assigned.parts, Payload) else 1.0
        size = max(self._part_bytes[0] * len(operation.parts) * portion, 1.0)
        flow = Flow(self._machine, reducer, size, partial(self._machine.is_pending, operation), on_end)
        reducer.exchange._uploads.setdefault((assigned.attempt, self._machine.id), []).append((operation.parts, flow))
        self._world.links.start(flow)

    def _reduce(self, operation: effects.Reduce, revision: Revision, share: list[float]) -> None:
        machine, assigned = self._machine, revision.assigned
        if not machine.is_pending(operation) or machine.habits.hangs_reducing:
            return
        share[0] = min(map(self._share_from, assigned.senders))
        revision.progress |= dict.fromkeys(assigned.reduces, lambda: share[0])
        if share[0] < 1:
            return machine.later(_LOOK_SECONDS, partial(self._reduce, operation, revision, share))
        part = len(assigned.reduces) / self._world.parts
        measured = Measured(tuple(sender.norm**2 * part for sender in assigned.assignment.senders))
        machine.later(0, partial(machine.complete, operation, measured))

    def _available(self, key: tuple[str, int], parts: Sequence[int]) -> float:
        for revision in (self.current, self._committed):
            if revision and revision.key == key:
                share = revision.share_of(parts)
                return share if revision is self.current or share == 1 else -1.0
        return (
            -1.0
            if key[0] in self._ended or (self.current and self.current.key[0] == key[0] and self.current.key > key)
            else 0.0
        )

    def _fetch(self, operation: effects.FetchParts, revision: Revision, source: "Machine") -> None:
        machine, parts = self._machine, operation.parts
        if not machine.is_pending(operation):
            return
        is_lone = revision.assigned.assignment.selected == 1 and revision.assigned.assignment.rank == 0
        size = 1.0 if is_lone else self._part_bytes[1] * len(parts)
        wanted, on_end = partial(machine.is_pending, operation), partial(self._ending, operation)
        available = partial(source.exchange._available, revision.key, parts)
        flow = Flow(
            source, machine, size, wanted, on_end, available, operation.timeout, size * revision.share_of(parts) * 0.999
        )
        revision.progress |= dict.fromkeys(parts, lambda: flow.share)
        self._world.links.start(flow)
