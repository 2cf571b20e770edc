"""hivemind's butterfly all-reduce, changed so that it gives every member the same bytes or fails as a whole."""

import asyncio
import contextlib
import functools
import gc
import math
import sys
import traceback
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from hivemind.averaging.allreduce import AllReduceRunner
from hivemind.averaging.load_balancing import load_balance_peers
from hivemind.p2p import PeerID
from hivemind.proto.averaging_pb2 import AVERAGED_PART, PART_FOR_AVERAGING, AveragingData
from hivemind.utils.asyncio import aiter_with_timeout

from potluck.peer.compression.base import MalformedPartError, bundle, sent_by, unbundle
from potluck.peer.compression.scheme import Scheme, weights_of
from potluck.peer.errors import DamagedError, PotluckError, UnreachableError, one_line
from potluck.peer.network.service import Service, let_caller_close
from potluck.peer.network.transport import PEER_FAULTS
from potluck.peer.protocol import validation
from potluck.peer.protocol.history import Member
from potluck.peer.protocol.messages import Fault, Outcome
from potluck.peer.storage.hashing import piece_hash, root_hash
from potluck.peer.storage.spool import Spool

# hivemind deals out, orders and waits for tensors. Our parts are already encoded, so it does that with a stand-in
# for each message's worth of them, and the bytes travel beside it.
_STAND_IN = torch.zeros(16)
_SHARE_RESOLUTION = 10_000


@functools.lru_cache(maxsize=16)
def share_out(bandwidths: tuple[float, ...]) -> list[float]:
    """Each member's share of the reducing, such that the slowest finishes soonest."""
    with warnings.catch_warnings(action="ignore"):  # of the SciPy solver that hivemind picks
        return [int(size) / _SHARE_RESOLUTION for size in load_balance_peers(_SHARE_RESOLUTION, bandwidths)]


def _data(code: int, message: bytes, group_id: bytes = b"") -> AveragingData:
    data = AveragingData(code=code, group_id=group_id)
    data.tensor_part.buffer = message  # in place, which spares a copy
    return data


