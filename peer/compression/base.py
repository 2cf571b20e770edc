"""What every codec does, to a stretch of a flat float32 vector."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from potluck.peer.errors import DamagedError
from potluck.peer.protocol.signing import MALFORMED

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


class Quantized(NamedTuple):
    """The form in which `size` values cross between a device and its host."""

    codes: Tensor
    scales: Tensor
    size: int

    def map(self, move: Callable[[Tensor], Tensor]) -> "Quantized":
        return Quantized(move(self.codes), move(self.scales), self.size)


class Entries(NamedTuple):
    positions: Tensor | None  # None if every value is there
    values: Tensor


class Codec(ABC):
    """Turns a stretch of a flat float32 vector into bytes and back.

    Quantizing runs on the values' device, and packing on the host. The same bytes decode to the same bits everywhere.
    """

    usual_part: int  # in values

    @abstractmethod
    def quantize(self, values: Tensor) -> Quantized:
        """Of finite values, on their device."""

    @abstractmethod
    def dequantize(self, quantized: Quantized) -> Tensor: ...

    @abstractmethod
    def pack(self, quantized: Quantized, length: int) -> Iterator[bytes]:
        """A part for each `length` values."""

    @abstractmethod
    def unpack(self, parts: Sequence[bytes], sizes: Sequence[int]) -> Quantized:
        """Consecutive parts as one. Raises DamagedError for a malformed one."""

    @abstractmethod
    def most_bytes(self, size: int) -> int:
        """The longest that a part can be."""

    def entries(self, quantized: Quantized) -> Entries:
        return Entries(None, self.dequantize(quantized))

    def add_to(self, target: Tensor, quantized: Quantized, factor: float) -> None:
        """If it runs out of memory, `target` is as it was."""
        target.add_(self.dequantize(quantized), alpha=factor)

    def encode(self, values: Tensor) -> bytes:
        return next(self.pack(self.quantize(values), len(values)))

    def decode(self, part: bytes, size: int) -> Tensor:
        return self.dequantize(self.unpack([part], [size]))


def to_bfloat16(values: Tensor, *, round_up: bool = False) -> Tensor:
    """The upper halves of non-negative floats: float32's range in two bytes."""
    return ((values.view(torch.int32) + (0xFFFF if round_up else 0x8000)) >> 16).clamp_(max=0x7F7F).short()


def from_bfloat16(halves: Tensor) -> Tensor:
    return (halves.int() << 16).view(torch.float32)


def squares(values: Tensor) -> float:
    """Raises DamagedError if a value is not finite."""
    norm = float(torch.linalg.vector_norm(values))
    if not (math.isfinite(norm) or values.isfinite().all()):
        raise DamagedError("it holds values that are not finite")
    return min(norm**2, 1e100)


def bundle(parts: Sequence[bytes]) -> bytes:
    return msgspec.msgpack.encode(parts)


def unbundle(data: bytes, count: int) -> list[bytes]:
    try:
        parts = msgspec.msgpack.decode(data, type=list[bytes])
    except MALFORMED as error:
        raise DamagedError(f"it is malformed: {error}") from None
    if len(parts) != count:
        raise DamagedError(f"it holds {len(parts)} parts instead of {count}")
    return parts
