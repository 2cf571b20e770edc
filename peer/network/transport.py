"""hivemind's transport, closed to every peer that has not shown that it belongs to the run."""

import asyncio
import math
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue
from hivemind.p2p import P2P, P2PContext, P2PDaemonError, P2PHandlerError, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr

from potluck.peer.auth.admission import Credentials
from potluck.peer.config import multiaddrs
from potluck.peer.errors import DamagedError, RefusedError, SilentError, UnreachableError, one_line
from potluck.peer.network.addresses import AddressBook
from potluck.peer.protocol.invites import Pass
from potluck.peer.protocol.manifest import PROTOCOL_VERSION, Run
from potluck.peer.protocol.messages import Greeting, Hello
from potluck.peer.protocol.signing import MALFORMED

_GREETING, _WHO_IS_IT = "potluck.hello", "potluck.who"
_P2P_PROTOCOL = b"\xa5\x03"
_DIAL_SECONDS = 10.0
_DIAL_BACK_SECONDS = 4.0
_FRAMING_BYTES = 2**19  # also covers a chunk of a download
_ABANDONED_CALL_SECONDS = 30.0
_BUFFERED_BYTES = 2**10  # smaller messages go on filling buffers long after their receiver has frozen


# All the ways in which another peer, or the way to it, can fail a call.
PEER_FAULTS = (
    UnreachableError,
    P2PDaemonError,
    P2PHandlerError,
    ControlFailure,
    OSError,
    EOFError,
    *MALFORMED,
    DecodeError,
    DamagedError,
)
STREAM_FAULTS = (*PEER_FAULTS, TypeError)  # which hivemind raises for a message of an unknown kind


class _CappedReader:
    """hivemind reads whatever length a stream's sender names."""

    def __init__(self, reader: asyncio.StreamReader, transport: "Transport", peer: str, *, incoming: bool) -> None:
        self._reader = reader
        self._transport = transport
        self._peer = peer
        self._incoming = incoming

    async def readexactly(self, size: int) -> bytes:
        if size > (limit := self._transport.longest_message + _FRAMING_BYTES):
            if self._incoming:
                self._transport.on_oversized(self._peer)
            raise DamagedError(f"a message of {size} bytes is over the limit of {limit}")
        transport, pieces = self._transport, []
        while size:  # each piece is a sign of life
            if not (piece := await self._reader.read(size)):
                raise asyncio.IncompleteReadError(b"", size)
            pieces.append(piece)
            size -= len(piece)
            transport.streamed[self._peer] += len(piece)
            transport.downloaded_bytes += 0 if self._incoming else len(piece)
            transport.heard[self._peer] = transport.streamed_from[self._peer] = transport.streamed_at = time.monotonic()
        return b"".join(pieces)


