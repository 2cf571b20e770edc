"""How a record reaches a large swarm: compressed, and from member to member. It grows with the swarm itself."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from potluck.peer.errors import DamagedError
from potluck.peer.protocol.history import Step
from potluck.peer.protocol.signing import MALFORMED, Signed

MOST_RECORD_BYTES = 2**22
FAN_OUT = 4


@lru_cache(maxsize=4)
def pack(signed: Signed) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(signed))


@lru_cache(maxsize=4)
def unpack(packed: bytes) -> Step:
    try:
        return Step.open(
            msgspec.msgpack.decode(zlib.decompressobj().decompress(packed, MOST_RECORD_BYTES), type=Signed)
        )
    except (zlib.error, *MALFORMED) as error:
        raise DamagedError(f"its record is malformed: {error}") from None


def heralds_for(leader: str, able: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """A tree of those that are `able` to pass it on, the best first, with the others as its leaves."""
    sources, receivers = [leader, *able], [*able, *others]
    fan_out = max(FAN_OUT, -(-len(receivers) // len(sources)))
    return {peer: sources[index // fan_out] for index, peer in enumerate(receivers)}