class AllReduce(AllReduceRunner):  # type: ignore[misc]
    """One member's part in a butterfly all-reduce: each reducer merges its share of the parts, and sends that to all.

    Every part is checked by its receiver. Members without work send empty parts, so that they too receive the result.
    """

    def __init__(
        self,
        service: Service,
        attempt: str,
        group: Sequence[Member],
        scheme: Scheme,
        *,
        parts: Sequence[bytes] | None,
        folder: Path,
        stall_timeout: float,
    ) -> None:
        count = scheme.parts_per_message(sum(member.share > 0 for member in group))
        everything = range(scheme.part_count)
        self._messages = [everything[first : first + count] for first in everything[::count]]  # the parts in each
        super().__init__(
            p2p=service.transport,
            servicer_type=Service,
            prefix=None,
            group_id=attempt.encode(),
            tensors=[_STAND_IN] * len(self._messages),
            ordered_peer_ids=[PeerID.from_base58(member.peer) for member in group],
            peer_fractions=tuple(member.share for member in group),
            sender_timeout=stall_timeout,
            reducer_timeout=2 * stall_timeout,
        )
        self._future.add_done_callback(lambda future: future.cancelled() or future.exception())
        self._scheme = scheme
        self._weights = weights_of(group, compares_all=scheme.is_local)
        self._parts = parts or [b""] * scheme.part_count
        self._contributors = {index: member.peer for index, member in enumerate(group) if member.work}
        starts = [0, *accumulate(self.tensor_part_container.num_parts_by_peer)]
        self._dealt = {peer: range(starts[i], starts[i + 1]) for i, peer in enumerate(self.ordered_peer_ids)}
        self._arrived: dict[int, dict[int, bytes | None]] = {}
        self._reductions: dict[int, asyncio.Future[list[bytes]]] = {}  # until every member has had its answer
        self._unanswered: dict[int, int] = {}
        self._stored: dict[int, tuple[str, float]] = {}  # each part's hash and sum of squares
        self._norms = [member.work.norm for member in group if member.work]
        self._squares = [0.0] * len(self._norms)
        self._products: list[Sequence[float]] = []  # a row for each part, since threads reduce them
        self._largest_result = validation.largest_result(group)
        self._dialled: asyncio.Future[list[None]] | None = None
        self._running = asyncio.create_task(self._drain())
        self._failure: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        # A lone trainer's dense contribution is the result, which it need neither check nor write again.
        self._echoes = parts is not None and len(self._contributors) == 1 and not scheme.merge.gathers(1)
        self.result = Spool.create(folder, after=parts if self._echoes and isinstance(parts, Spool) else None)

    async def _drain(self) -> None:
        async for _ in self.run():
            pass

    async def complete(self) -> Outcome:
        """After a failure the streams stay open until `abandon`, so the leader hears the cause before its echoes."""
        either: list[asyncio.Future[Any]] = [self._running, self._failure]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._failure.done():
            return self._failure.result()
        self._running.result()
        hashes, squares = zip(*(self._stored[index] for index in range(self._scheme.part_count)), strict=True)
        norm = self._norms[0] if self._echoes else min(math.sqrt(sum(squares)), 1e30)
        products = tuple(map(sum, zip(*self._products, strict=True)))
        return Outcome(root_hash(hashes), tuple(self._squares), norm, products=products)

    def abandon(self) -> None:
        self._running.cancel()
        # hivemind's cycles would keep its files and parts, which are as large as the model, for an unknown time.
        if not self._running.done():
            asyncio.get_running_loop().call_later(1, gc.collect)

    def should_delay_results(self, peer_id: PeerID) -> bool:
        return False  # a client's download runs beside its upload

    def _fail(self, failure: str, other: object, fault: Fault = "stream") -> None:
        if not self._failure.done():
            print(failure[:400], file=sys.stderr, flush=True)  # the leader may hear another member's echo of it first
            self._failure.set_result(Outcome(failure=failure[:400], other=str(other), fault=fault))

    def refuse_oversized(self, peer: str) -> None:
        if peer in self._contributors.values():
            self._fail(f"{peer} sent a message over the size limit", peer, "contribution")

    async def _ban_sender(self, peer_id: PeerID) -> None:
        # hivemind would average on without the sender, and give a result that matches no record.
        reducer = self.tensor_part_reducer
        if reducer.num_parts_received[self.sender_peer_ids.index(peer_id)] < reducer.num_parts:
            error = sys.exception()  # that hivemind is handling, if it is not that no stream was opened in time
            cause = "its stream was closed" if isinstance(error, asyncio.CancelledError) else error and one_line(error)
            self._fail(f"{peer_id} did not send all of its contribution: {cause or 'it never began'}", peer_id)

    def _store(self, index: int, part: bytes, squares: float) -> None:
        if not self.result.holds(index):
            self.result.put(index, part)
        self._stored[index] = piece_hash(part), squares

    def _own_message(self, index: int) -> bytes:
        return bundle([self._parts[part] for part in self._messages[index]])

    def _reduce_and_store(self, index: int, messages: list[bytes | None]) -> list[bytes]:
        """None stands for our own message."""
        numbers, received = self._messages[index], []
        for sender, message in enumerate(messages):
            with sent_by(sender):
                received.append(
                    [self._parts[n] for n in numbers] if message is None else unbundle(message, len(numbers))
                )
        return [self._reduce_part(number, parts) for number, *parts in zip(numbers, *received, strict=True)]

    def _reduce_part(self, number: int, parts: list[bytes]) -> bytes:
        if self.result.holds(number):
            self._store(number, parts[0], 0.0)
            return parts[0]
        reduced = self._scheme.reduce(number, parts, self._weights)
        for sender, norm in enumerate(self._norms):
            self._squares[sender] += reduced.squares_by_sender[sender]
            with sent_by(sender):  # or the others would blame us for the result
                if validation.exceeds(self._squares[sender], norm):
                    raise DamagedError("it is larger than it declared")
        if reduced.products:
            self._products.append(reduced.products)
        self._store(number, reduced.part, reduced.squares)
        return reduced.part

    def _check_and_store(self, index: int, message: bytes) -> float:
        me, numbers, total = self.ordered_peer_ids.index(self.peer_id), self._messages[index], 0.0
        for number, part in zip(numbers, unbundle(message, len(numbers)), strict=True):
            part = self._with_own_part(number, part, me, self._parts)
            is_ours = self.result.holds(number)
            squares = 0.0 if is_ours else self._scheme.check_result_part(number, part, self._weights)
            self._store(number, part, squares)
            total += squares
        return total

    async def _reduce(self, sender: int, index: int, message: bytes | None) -> list[bytes]:
        self._arrived.setdefault(index, {})[sender] = message
        await self.tensor_part_reducer.accumulate_part(sender, index - self._dealt[self.peer_id].start, _STAND_IN)
        if index not in self._reductions:
            arrived = self._arrived.pop(index)
            parts = [arrived[contributor] for contributor in self._contributors]
            self._reductions[index] = asyncio.ensure_future(asyncio.to_thread(self._reduce_and_store, index, parts))
            self._unanswered[index] = self.group_size
        reduction, self._unanswered[index] = self._reductions[index], self._unanswered[index] - 1
        if not self._unanswered[index]:
            del self._reductions[index], self._unanswered[index]
        try:
            return await asyncio.shield(reduction)
        except MalformedPartError as error:
            offender = list(self._contributors.values())[error.sender]
            self._fail(f"the contribution of {offender} was refused: {error}", offender, "contribution")
            await asyncio.wait([self._running], timeout=self.sender_timeout)
            raise

    async def _accumulate_parts_streaming(
        self, stream: AsyncIterator[AveragingData], sender_index: int
    ) -> AsyncIterator[AveragingData]:
        for index in self._dealt[self.peer_id]:
            message = (await anext(stream)).tensor_part.buffer
            self._p2p.received_bytes += len(message)
            reduced = zip(self._messages[index], await self._reduce(sender_index, index, message), strict=True)
            answer = bundle([self._with_own_part(number, part, sender_index, None) for number, part in reduced])
            self._p2p.sent_bytes += len(answer)
            yield _data(AVERAGED_PART, answer)
        await let_caller_close(self.reducer_timeout)

    async def _generate_input_for_peer(self, peer_index: int) -> AsyncIterator[AveragingData]:
        for index in self._dealt[self.ordered_peer_ids[peer_index]]:
            message = self._own_message(index)
            self._p2p.sent_bytes += len(message)
            yield _data(PART_FOR_AVERAGING, message, self.group_id)

    def _with_own_part(self, number: int, result: bytes, member: int, own: Sequence[bytes] | None) -> bytes:
        """A member's own part, where a result holds that as it was sent, is taken out for the way back, and put in."""
        if member not in self._contributors:
            return result
        if self._scheme.is_gathered(number, len(self._contributors)):
            parts = unbundle(result, len(self._contributors))
            parts[list(self._contributors).index(member)] = own[number] if own else b""
            return bundle(parts)
        return result if len(self._contributors) > 1 else own[number] if own else b""

    async def _communicate_with_peer(self, peer_id: PeerID) -> None:
        reducer = self.ordered_peer_ids.index(peer_id)
        try:
            parts = self._reduce_own(reducer) if peer_id == self.peer_id else self._reduce_at(peer_id, reducer)
            async with contextlib.aclosing(parts):
                for count in range(len(self._dealt[peer_id])):
                    await anext(parts)
                    self.tensor_part_container.register_processed_part(reducer, count, _STAND_IN)
        except DamagedError as error:
            self._fail(f"the result from {peer_id} was refused: {error}", peer_id, "result")
        except (*PEER_FAULTS, StopAsyncIteration) as error:
            self._fail(f"no whole result came from {peer_id}: {one_line(error)}", peer_id)
        except PotluckError as error:  # our own disk's, which hivemind would swallow
            if not self._failure.done():
                self._failure.set_exception(error)
        except Exception as error:  # noqa: BLE001 - likewise, and then the round would stand still until its timeout
            traceback.print_exc()
            self._fail(f"the stream with {peer_id} failed: {one_line(error)}", peer_id)

    async def _reduce_own(self, me: int) -> AsyncGenerator[None, None]:
        """Yields as each part of the result is stored, as does `_reduce_at`."""
        for index in self._dealt[self.peer_id]:
            await self._reduce(me, index, None)
            yield

    @contextlib.contextmanager
    def _dialling(self, peer_id: PeerID) -> Iterator[None]:
        try:
            yield
        except PEER_FAULTS as error:
            self._fail(f"cannot dial {peer_id}: {one_line(error)}", peer_id, "dialling")
            raise

    async def _dial(self, peer_id: PeerID) -> None:
        with self._dialling(peer_id):
            await self._p2p.admit(str(peer_id))

    async def _reduce_at(self, peer_id: PeerID, reducer: int) -> AsyncGenerator[None, None]:
        # All are dialled before any is sent to: on an uplink that is full, a handshake loses its packets.
        others = (other for other, parts in self._dealt.items() if parts and other != self.peer_id)
        self._dialled = self._dialled or asyncio.gather(*map(self._dial, others))
        await self._dialled
        with self._dialling(peer_id):
            opening = self._get_peer_stub(peer_id).rpc_aggregate_part(self._generate_input_for_peer(reducer))
            stream = await asyncio.wait_for(opening, self.sender_timeout)
        indices, measured = iter(self._dealt[peer_id]), 0.0
        async with contextlib.aclosing(stream):
            async for message in aiter_with_timeout(stream, self.reducer_timeout):
                if message.code != AVERAGED_PART:
                    raise UnreachableError("it gave up")
                index, part = next(indices), message.tensor_part.buffer
                self._p2p.received_bytes += len(part)
                measured += await asyncio.to_thread(self._check_and_store, index, part)
                if validation.exceeds(measured, self._largest_result):
                    raise DamagedError("it is larger than any merge of the contributions can be")
                yield