class Transport(P2P):  # type: ignore[misc]
    """Carries calls and streams over libp2p. Each one, in or out and the DHT's too, follows a mutual greeting."""

    credentials: Credentials
    book: AddressBook
    addresses: tuple[str, ...]
    on_oversized: Callable[[str], object]

    def __init__(self) -> None:
        super().__init__()
        self.sent_bytes = self.received_bytes = self.downloaded_bytes = 0
        self.longest_message = 0
        self.admitted: dict[str, Pass | None] = {}
        self.clock_offsets: dict[str, float] = {}
        self.heard: dict[str, float] = {}
        self.streamed_at = -math.inf  # when bulk data last came, from anyone
        self.streamed_from: dict[str, float] = {}  # and from each
        self.streamed_to: dict[str, float] = {}  # when each last took some
        self.streamed: Counter[str] = Counter()  # the bytes from each
        self.nicknames: dict[str, str | None] = {}
        self.finds_by_id = False  # through IPFS
        self._dropping: set[asyncio.Task[None]] = set()
        self._greetings: dict[str, asyncio.Task[None]] = {}

    async def open(self, credentials: Credentials, book: AddressBook) -> None:
        self.credentials, self.book = credentials, book
        self.addresses = tuple(str(address) for address in self._visible_maddrs)[:16]
        await super()._add_protobuf_unary_handler(_GREETING, self._on_hello, BytesValue)
        await super()._add_protobuf_unary_handler(_WHO_IS_IT, self._on_who_is_it, BytesValue)

    @property
    def clock_offset(self) -> float:
        """The seconds by which our clock is ahead of most peers'."""
        return statistics.median_low(self.clock_offsets.values() or [0.0])

    def count_sent(self, peer: str, size: int) -> None:
        self.sent_bytes += size
        if size > _BUFFERED_BYTES:
            self.streamed_to[peer] = time.monotonic()

    def follow(self, run: Run) -> None:
        if self.credentials.run is None:  # until now, we could not tell who needs an invite
            self.admitted.clear()
        self.credentials.run = run

    async def wait_until_broken(self) -> None:
        await asyncio.wait([self._reader_task, self._client.control._read_task], return_when=asyncio.FIRST_COMPLETED)

    async def forget_departed(self) -> None:
        connected = {str(info.peer_id) for info in await self.list_peers()}
        tables = self.admitted, self.clock_offsets, self.heard, self.nicknames
        for table in (*tables, self.streamed, self.streamed_from, self.streamed_to):
            for peer in table.keys() - connected - self._greetings.keys():
                del table[peer]

    def drop_if_silent(self, peer: str) -> None:
        """After a partition, TCP can back off for minutes on the old connection, while a new one would work at once."""
        if time.monotonic() - self.heard.setdefault(peer, time.monotonic()) > _DIAL_SECONDS:
            del self.heard[peer]
            self.admitted.pop(peer, None)
            self._dropping.add(task := asyncio.create_task(self._client.disconnect(PeerID.from_base58(peer))))
            task.add_done_callback(retrieve)
            task.add_done_callback(self._dropping.discard)

    def _own_hello(self) -> BytesValue:
        return BytesValue(value=msgspec.msgpack.encode(self.credentials.hello(self.addresses, time.time())))

    def _is_admitted(self, peer: str) -> bool:
        return peer in self.admitted and not self.credentials.lapse_of(self.admitted[peer], time.time())

    async def _admit_caller(self, peer: str) -> None:
        """One that we have forgotten is asked for its greeting. Ours would tell a stranger our name and addresses."""
        if peer in self._greetings:
            await asyncio.shield(self._greetings[peer])
        if self._is_admitted(peer):
            return
        self.admitted.pop(peer, None)
        asking = self._call(PeerID.from_base58(peer), _WHO_IS_IT, BytesValue(), BytesValue)
        hello = _read_hello((await asyncio.wait_for(asking, _DIAL_SECONDS)).value)
        if self.credentials.run_id is None or self.credentials.objection_to_guest(peer, hello, time.time()):
            raise RefusedError("greet first")
        self._let_in(peer, hello)

    async def _on_who_is_it(self, _: BytesValue, context: P2PContext) -> BytesValue:
        if not self._is_admitted(str(context.remote_id)):
            raise RefusedError("greet first")
        return self._own_hello()

    async def admit(self, peer: str) -> None:
        if self._is_admitted(peer):
            return
        self.admitted.pop(peer, None)
        if peer not in self._greetings:
            self._greetings[peer] = task = asyncio.create_task(self._greet(peer))
            task.add_done_callback(retrieve)
            task.add_done_callback(lambda _: self._greetings.pop(peer))
        await asyncio.shield(self._greetings[peer])

    async def _greet(self, peer: str) -> None:
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                await self._connect(peer)
                reply = await self._call(PeerID.from_base58(peer), _GREETING, self._own_hello(), BytesValue)
            hello = _read_hello(reply.value)
        except TimeoutError:
            raise SilentError(peer, _DIAL_SECONDS) from None
        except (P2PDaemonError, P2PHandlerError, ControlFailure, *MALFORMED, ValueError) as error:
            text = one_line(error)
            if "peer id mismatch" in text.lower() or "peer ids don't match" in text.lower():
                raise UnreachableError(
                    "another peer answers at that address, so its id is wrong or out of date"
                ) from None
            raise UnreachableError(text) from None
        if hello.revoked_in:
            self.credentials.hear_of_revocation(hello.revoked_in)
        if refusal := hello.refusal or self.credentials.objection_to_host(peer, hello, time.time()):
            raise RefusedError(refusal)
        self._let_in(peer, hello)

    async def _connect(self, peer: str) -> None:
        if any(info.peer_id == peer for info in await self.list_peers()):
            return
        addresses = self.book.of(peer)
        if not self.finds_by_id:
            if not addresses:  # at once, or a caller that has just learnt some would share the failure
                raise UnreachableError("no address of it is known")
            await _knock(addresses)  # after a failed dial libp2p refuses to try again for up to five minutes
        await self._client.connect(PeerID.from_base58(peer), list(map(_multiaddr, addresses)))

    async def can_dial(self, peer: str) -> bool:
        """On a new connection: libp2p would use the one that the peer has made to us."""
        try:
            await asyncio.wait_for(_knock(self.book.of(peer)), _DIAL_BACK_SECONDS)
        except (UnreachableError, TimeoutError):
            self.book.forget(peer)
            return False
        return True

    async def _on_hello(self, request: BytesValue, context: P2PContext) -> BytesValue:
        peer, hello = str(context.remote_id), _read_hello(request.value)
        if self.credentials.run_id is None:
            raise UnreachableError("it has not joined a run yet")
        if refusal := self.credentials.objection_to_guest(peer, hello, time.time()):
            return BytesValue(value=msgspec.msgpack.encode(self.credentials.refusing(peer, hello, refusal)))
        self._let_in(peer, hello)
        return self._own_hello()

    def _let_in(self, peer: str, hello: Hello) -> None:
        self.admitted[peer], self.heard[peer] = hello.ticket, time.monotonic()
        self.clock_offsets[peer] = time.time() - (hello.time or time.time())
        self.nicknames[peer] = hello.nickname
        self.book.learn({peer: hello.addresses})

    async def _call(self, peer_id: PeerID, name: str, request: Any, response_type: Any) -> Any:
        # If an answer arrives just as its call is cancelled, hivemind's reader dies of InvalidStateError and every
        # later call hangs. So an abandoned call is left to finish, and is only cancelled when long overdue.
        call = asyncio.create_task(super()._call_unary_protobuf_handler(peer_id, name, request, response_type))
        call.add_done_callback(retrieve)
        self.sent_bytes += request.ByteSize()
        try:
            response = await asyncio.shield(call)
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_ABANDONED_CALL_SECONDS, call.cancel)
            raise
        self.received_bytes += response.ByteSize()
        self.heard[str(peer_id)] = time.monotonic()
        return response

    async def _after_greeting(self, peer_id: PeerID, call: Callable[[], Awaitable[Any]]) -> Any:
        await self.admit(str(peer_id))
        try:
            return await call()
        except (P2PDaemonError, P2PHandlerError, ControlFailure) as error:
            self.admitted.pop(str(peer_id), None)  # it may come back at another address, or in another run
            if RefusedError.WORD in str(error):
                await self.admit(str(peer_id))  # to be told why
            raise

    async def _call_unary_protobuf_handler(self, peer_id: PeerID, name: str, request: Any, response_type: Any) -> Any:
        return await self._after_greeting(peer_id, lambda: self._call(peer_id, name, request, response_type))

    async def call_binary_stream_handler(self, peer_id: PeerID, handler_name: str) -> Any:
        open_stream = super().call_binary_stream_handler
        info, reader, writer = await self._after_greeting(peer_id, lambda: open_stream(peer_id, handler_name))
        return info, _CappedReader(reader, self, str(peer_id), incoming=False), writer

    async def _add_protobuf_unary_handler(
        self, name: str, handler: Any, request_type: Any, balanced: bool = False
    ) -> None:
        async def guarded(request: Any, context: P2PContext) -> Any:
            await self._admit_caller(str(context.remote_id))
            self.received_bytes += request.ByteSize()
            self.heard[str(context.remote_id)] = time.monotonic()
            response = await handler(request, context)
            self.sent_bytes += response.ByteSize()
            return response

        await super()._add_protobuf_unary_handler(name, guarded, request_type, balanced)

    async def add_binary_stream_handler(self, name: str, handler: Any, balanced: bool = False) -> None:
        async def guarded(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await self._admit_caller(str(info.peer_id))
            except PEER_FAULTS:
                writer.close()
            else:
                await handler(info, _CappedReader(reader, self, str(info.peer_id), incoming=True), writer)

        await super().add_binary_stream_handler(name, guarded, balanced)


def _multiaddr(address: str) -> Multiaddr:
    """hivemind would encode a relay's id as a CID, which p2pd cannot read."""
    way, _, relay = address.removesuffix("/p2p-circuit").partition("/p2p/")
    if not relay:
        return Multiaddr(address)
    id = PeerID.from_base58(relay).to_bytes()
    return Multiaddr.join(way, _P2P_PROTOCOL + bytes([len(id)]) + id, "/p2p-circuit")


def _read_hello(data: bytes) -> Hello:
    greeting = msgspec.msgpack.decode(data, type=Greeting)
    if greeting.protocol != PROTOCOL_VERSION:
        return Hello(greeting.protocol, greeting.version, greeting.refusal)
    return msgspec.msgpack.decode(data, type=Hello)


def retrieve(task: asyncio.Task[Any]) -> None:
    """Keeps asyncio from logging the failure of a task whose caller has stopped waiting."""
    if not task.cancelled():
        task.exception()


async def _knock(addresses: tuple[str, ...]) -> None:
    """Raises if all the addresses are TCP ports, and none is open."""

    async def knock(host: str, port: int) -> None:
        (await asyncio.open_connection(host, port))[1].close()

    endpoints = [endpoint for address in addresses if (endpoint := multiaddrs.tcp_endpoint(address))]
    if not addresses or len(endpoints) < len(addresses):
        return
    knocks = [asyncio.create_task(knock(*endpoint)) for endpoint in endpoints]
    try:
        cause = ""
        for answered in asyncio.as_completed(knocks):
            try:
                return await answered
            except ConnectionRefusedError:
                cause = "nothing listens on that port"
            except OSError as error:
                cause = cause or error.strerror or one_line(error)
        raise UnreachableError(cause)
    finally:
        for task in knocks:
            task.add_done_callback(retrieve)
            task.cancel()
