"""One member's I/O in an exchange: a reduce-scatter whose reducers keep what they are sent, and an all-gather.

hivemind's AllReduceRunner moves all members in step, part by part, so the slowest would set the pace. Its streams and
its load balancing are used without it.
"""

import asyncio
import contextlib
import functools
import itertools
import time
import warnings
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from hivemind.averaging.load_balancing import load_balance_peers

from potluck.peer.compression.base import MalformedPartError, sent_by
from potluck.peer.compression.scheme import Scheme
from potluck.peer.errors import DamagedError, MissingError, PotluckError, UnreachableError
from potluck.peer.network.host import Signal
from potluck.peer.network.results import KEEPALIVE_SECONDS, NOTHING_YET, Result, numbered
from potluck.peer.network.service import Receiver, Service
from potluck.peer.protocol import validation
from potluck.peer.protocol.assignments import WHOLE, Measured, Outcome
from potluck.peer.protocol.effects import Assigned
from potluck.peer.protocol.history import Count, Text
from potluck.peer.protocol.messages import WantParts
from potluck.peer.storage.spool import Spool


@functools.lru_cache(maxsize=16)
def share_out(parts: int, bandwidths: tuple[float, ...]) -> list[int]:
    """How many parts each member should reduce, such that the slowest finishes soonest."""
    with warnings.catch_warnings(action="ignore"):  # of the SciPy solver that hivemind picks
        return list(map(int, load_balance_peers(parts, bandwidths)))


class _Header(msgspec.Struct, array_like=True):
    """The first message of an upload."""

    attempt: Text
    revision: Count
    size: Count


