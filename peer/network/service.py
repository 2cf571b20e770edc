"""The three calls that a peer answers, and how to make them on another."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, AsyncIterator  # noqa: UP035 - hivemind recognises a stream only by typing's alias

import msgspec
from google.protobuf.wrappers_pb2 import BytesValue
from hivemind.p2p import P2PContext, PeerID, ServicerBase
from hivemind.proto.averaging_pb2 import AveragingData
from hivemind.utils.asyncio import achain, as_aiter

from potluck.peer.errors import SilentError, UnreachableError, one_line
from potluck.peer.network.host import Signal
from potluck.peer.network.transport import PEER_FAULTS, Transport
from potluck.peer.protocol.messages import Ping, Question, Want
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL

_QUESTIONS, _WANTS = msgspec.msgpack.Decoder(Question), msgspec.msgpack.Decoder(Want)


async def let_caller_close(timeout: float) -> None:
    """When a handler ends first, p2pd now and then resets the stream, and the caller loses what it has not read.

    So a handler that has sent everything waits here, to be cancelled by the caller's closing.
    """
    await asyncio.sleep(timeout)


class Service(ServicerBase):  # type: ignore[misc]
    """Makes and answers calls over hivemind's RPC. Every call ends: with an answer of the right type, or an error."""

    answer: Callable[[str, Question], Awaitable[object]]
    serve: Callable[[str, Want], AsyncGenerator[bytes, None]]

    def __init__(self, transport: Transport, stall_timeout: float) -> None:
        self.transport = transport
        self._stall_timeout = stall_timeout
        self._exchange: Any = None
        self._exchange_begun = Signal()
        transport.on_oversized = lambda peer: self._exchange and self._exchange.refuse_oversized(peer)

    @classmethod
    def _get_handle_name(cls, namespace: str | None, method_name: str) -> str:
        """hivemind would name each call after this class."""
        return f"Service.{method_name}" if namespace is None else f"{namespace}::Service.{method_name}"

    def route_parts_to(self, exchange: Any) -> None:
        if self._exchange:
            self._exchange.abandon()
        self._exchange = exchange
        self._exchange_begun.fire()

    async def rpc_ask(self, request: BytesValue, context: P2PContext) -> BytesValue:
        answer = await self.answer(str(context.remote_id), _QUESTIONS.decode(request.value))
        return BytesValue(value=msgspec.msgpack.encode(answer))

    async def rpc_download(self, request: BytesValue, context: P2PContext) -> AsyncIterator[BytesValue]:
        async with contextlib.aclosing(self.serve(str(context.remote_id), _WANTS.decode(request.value))) as chunks:
            async for chunk in chunks:
                self.transport.sent_bytes += len(chunk)
                yield BytesValue(value=chunk)
        await let_caller_close(self._stall_timeout)

    async def rpc_aggregate_part(
        self, stream: AsyncIterator[AveragingData], context: P2PContext
    ) -> AsyncIterator[AveragingData]:
        first = await asyncio.wait_for(anext(stream), self._stall_timeout)
        # The sender may have heard of the group before we have.
        if await self._exchange_begun.until(
            lambda: self._exchange and self._exchange.group_id == first.group_id, self._stall_timeout
        ):
            async for part in self._exchange.rpc_aggregate_part(achain(as_aiter(first), stream), context):
                yield part

    async def ask(self, peer: str, question: Question, answer_type: Any, timeout: float) -> Any:
        if peer == str(self.transport.peer_id):
            return await self.answer(peer, question)
        call = asyncio.create_task(self._stub(peer).rpc_ask(BytesValue(value=msgspec.msgpack.encode(question))))
        try:
            left = timeout
            while not (await asyncio.wait([call], timeout=left))[0]:
                last_sign = max(self.transport.streamed_at, self.transport.heard.get(peer, -math.inf))
                left = last_sign + timeout - time.monotonic()
                if not self._exchange or left <= 0:  # on a thin link, a call queues behind an exchange's data
                    raise TimeoutError
            return msgspec.msgpack.decode(call.result().value, type=answer_type)
        except TimeoutError:
            self.transport.drop_if_silent(peer)
            raise SilentError(peer, timeout) from None
        except UnreachableError:
            raise
        except PEER_FAULTS as error:
            raise UnreachableError(one_line(error)) from None
        finally:
            call.cancel()

    async def download(
        self, peer: str, want: Want, failure_timeout: float, stall_timeout: float
    ) -> AsyncGenerator[bytes, None]:
        """Yields chunks for as long as they keep coming."""

        async def wait_for(awaitable: Awaitable[Any]) -> Any:
            async with asyncio.timeout(failure_timeout) as deadline:
                vouching = asyncio.create_task(self._extend_while_alive(peer, deadline, failure_timeout, stall_timeout))
                try:
                    return await awaitable
                finally:
                    vouching.cancel()

        try:
            request = BytesValue(value=msgspec.msgpack.encode(want))
            async with contextlib.aclosing(await wait_for(self._stub(peer).rpc_download(request))) as stream:
                while chunk := await wait_for(anext(stream, None)):
                    self.transport.received_bytes += len(chunk.value)
                    yield chunk.value
        except (TimeoutError, SilentError):
            raise SilentError(peer, failure_timeout) from None
        except PEER_FAULTS as error:
            raise UnreachableError(one_line(error)) from None

    async def _extend_while_alive(
        self, peer: str, deadline: asyncio.Timeout, failure_timeout: float, most: float
    ) -> None:
        """A slow donor gets `most` seconds for a chunk, but a frozen one only `failure_timeout`."""
        now = asyncio.get_running_loop().time
        end = now() + most
        with contextlib.suppress(UnreachableError):
            while now() < end:
                await asyncio.sleep(HEARTBEAT_INTERVAL)
                await self.ask(peer, Ping(), int, failure_timeout)
                if not deadline.expired():
                    deadline.reschedule(min(now() + failure_timeout, end))

    def _stub(self, peer: str) -> Any:
        return self.get_stub(self.transport, PeerID.from_base58(peer))
