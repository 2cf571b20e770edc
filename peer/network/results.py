"""The result of one revision of an exchange, which grows in a file while it is already being served."""

import asyncio
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from potluck.peer.compression.base import bundle, unbundle
from potluck.peer.compression.merging import Weights
from potluck.peer.compression.scheme import Scheme, weights_for
from potluck.peer.errors import DamagedError
from potluck.peer.network.host import Signal
from potluck.peer.network.transport import retrieve
from potluck.peer.protocol import validation
from potluck.peer.protocol.assignments import Assignment, Outcome
from potluck.peer.protocol.history import Count
from potluck.peer.protocol.signing import MALFORMED
from potluck.peer.storage.hashing import piece_hash, root_hash
from potluck.peer.storage.spool import Spool

KEEPALIVE_SECONDS = 2.0
NOTHING_YET = msgspec.msgpack.encode({})
_NUMBERED = msgspec.msgpack.Decoder(dict[Count, bytes])


def numbered(message: bytes) -> dict[int, bytes]:
    """The parts in a message of a stream."""
    try:
        return _NUMBERED.decode(message)
    except MALFORMED as error:
        raise DamagedError(f"it is malformed: {error}") from None


class Result:
    """Holds only parts that this peer has reduced itself, or has checked."""

    def __init__(self, scheme: Scheme, assignment: Assignment, own: Sequence[bytes] | None, folder: Path) -> None:
        self._scheme = scheme
        self._assignment = assignment
        self._own = own if assignment.rank is not None else None
        count, senders = assignment.selected, assignment.senders
        # The weights of many contributions are not needed to check their mean.
        self.weights = weights_for(senders, compares_all=scheme.is_local) if senders else Weights([1 / count] * count)
        # A lone trainer's dense contribution is the result, which it need neither check nor write again.
        self.echoes = self._own is not None and count == 1 and not scheme.merge.gathers(1)
        self.parts = Spool.create(folder, after=own if self.echoes and isinstance(own, Spool) else None)
        self.stored: dict[int, tuple[str, float]] = {}  # each part's hash and sum of squares
        self._echoed = len(self.parts)
        self._storing = threading.Lock()
        self.per_message = scheme.parts_per_message(len(assignment.stripes))
        self.changed = Signal()
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        self.changed.fire()

    def forget_own(self) -> None:
        self._own = None

    async def filling(self, work: Callable[..., Any], *args: object) -> Any:
        """Runs `work`, which stores parts, beside the event loop."""
        task = asyncio.ensure_future(asyncio.to_thread(work, *args))
        task.add_done_callback(retrieve)
        task.add_done_callback(lambda _: self.changed.fire())
        return await asyncio.shield(task)

    def store(self, number: int, part: bytes, squares: float) -> None:
        """The first holds. The thread of a fetch that was given up can run beside the next one's."""
        hash = piece_hash(part)
        with self._storing:
            if number not in self.stored:
                if not self.parts.holds(number):
                    self.parts.put(number, part)
                self.stored[number] = hash, squares

    def check_and_store(self, parts: dict[int, bytes], measured: float) -> float:
        """Adds their squares to those that one source has sent before. Raises DamagedError."""
        for number, received in parts.items():
            part = self._with_own_part(number, received, self._assignment.rank, self._own)
            is_ours = number < self._echoed
            squares = 0.0 if is_ours else self._scheme.check_result_part(number, part, self.weights)
            if validation.exceeds(measured := measured + squares, self._assignment.largest):
                raise DamagedError("it is larger than any merge of the contributions can be")
            self.store(number, self.parts.get(number) if is_ours else part, squares)
        return measured

    def outcome(self) -> Outcome:
        hashes, squares = zip(*(self.stored[number] for number in range(self._scheme.part_count)), strict=True)
        senders = self._assignment.senders
        norm = senders[0].norm if self.echoes and senders else min(math.sqrt(sum(squares)), 1e30)
        return Outcome(root_hash(hashes), norm, sum(length for _, length in self.parts.places))

    def _with_own_part(self, number: int, result: bytes, rank: int | None, own: Sequence[bytes] | None) -> bytes:
        """A member's own part, where a result holds that as it was sent, is taken out for the way back, and put in."""
        count = self._assignment.selected
        if rank is None or rank >= count:
            return result
        if self._scheme.is_gathered(number, count):
            parts = unbundle(result, count)
            parts[rank] = own[number] if own else b""
            return bundle(parts)
        return result if count > 1 else own[number] if own else b""

    async def take(self, left: dict[int, None], rank: int | None) -> bytes | None:
        """The next message of a stream, with some of the parts that are `left`. None if the revision is given up."""
        await self.changed.until(lambda: self.is_closed or any(map(self.stored.__contains__, left)), KEEPALIVE_SECONDS)
        if self.is_closed:
            return None
        ready = [number for number in left if number in self.stored][: self.per_message]
        for number in ready:
            del left[number]
        return msgspec.msgpack.encode({n: self._with_own_part(n, self.parts.get(n), rank, None) for n in ready})
