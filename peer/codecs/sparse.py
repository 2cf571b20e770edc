"""The largest few values of each block, in two bits each, at Rice-coded positions.

    count: uint32 | two magnitudes a block: bfloat16 | for each value: the gap's low bits, sign, magnitude | the gaps'
    high bits in unary

Keeping the fixed-width and the unary bits apart is what lets both directions run without a loop over values.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from potluck.peer.codecs.base import (
    Codec,
    Vector,
    bundle,
    finite,
    from_bfloat16,
    sent_by,
    squares,
    to_bfloat16,
    unbundle,
)
from potluck.peer.errors import DamagedError

BLOCK = 4096


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


class Sparse(Codec):
    largest_part = 2**20

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self._low_bits = max(0, (BLOCK // top_k).bit_length() - 2)  # the best Rice parameter for gaps of that mean
        self._width = self._low_bits + 2

    def most_bytes(self, size: int, senders: int) -> int:
        bits = _blocks(size) * self._top_k * (self._width + 1) + (size >> self._low_bits)
        return 8 + senders * (16 + 4 * _blocks(size) + bits // 8)

    def encode(self, values: Vector) -> bytes:
        blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
        columns = np.sort(np.argpartition(np.abs(blocks), -self._top_k, axis=1)[:, -self._top_k :], axis=1)
        chosen = np.take_along_axis(blocks, columns, axis=1)
        sent = chosen != 0  # so that weights which did not move stay exactly as they are
        magnitudes = np.abs(chosen)
        large = magnitudes > _means(magnitudes, sent)[:, None]
        levels = np.stack([_means(magnitudes, sent & ~large), _means(magnitudes, large)], axis=1)

        positions = (columns + np.arange(len(blocks))[:, None] * BLOCK)[sent]
        gaps = np.diff(positions, prepend=-1) - 1
        symbols = ((gaps & (1 << self._low_bits) - 1) << 2 | (chosen < 0)[sent] << 1 | large[sent]).astype("<u2")
        fixed = np.unpackbits(symbols.view(np.uint8).reshape(-1, 2), axis=1, count=self._width, bitorder="little")
        stops = np.cumsum((gaps >> self._low_bits) + 1) - 1
        unary = np.zeros(stops[-1] + 1 if len(stops) else 0, np.uint8)
        unary[stops] = 1
        sections = (np.array(len(positions), "<u4"), to_bfloat16(levels), np.packbits(fixed), np.packbits(unary))
        return b"".join(section.tobytes() for section in sections)

    def _entries(self, data: bytes, size: int) -> tuple[NDArray[np.int64], Vector]:
        count = int.from_bytes(data[:4], "little")
        fixed_start = 4 + 4 * _blocks(size)
        unary_start = fixed_start + -(-count * self._width // 8)
        if count > _blocks(size) * self._top_k or not unary_start <= len(data) <= self.most_bytes(size, 1):
            raise DamagedError("its length does not fit its count of values")
        raw = np.frombuffer(data, np.uint8)
        levels = finite(from_bfloat16(raw[4:fixed_start].view("<u2")))
        fixed = np.unpackbits(raw[fixed_start:unary_start], count=count * self._width).reshape(count, self._width)
        symbols = fixed @ (1 << np.arange(self._width))
        stops = np.flatnonzero(np.unpackbits(raw[unary_start:]))
        if len(stops) != count:
            raise DamagedError("its positions do not match its count of values")
        gaps = (np.diff(stops, prepend=-1) - 1) << self._low_bits | symbols >> 2
        positions = np.cumsum(gaps + 1) - 1
        if count and positions[-1] >= size:
            raise DamagedError("it has a position past the end")
        magnitudes = levels[positions // BLOCK * 2 + (symbols & 1)]
        return positions, np.where(symbols & 2, -magnitudes, magnitudes)

    def decode(self, data: bytes, size: int) -> Vector:
        positions, values = self._entries(data, size)
        dense = np.zeros(size, np.float32)
        dense[positions] = values
        return dense

    def reduce(self, parts: Sequence[bytes], shares: Vector, size: int) -> tuple[bytes, list[float]]:
        measured = []
        for sender, part in enumerate(parts):
            with sent_by(sender):
                measured.append(squares(self._entries(part, size)[1]))
        return bundle(parts), measured

    def decode_result(self, data: bytes, shares: Vector, size: int) -> Vector:
        """Each value is averaged over the peers that sent it: the others hold theirs back, and did not find 0."""
        total, weight = np.zeros(size, np.float32), np.zeros(size, np.float32)
        for part, share in zip(unbundle(data, len(shares)), shares, strict=True):
            positions, values = self._entries(part, size)
            total[positions] += values * share
            weight[positions] += share
        np.divide(total, weight, out=total, where=weight > 0)
        return total


def _means(magnitudes: Vector, mask: NDArray[np.bool_]) -> Vector:
    means: Vector = ((magnitudes * mask).sum(axis=1, dtype=np.float64) / np.maximum(mask.sum(axis=1), 1)).astype("f4")
    return means