@dataclass
class _Inflow:
    """Follows one peer's stream by its bytes, since on a thin link a single part can take many seconds."""

    first: int  # the transport's count for that peer, at the start
    size: int

    def progress(self, streamed: int) -> int:
        return min(max(WHOLE * (streamed - self.first) // max(self.size, 1), 0), WHOLE - 1)


@dataclass
class _Contribution:
    """What has arrived of one sender's."""

    slot: int
    parts: set[int] = field(default_factory=set)
    claimed: set[int] = field(default_factory=set)  # those, and the ones that are being written
    inflow: _Inflow | None = None
    fault: str | None = None  # it will never be whole, which counts as having arrived


class AllReduce:
    """Uploads, reduces and fetches for one attempt. Every part is checked by its receiver."""

    def __init__(self, service: Service, scheme: Scheme, folder: Path, assigned: Assigned) -> None:
        self._service = service
        self._transport = service.transport
        self._me = str(service.transport.peer_id)
        self._scheme = scheme
        self._folder = folder
        self._inbox: Spool | None = None
        self._contributions: dict[str, _Contribution] = {}
        self.changed = Signal()
        self.result: Result | None = None
        self.assign(assigned)

    def assign(self, assigned: Assigned) -> None:
        self.close()
        self.assigned, assignment = assigned, assigned.assignment
        self._reduces, self._senders = set(assigned.reduces), set(assigned.senders)
        self._inflows: dict[int, tuple[str, _Inflow]] = {}  # of the result, by part
        self.per_message = self._scheme.parts_per_message(len(assignment.stripes))
        for sender in assigned.senders if assigned.reduces else ():
            self._contributions.setdefault(sender, _Contribution(len(self._contributions)))
        self.result = Result(self._scheme, assignment, assigned.parts, self._folder) if assignment.selected else None

    def close(self) -> None:
        if self.result:
            self.result.close()
        self._senders = set()
        self.changed.fire()

    def _messages(self, numbers: Sequence[int]) -> Iterator[Sequence[int]]:
        return (numbers[first : first + self.per_message] for first in range(0, len(numbers), self.per_message))

    # Uploads.

    async def upload(self, reducer: str, numbers: Sequence[int]) -> None:
        parts, assigned = self.assigned.parts, self.assigned
        assert parts is not None
        lengths = [length for _, length in parts.places] if isinstance(parts, Spool) else list(map(len, parts))
        header = _Header(assigned.attempt, assigned.assignment.revision, sum(lengths[number] for number in numbers))
        messages = (msgspec.msgpack.encode({n: parts[n] for n in some}) for some in self._messages(numbers))
        await self._service.upload(reducer, itertools.chain([msgspec.msgpack.encode(header)], messages))

    def expect(self, sender: str, size: int) -> None:
        self._contribution_of(sender).inflow = _Inflow(self._transport.streamed[sender], size)

    def _contribution_of(self, sender: str) -> _Contribution:
        if sender not in self._senders or sender not in self._contributions:
            raise MissingError("it needs nothing of this peer's")
        return self._contributions[sender]

    async def receive(self, sender: str, message: bytes) -> bool:
        """Keeps each part once. Returns whether the upload is at its end."""
        contribution = self._contribution_of(sender)
        try:
            parts = {n: part for n, part in numbered(message).items() if n in self._reduces}
            if any(len(part) > self._scheme.longest_part(number) for number, part in parts.items()):
                raise DamagedError("it has a part that is too long")
        except DamagedError as error:
            self.refuse(sender, str(error))
            return True
        parts = {number: part for number, part in parts.items() if number not in contribution.claimed}
        contribution.claimed.update(parts)
        await asyncio.shield(self._keep(contribution, parts))
        return contribution.parts >= self._reduces

    async def _keep(self, contribution: _Contribution, parts: dict[int, bytes]) -> None:
        inbox = self._inbox = Spool.create(self._folder) if self._inbox is None else self._inbox

        def write() -> None:
            for number, part in parts.items():
                inbox.put(contribution.slot * self._scheme.part_count + number, part)

        await asyncio.to_thread(write)
        contribution.parts.update(parts)
        self.changed.fire()

    def refuse(self, sender: str, fault: str) -> None:
        if contribution := self._contributions.get(sender):
            contribution.fault = fault
            self.changed.fire()

    def arrived(self) -> bytes:
        def progress(sender: str) -> int:
            each = self._contributions[sender]
            if sender == self._me or each.fault or each.parts >= self._reduces:
                return WHOLE
            return each.inflow.progress(self._transport.streamed[sender]) if each.inflow else 0

        return bytes(map(progress, self.assigned.senders)) if self._reduces else b""

    # Reducing.

    async def reduce(self) -> Measured | Outcome:
        assigned, result = self.assigned, self.result
        assert result is not None
        remote = {sender: self._contributions[sender] for sender in assigned.senders if sender != self._me}
        squares, products = [0.0] * len(assigned.senders), list[Sequence[float]]()

        def merge(numbers: Sequence[int]) -> None:
            for number in numbers:
                parts = [self._part(sender, number, assigned.parts) for sender in assigned.senders]
                if result.parts.holds(number):
                    result.store(number, parts[0], 0.0)
                    continue
                reduced = self._scheme.reduce(number, parts, result.weights)
                for index, sender in enumerate(assigned.assignment.senders):
                    squares[index] += reduced.squares_by_sender[index]
                    with sent_by(index):  # or the others would blame us for the result
                        if validation.exceeds(squares[index], sender.norm):
                            raise DamagedError("it is larger than it declared")
                products.extend([reduced.products] if reduced.products else [])
                result.store(number, reduced.part, reduced.squares)

        for numbers in self._messages(assigned.reduces):
            for sender, each in remote.items():
                await self.changed.until(functools.partial(_is_settled, each, numbers), None)
                if each.fault:
                    return _refusal(sender, each.fault)
            try:
                await result.filling(merge, numbers)
            except MalformedPartError as error:
                return _refusal(assigned.senders[error.sender], str(error))
        return Measured(tuple(squares), tuple(map(sum, zip(*products, strict=True))))

    def _part(self, sender: str, number: int, own: Sequence[bytes] | None) -> bytes:
        if sender == self._me:
            assert own is not None
            return own[number]
        assert self._inbox is not None
        return self._inbox.get(self._contributions[sender].slot * self._scheme.part_count + number)

    # The result.

    async def fetch(self, source: str, numbers: Sequence[int], timeout: float) -> None:
        assigned, result, measured = self.assigned, self.result, 0.0
        assert result is not None
        assignment, left = assigned.assignment, {number for number in numbers if number not in result.stored}
        size = self._scheme.most_bytes(assignment.selected) * len(left) // self._scheme.part_count
        self._inflows |= dict.fromkeys(left, (source, _Inflow(self._transport.streamed[source], size)))
        want = WantParts(assigned.attempt, assignment.revision, tuple(sorted(left)), assignment.rank)
        async with contextlib.aclosing(self._service.stream(source, want, timeout)) as messages:
            while left:
                if (message := await anext(messages, None)) is None:
                    raise MissingError("it no longer has that result")
                if parts := {number: part for number, part in numbered(message).items() if number in left}:
                    measured = await result.filling(result.check_and_store, parts, measured)
                    left -= parts.keys()

    def fetched(self, numbers: Sequence[int]) -> int:
        if not self.result or not (missing := [number for number in numbers if number not in self.result.stored]):
            return WHOLE * bool(self.result)
        source, inflow = self._inflows.get(missing[0], ("", None))
        by_bytes = inflow.progress(self._transport.streamed[source]) if inflow else 0
        return max(by_bytes, WHOLE * (len(numbers) - len(missing)) // len(numbers))


def _is_settled(contribution: _Contribution, numbers: Sequence[int]) -> bool:
    return bool(contribution.fault) or contribution.parts.issuperset(numbers)


def _refusal(sender: str, fault: str) -> Outcome:
    return Outcome(
        failure=f"the contribution of {sender} was refused: {fault}"[:400], other=sender, fault="contribution"
    )


class Exchanges:
    """Routes streams to the attempt that they are for. Their senders may have heard of that before we have."""

    def __init__(self, service: Service, folder: Path, stall_timeout: float) -> None:
        self._service = service
        self._folder = folder
        self._stall_timeout = stall_timeout
        self.current: AllReduce | None = None
        self.on_arrival: Callable[[], None] = lambda: None  # of a whole upload
        self.on_failure: Callable[[Exception], None] = lambda error: None
        self._committed: tuple[tuple[str, int], Result] | None = None  # the last
        self._ended: deque[str] = deque(maxlen=64)
        self._changed = Signal()
        service.transport.on_oversized = self._refuse_oversized

    def _refuse_oversized(self, peer: str) -> None:
        if self.current:
            self.current.refuse(peer, "it has a message over the size limit")

    def assign(self, assigned: Assigned, scheme: Scheme) -> None:
        if self.current:
            self.current.assign(assigned)
        else:
            self.current = AllReduce(self._service, scheme, self._folder, assigned)
        if assigned.attempt in self._ended:  # this peer has come back into it
            self._ended.remove(assigned.attempt)
        self._service.in_exchange = True
        self._changed.fire()

    def end(self, *, committed: bool) -> None:
        if not (exchange := self.current):
            return
        assigned, result = exchange.assigned, exchange.result
        if committed and result and len(result.stored) == len(result.parts) == assigned.assignment.stripes[-1].stop:
            exchange.result = None
            result.forget_own()
            self._committed = (assigned.attempt, assigned.assignment.revision), result
        exchange.close()
        self._ended.append(assigned.attempt)
        self.current, self._service.in_exchange = None, False
        self._changed.fire()

    def at(self, revision: int) -> AllReduce | None:
        return self.current if self.current and self.current.assigned.assignment.revision == revision else None

    def _of(self, attempt: str) -> AllReduce:
        if not (self.current and self.current.assigned.attempt == attempt):
            raise UnreachableError("it is not in that exchange")
        return self.current

    def _has_reached(self, attempt: str, revision: int) -> bool:
        assigned = self.current and self.current.assigned
        is_there = assigned and assigned.attempt == attempt and assigned.assignment.revision >= revision
        return bool(is_there) or attempt in self._ended

    async def open_upload(self, sender: str, first: bytes) -> Receiver:
        """Like `serve`, it holds no exchange between two messages, or an idle stream would keep that one's files."""
        header = msgspec.msgpack.decode(first, type=_Header)
        await self._changed.until(lambda: self._has_reached(header.attempt, header.revision), self._stall_timeout)
        self._of(header.attempt).expect(sender, header.size)

        async def receive(message: bytes) -> None:
            try:
                if await self._of(header.attempt).receive(sender, message):
                    self.on_arrival()
            except UnreachableError:
                raise
            except PotluckError as error:  # our own disk's, which hivemind would only log
                self.on_failure(error)

        return receive

    async def _take(self, want: WantParts, left: dict[int, None]) -> bytes | None:
        key, exchange = (want.attempt, want.revision), self.at(want.revision)
        result = exchange.result if exchange and exchange.assigned.attempt == want.attempt else None
        if self._committed and self._committed[0] == key:
            result = self._committed[1]
        return await result.take(left, want.rank) if result else None

    async def serve(self, want: WantParts) -> AsyncGenerator[bytes, None]:
        key, deadline = (want.attempt, want.revision), time.monotonic() + self._stall_timeout
        while not await self._changed.until(lambda: self._has_reached(*key), KEEPALIVE_SECONDS):
            if time.monotonic() > deadline:
                return
            yield NOTHING_YET
        left = dict.fromkeys(want.parts)
        while left and (message := await self._take(want, left)):
            yield message
