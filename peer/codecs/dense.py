"""Codecs that send every value. A reducer averages them, and encodes the average once for everyone."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from potluck.peer.codecs.base import ALIGNMENT, Codec, Vector, finite, from_bfloat16, sent_by, squares, to_bfloat16
from potluck.peer.errors import DamagedError

_EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)  # twice as fast as a cast


def _float16_bits(values: Vector) -> NDArray[np.uint16]:
    """Of values within its range. NumPy's own cast takes several times as long."""
    bits = (values * np.float32(2.0**-112)).view(np.uint32)  # which lines the exponents up
    return ((bits + 0x1000) >> 13 & 0x7FFF | bits >> 16 & 0x8000).astype("<u2")


def _peaks(values: Vector) -> Vector:
    """Each block's largest magnitude. Non-negative floats rank as their bits do, and those compare faster."""
    peaks: Vector = np.abs(values).view(np.int32).reshape(-1, ALIGNMENT).max(axis=1).view(np.float32)
    return peaks


class DenseCodec(Codec):
    usual_part = 2**15
    bytes_per_block: int

    @abstractmethod
    def _unpack(self, data: bytes, blocks: int) -> Vector: ...

    def most_bytes(self, size: int, senders: int) -> int:
        return size // ALIGNMENT * self.bytes_per_block

    def decode(self, data: bytes, size: int) -> Vector:
        if len(data) != self.most_bytes(size, 1):
            raise DamagedError(f"it has {len(data)} bytes instead of {self.most_bytes(size, 1)}")
        with np.errstate(all="ignore"):
            return finite(self._unpack(data, size // ALIGNMENT).reshape(-1))

    def reduce(self, parts: Sequence[bytes], shares: Vector, size: int) -> tuple[bytes, list[float]]:
        mean, measured = np.zeros(size, np.float32), []
        for sender, part in enumerate(parts):
            with sent_by(sender):
                values = self.decode(part, size)
            mean += values * shares[sender]
            measured.append(squares(values))
        return self.encode(mean), measured

    def decode_result(self, data: bytes, shares: Vector, size: int) -> Vector:
        return self.decode(data, size)


class Float32(DenseCodec):
    bytes_per_block = 4 * ALIGNMENT

    def encode(self, values: Vector) -> bytes:
        return values.astype("<f4", copy=False).tobytes()

    def _unpack(self, data: bytes, blocks: int) -> Vector:
        return np.frombuffer(data, "<f4")


class Float16(DenseCodec):
    """Each block is scaled by a power of two to the top of float16's range, so nothing overflows or flushes to 0."""

    bytes_per_block = 2 * ALIGNMENT + 1

    def encode(self, values: Vector) -> bytes:
        blocks = values.reshape(-1, ALIGNMENT)
        exponents = np.clip(np.frexp(_peaks(values))[1] - 15, -126, 113)
        scaled = blocks * np.ldexp(np.float32(1), -exponents)[:, None]
        return bytes(_float16_bits(scaled).tobytes() + exponents.astype(np.int8).tobytes())

    def _unpack(self, data: bytes, blocks: int) -> Vector:
        scaled = _EVERY_FLOAT16.take(np.frombuffer(data, "<u2", blocks * ALIGNMENT)).reshape(blocks, ALIGNMENT)
        scaled *= np.ldexp(np.float32(1), np.frombuffer(data, np.int8, offset=2 * scaled.size))[:, None]
        return scaled


class Int8(DenseCodec):
    """Each block is rounded to 255 even levels between its own extremes."""

    bytes_per_block = ALIGNMENT + 2

    def encode(self, values: Vector) -> bytes:
        blocks = values.reshape(-1, ALIGNMENT)
        scales = np.maximum(to_bfloat16(_peaks(values) / np.float32(127), round_up=True), 1)
        levels = np.rint(blocks / from_bfloat16(scales)[:, None])
        return bytes(levels.astype(np.int8).tobytes() + scales.tobytes())

    def _unpack(self, data: bytes, blocks: int) -> Vector:
        levels = np.frombuffer(data, np.int8, blocks * ALIGNMENT).astype(np.float32).reshape(blocks, ALIGNMENT)
        levels *= from_bfloat16(np.frombuffer(data, "<u2", offset=levels.size))[:, None]
        return levels
