"""What every codec does, to one part of a flat float32 vector."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np
from numpy.typing import NDArray

from potluck.peer.errors import DamagedError

Vector = NDArray[np.float32]
ALIGNMENT = 64  # every tensor starts at a multiple of this, so that no scale is shared by two tensors


class MalformedPartError(DamagedError):
    def __init__(self, sender: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.sender = sender


@contextmanager
def sent_by(sender: int) -> Iterator[None]:
    """Names the sender of a part that fails its checks."""
    try:
        yield
    except DamagedError as error:
        raise MalformedPartError(sender, error) from None


class Codec(ABC):
    usual_part: int  # in values

    def gathers(self, senders: int) -> bool:
        """Whether a result is a bundle of the contributions."""
        return False

    @abstractmethod
    def encode(self, values: Vector) -> bytes: ...

    @abstractmethod
    def decode(self, data: bytes, size: int) -> Vector:
        """Finite values, or DamagedError."""

    @abstractmethod
    def most_bytes(self, size: int, senders: int) -> int:
        """The longest that a result can be."""

    def usual_bytes(self, size: int, senders: int) -> int:
        return self.most_bytes(size, senders)

    @abstractmethod
    def reduce(self, parts: Sequence[bytes], shares: Vector, size: int) -> tuple[bytes, list[float]]:
        """From one part of each contribution, the bytes that every member receives, and each one's sum of squares."""

    @abstractmethod
    def decode_result(self, data: bytes, shares: Vector, size: int) -> Vector: ...


def to_bfloat16(values: Vector, *, round_up: bool = False) -> NDArray[np.uint16]:
    """The upper halves of non-negative floats: float32's range in two bytes."""
    halves = (values.view(np.uint32) + np.uint32(0xFFFF if round_up else 0x8000)) >> 16
    return np.asarray(np.minimum(halves, 0x7F7F), "<u2")


def from_bfloat16(halves: NDArray[np.uint16]) -> Vector:
    return (halves.astype(np.uint32) << 16).view(np.float32)


def squares(values: Vector) -> float:
    with np.errstate(all="ignore"):
        return min(float(np.einsum("i,i", values, values)), 1e100)


def finite(values: Vector) -> Vector:
    if not np.isfinite(values).all():
        raise DamagedError("it holds values that are not finite")
    return values


def bundle(parts: Sequence[bytes]) -> bytes:
    return msgspec.msgpack.encode(parts)


def unbundle(data: bytes, count: int) -> list[bytes]:
    try:
        parts = msgspec.msgpack.decode(data, type=list[bytes])
    except msgspec.DecodeError as error:
        raise DamagedError(f"it is malformed: {error}") from None
    if len(parts) != count:
        raise DamagedError(f"it holds {len(parts)} contributions instead of {count}")
    return parts
