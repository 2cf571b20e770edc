"""The run's records in hivemind's DHT: who is present, and the trainers' metrics."""

import asyncio
import time
from typing import Self, TypeVar

import msgspec
from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.dht.validation import DHTRecord, RecordValidatorBase
from hivemind.p2p import PeerID

from potluck.peer.network.transport import Transport
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Metrics, Presence
from potluck.peer.protocol.signing import MALFORMED, Key, peer_id_of, verify

T = TypeVar("T", Presence, Metrics)
_MOST_RECORD_BYTES = 8192
_LOOKUP_SECONDS = 30


class _Envelope(msgspec.Struct, array_like=True):
    value: bytes
    key: bytes
    signature: bytes


class OwnerValidator(RecordValidatorBase):  # type: ignore[misc]
    """Every record is filed under a peer id, and signed with that id's key. hivemind's own keys are tied to no id."""

    def __init__(self, key: Key) -> None:
        self._key = key

    def validate(self, record: DHTRecord) -> bool:
        try:
            envelope = msgspec.msgpack.decode(record.value, type=_Envelope)
            owner = msgspec.msgpack.decode(record.subkey, type=str)
        except MALFORMED:
            return False
        return (
            len(record.value) <= _MOST_RECORD_BYTES
            and owner == peer_id_of(envelope.key)
            and verify(envelope.key, "dht", _signed_part(record, envelope.value), envelope.signature)
        )

    def sign_value(self, record: DHTRecord) -> bytes:
        signature = self._key.sign("dht", _signed_part(record, record.value))
        return msgspec.msgpack.encode(_Envelope(record.value, self._key.public, signature))

    def strip_value(self, record: DHTRecord) -> bytes:
        return msgspec.msgpack.decode(record.value, type=_Envelope).value


def _signed_part(record: DHTRecord, value: bytes) -> bytes:
    return msgspec.msgpack.encode((record.key, value, float(record.expiration_time)))


class Dht:
    """Stores and reads records in hivemind's Kademlia DHT. No round depends on it, and a look-up has a deadline."""

    def __init__(self, node: DHTNode, prefix: str) -> None:
        self._node = node
        self._prefix = prefix

    @classmethod
    async def create(cls, transport: Transport, key: Key, run: Run, client_mode: bool) -> Self:
        node = await DHTNode.create(
            p2p=transport,
            node_id=DHTID.generate(source=key.peer_id),
            client_mode=client_mode,
            record_validator=OwnerValidator(key),
            backoff_rate=1.0,  # or a peer that was away for long stays shunned for as long again
            cache_refresh_before_expiry=0,
        )
        return cls(node, f"{run.manifest.settings.get('experiment_prefix')}.{run.id[:16]}")

    async def introduce(self, peer: str) -> None:
        peer_id = PeerID.from_base58(peer)
        if peer_id not in self._node.protocol.routing_table:
            await self._node.protocol.call_ping(peer_id)

    async def publish(self, value: Presence | Metrics, lifetime: float) -> bool:
        storing = self._node.store(
            self._key(type(value)), msgspec.msgpack.encode(value), time.time() + lifetime, str(self._node.peer_id)
        )
        try:
            return bool(await asyncio.wait_for(storing, _LOOKUP_SECONDS))
        except TimeoutError:
            return False

    async def gather(self, kind: type[T]) -> dict[str, T]:
        try:
            found = await asyncio.wait_for(self._node.get(self._key(kind), latest=True), _LOOKUP_SECONDS)
        except TimeoutError:
            return {}
        values = {}
        for peer, entry in found.value.items() if found and isinstance(found.value, dict) else ():
            try:
                values[peer] = msgspec.msgpack.decode(entry.value, type=kind)
            except (*MALFORMED, TypeError):
                continue  # one peer's rubbish must not hide the others
        return values

    def _key(self, kind: type[Presence | Metrics]) -> str:
        return f"{self._prefix}.{kind.dht_key}"
