"""The three calls that a peer answers, and how to make them on another."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, AsyncIterator  # noqa: UP035 - hivemind recognises a stream only by typing's alias

import msgspec
from google.protobuf.wrappers_pb2 import BytesValue
from hivemind.p2p import P2PContext, PeerID, ServicerBase

from potluck.peer.errors import MissingError, SilentError, UnreachableError, one_line
from potluck.peer.network.transport import PEER_FAULTS, STREAM_FAULTS, Transport
from potluck.peer.protocol.messages import Ping, Question, Want, WantParts
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL
from potluck.peer.protocol.signing import MALFORMED

Receiver = Callable[[bytes], Awaitable[None]]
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
    open_upload: Callable[[str, bytes], Awaitable[Receiver]]  # by its first message

    def __init__(self, transport: Transport, stall_timeout: float) -> None:
        self.transport = transport
        self._stall_timeout = stall_timeout
        self.in_exchange = False
        self._dialling: set[asyncio.Future[None]] = set()

    @classmethod
    def _get_handle_name(cls, namespace: str | None, method_name: str) -> str:
        """hivemind would name each call after this class."""
        return f"Service.{method_name}" if namespace is None else f"{namespace}::Service.{method_name}"

    async def rpc_ask(self, request: BytesValue, context: P2PContext) -> BytesValue:
        answer = await self.answer(str(context.remote_id), _QUESTIONS.decode(request.value))
        return BytesValue(value=msgspec.msgpack.encode(answer))

    async def rpc_download(self, request: BytesValue, context: P2PContext) -> AsyncIterator[BytesValue]:
        peer, want = str(context.remote_id), _WANTS.decode(request.value)
        async with contextlib.aclosing(self.serve(peer, want)) as chunks:
            async for chunk in chunks:
                yield BytesValue(value=chunk)
                self.transport.count_sent(peer, len(chunk))
        if isinstance(want, WantParts):
            yield BytesValue()  # which tells a caller that still lacks parts to ask elsewhere
        await let_caller_close(self._stall_timeout)

    async def rpc_upload(self, stream: AsyncIterator[BytesValue], context: P2PContext) -> AsyncIterator[BytesValue]:
        """Answers with nothing, or with why it has not taken all."""
        peer, receive = str(context.remote_id), None
        try:
            async for message in stream:
                self.transport.received_bytes += len(message.value)
                if receive:
                    await receive(message.value)
                else:
                    receive = await self.open_upload(peer, message.value)
            answer = ""
        except (UnreachableError, *MALFORMED) as error:
            answer = one_line(error)
        yield BytesValue(value=answer.encode())
        async for _ in stream:  # or hivemind would wait for room in its queue for ever
            pass
        await let_caller_close(self._stall_timeout)

    async def upload(self, peer: str, messages: Iterator[bytes]) -> None:
        """It has no deadline of its own: the leader hears how far it has come, and ends the attempt."""

        async def requests() -> AsyncIterator[BytesValue]:
            for message in messages:
                yield BytesValue(value=message)
                self.transport.count_sent(peer, len(message))

        try:
            await self._admit_first(peer)
            async with contextlib.aclosing(await self._stub(peer).rpc_upload(requests())) as answers:
                answer = await anext(answers, None)
        except STREAM_FAULTS as error:
            raise UnreachableError(one_line(error)) from None
        if answer is None or answer.value:
            raise MissingError(answer.value.decode(errors="replace")[:200] if answer else "the stream broke off")

    async def _admit_first(self, peer: str) -> None:
        """All that are being dialled get a moment before any is sent to, since a full uplink loses a handshake."""
        self._dialling.add(own := asyncio.ensure_future(self.transport.admit(peer)))
        own.add_done_callback(self._dialling.discard)
        await own
        if self._dialling:
            await asyncio.wait(self._dialling, timeout=HEARTBEAT_INTERVAL)

    async def stream(self, peer: str, want: WantParts, timeout: float) -> AsyncGenerator[bytes, None]:
        """Yields messages until the last, or until no byte has come for `timeout`."""

        async def unless_silent(awaitable: Awaitable[Any]) -> Any:
            task, left = asyncio.ensure_future(awaitable), timeout
            try:
                while not (await asyncio.wait([task], timeout=left))[0]:
                    if (left := self.transport.streamed_from.get(peer, -math.inf) + timeout - time.monotonic()) <= 0:
                        raise SilentError(peer, timeout)
                return task.result()
            finally:
                if task.cancel():
                    await asyncio.wait([task])

        try:
            opening = self._stub(peer).rpc_download(BytesValue(value=msgspec.msgpack.encode(want)))
            async with contextlib.aclosing(await unless_silent(opening)) as stream:
                while (message := await unless_silent(anext(stream, None))) and message.value:
                    self.transport.received_bytes += len(message.value)
                    yield message.value
        except UnreachableError:
            raise
        except STREAM_FAULTS as error:
            raise UnreachableError(one_line(error)) from None

    async def ask(self, peer: str, question: Question, answer_type: Any, timeout: float) -> Any:
        if peer == str(self.transport.peer_id):
            return await self.answer(peer, question)
        call = asyncio.create_task(self._stub(peer).rpc_ask(BytesValue(value=msgspec.msgpack.encode(question))))
        try:
            left = timeout
            while not (await asyncio.wait([call], timeout=left))[0]:
                last_sign = max(self.transport.streamed_at, self.transport.heard.get(peer, -math.inf))
                left = last_sign + timeout - time.monotonic()
                if not self.in_exchange or left <= 0:  # on a thin link, a call queues behind an exchange's data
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
        except STREAM_FAULTS as error:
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
