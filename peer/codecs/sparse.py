"""The largest few values of each block, in two bits each, at Rice-coded positions.

    count: uint32 | two magnitudes a block: bfloat16 | for each value: the gap's low bits, sign, magnitude | the gaps'
    high bits in unary

Keeping the fixed-width and the unary bits apart is what lets both directions run without a loop over values.
"""

import functools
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
MAGNITUDE_BITS = 0x7FFFFFFF & -BLOCK  # those of a float32 that rank it; its column takes the place of the rest
MOST_GATHERED = 4  # contributions side by side; a merge of more is the shorter
MERGED_TOP_K = 4  # times a contribution's
_COLUMNS = np.arange(BLOCK, dtype=np.int32)
_CACHED_BLOCKS = 16

Selection = tuple[NDArray[np.int32], Vector]  # for each block, its rising columns and the values at them
Entries = tuple[NDArray[np.int64], Vector]  # positions in a part, and the values at them


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def select(values: Vector, top_k: int) -> Selection:
    """Keys that hold their own columns spare an argpartition, which takes thrice as long, and break every tie."""
    blocks = (np.pad(values, (0, -len(values) % BLOCK)) if len(values) % BLOCK else values).reshape(-1, BLOCK)
    columns = np.empty((len(blocks), top_k), np.int32)
    for start in range(0, len(blocks), _CACHED_BLOCKS):
        keys = blocks[start : start + _CACHED_BLOCKS].view(np.int32) & MAGNITUDE_BITS
        keys |= _COLUMNS
        keys.partition(-top_k, axis=1)
        columns[start : start + _CACHED_BLOCKS] = keys[:, -top_k:]
    columns &= BLOCK - 1
    columns.sort(axis=1)
    return columns, np.take_along_axis(blocks, columns, axis=1)


class Sparse(Codec):
    usual_part = 2**18

    def __init__(self, top_k: int) -> None:
        self.top_k = top_k
        self._low_bits = max(0, (BLOCK // top_k).bit_length() - 2)  # the best Rice parameter for gaps of that mean
        self._width = self._low_bits + 2

    @functools.cached_property
    def _merged(self) -> "Sparse":
        return Sparse(min(MERGED_TOP_K * self.top_k, BLOCK))

    def gathers(self, senders: int) -> bool:
        return senders <= MOST_GATHERED

    def most_bytes(self, size: int, senders: int) -> int:
        bits = _blocks(size) * self.top_k * (self._width + 1) + (size >> self._low_bits)
        gathered = 8 + min(senders, MOST_GATHERED) * (16 + 4 * _blocks(size) + bits // 8)
        return gathered if self.gathers(senders) else max(gathered, self._merged.most_bytes(size, 1))

    def usual_bytes(self, size: int, senders: int) -> int:
        return self.most_bytes(size, senders) if self.gathers(senders) else self._merged.most_bytes(size, 1)

    def encode(self, values: Vector) -> bytes:
        return self.pack(select(values, self.top_k))

    def pack(self, selection: Selection) -> bytes:
        columns, chosen = selection[0], finite(selection[1])  # whatever is not finite ranks highest
        sent = chosen != 0  # so that weights which did not move stay exactly as they are
        magnitudes = np.abs(chosen)
        large = magnitudes > _means(magnitudes, sent)[:, None]
        levels = np.stack([_means(magnitudes, sent & ~large), _means(magnitudes, large)], axis=1)

        positions = (columns + np.arange(len(columns), dtype=np.int32)[:, None] * BLOCK)[sent]
        gaps = np.diff(positions, prepend=-1) - 1
        symbols = ((gaps & (1 << self._low_bits) - 1) << 2 | (chosen < 0)[sent] << 1 | large[sent]).astype("<u2")
        fixed = np.unpackbits(symbols.view(np.uint8).reshape(-1, 2), axis=1, count=self._width, bitorder="little")
        stops = np.cumsum((gaps >> self._low_bits) + 1) - 1
        unary = np.zeros(stops[-1] + 1 if len(stops) else 0, np.uint8)
        unary[stops] = 1
        sections = (np.array(len(positions), "<u4"), to_bfloat16(levels), np.packbits(fixed), np.packbits(unary))
        return b"".join(section.tobytes() for section in sections)

    def entries(self, data: bytes, size: int) -> Entries:
        count = int.from_bytes(data[:4], "little")
        fixed_start = 4 + 4 * _blocks(size)
        unary_start = fixed_start + -(-count * self._width // 8)
        if count > _blocks(size) * self.top_k or not unary_start <= len(data) <= self.most_bytes(size, 1):
            raise DamagedError("its length does not fit its count of values")
        raw = np.frombuffer(data, np.uint8)
        levels = finite(from_bfloat16(raw[4:fixed_start].view("<u2")))
        fixed = np.unpackbits(raw[fixed_start:unary_start], count=count * self._width).reshape(count, self._width)
        symbols = (fixed @ (1 << np.arange(self._width)).astype(np.float32)).astype(np.int32)  # exact, and by BLAS
        stops = np.flatnonzero(np.unpackbits(raw[unary_start:]).view(bool))
        if len(stops) != count:
            raise DamagedError("its positions do not match its count of values")
        gaps = (np.diff(stops, prepend=-1) - 1) << self._low_bits | symbols >> 2
        positions = np.cumsum(gaps + 1) - 1
        if count and positions[-1] >= size:
            raise DamagedError("it has a position past the end")
        magnitudes = levels[positions // BLOCK * 2 + (symbols & 1)]
        return positions, np.where(symbols & 2, -magnitudes, magnitudes)

    def decode(self, data: bytes, size: int) -> Vector:
        positions, values = self.entries(data, size)
        dense = np.zeros(size, np.float32)
        dense[positions] = values
        return dense

    def reduce(self, parts: Sequence[bytes], shares: Vector, size: int) -> tuple[bytes, list[float]]:
        received = []
        for sender, part in enumerate(parts):
            with sent_by(sender):
                received.append(self.entries(part, size))
        measured = [squares(values) for _, values in received]
        if self.gathers(len(parts)):
            return bundle(parts), measured
        return self._merged.encode(np.nan_to_num(_mean_over_senders(received, shares, size), copy=False)), measured

    def decode_result(self, data: bytes, shares: Vector, size: int) -> Vector:
        if not self.gathers(len(shares)):
            return self._merged.decode(data, size)
        return _mean_over_senders([self.entries(part, size) for part in unbundle(data, len(shares))], shares, size)


def _mean_over_senders(received: Sequence[Entries], shares: Vector, size: int) -> Vector:
    """The peers that did not send a value hold theirs back, and did not find 0."""
    total, weight = np.zeros(size, np.float32), np.zeros(size, np.float32)
    for (positions, values), share in zip(received, shares, strict=True):
        total[positions] += values * share
        weight[positions] += share
    total /= np.maximum(weight, np.finfo(np.float32).tiny, out=weight)
    return total


def _means(magnitudes: Vector, mask: NDArray[np.bool_]) -> Vector:
    means: Vector = ((magnitudes * mask).sum(axis=1, dtype=np.float64) / np.maximum(mask.sum(axis=1), 1)).astype("f4")
    return means
