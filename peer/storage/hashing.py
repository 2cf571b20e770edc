"""Hashes of bulk data. A whole is known by a root over its pieces, so each can be hashed as it comes.

BLAKE3, since SHA-256 takes four times as long even where the processor has instructions for it.
"""

from collections.abc import Iterable

from blake3 import blake3


def piece_hash(data: bytes | memoryview) -> str:
    return blake3(data).hexdigest()


def root_hash(pieces: Iterable[str]) -> str:
    return piece_hash("".join(pieces).encode())
