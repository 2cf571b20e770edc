"""The largest few values of each block, in two bits each, at Rice-coded positions.

    count: uint32 | two magnitudes a block: bfloat16 | for each value: the gap's low bits, sign, magnitude | the gaps'
    high bits in unary

Keeping the fixed-width and the unary bits apart is what lets both directions run without a loop over values.
On a device a value is one int32: its position, and then a bit each for being zero, negative and the larger magnitude.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from potluck.peer.compression.base import Codec, Entries, Quantized, from_bfloat16, to_bfloat16
from potluck.peer.errors import DamagedError
from potluck.peer.protocol.layouts import BLOCK

_BLOCK_BITS, _FLAG_BITS = BLOCK.bit_length() - 1, 3
_MAGNITUDE_BITS = 0x7FFFFFFF & -BLOCK  # those of a float32 that rank it; its column takes the place of the rest
_ZERO = 4


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def _largest_columns(blocks: Tensor, top_k: int) -> Tensor:
    """Keys that hold their own columns spare a search for indices, and break every tie alike on all devices."""
    columns = torch.arange(BLOCK, dtype=torch.int32, device=blocks.device)
    keys = (blocks.view(torch.int32) & _MAGNITUDE_BITS).bitwise_or_(columns)
    if not keys.is_cpu:
        return (keys.topk(top_k, sorted=False).values & BLOCK - 1).sort().values
    keys.numpy().partition(-top_k, axis=1)  # ten times as fast as torch's, as is the sort
    return torch.from_numpy(np.sort(keys.numpy()[:, -top_k:] & BLOCK - 1, axis=1))


class Sparse(Codec):
    """Sends the `top_k` largest values of each block of 4,096, each as a sign and one of the block's two magnitudes.

    Top-k by blocks with two-bit values follows SparseLoCo (Sarfi et al., 2025). The caller keeps what was not sent, as
    error feedback. Ties are broken alike on every device.
    """

    usual_part = 2**18

    def __init__(self, top_k: int) -> None:
        self.top_k = top_k
        self._low_bits = max(0, (BLOCK // top_k).bit_length() - 2)  # the best Rice parameter for gaps of that mean
        self._width = self._low_bits + 2

    def most_bytes(self, size: int) -> int:
        bits = _blocks(size) * self.top_k * (self._width + 1) + (size >> self._low_bits)
        return 8 + 4 * _blocks(size) + bits // 8

    def quantize(self, values: Tensor) -> Quantized:
        size = len(values)
        blocks = (torch.nn.functional.pad(values, (0, -size % BLOCK)) if size % BLOCK else values).view(-1, BLOCK)
        columns = _largest_columns(blocks, self.top_k)
        chosen = blocks.gather(1, columns.long())
        magnitudes = chosen.abs()
        sent = magnitudes.sign()  # zeros are not, so that weights which did not move stay exactly as they are
        large = (magnitudes - _means(magnitudes, sent)).sign_().clamp_(min=0)
        levels = torch.cat([_means(magnitudes, sent - large), _means(magnitudes, large)], dim=1)
        flags = (_ZERO * (1 - sent) + sent - chosen.sign() + large).int()
        starts = torch.arange(0, blocks.numel(), BLOCK, dtype=torch.int32, device=values.device)
        positions = (columns + starts[:, None]).clamp_(max=size - 1)  # what lies beyond is padding, and so zero
        return Quantized((positions << _FLAG_BITS | flags).view(-1), to_bfloat16(levels), size)

    def entries(self, quantized: Quantized) -> Entries:
        """The positions of unpacked parts are distinct."""
        codes, levels = quantized.codes, from_bfloat16(quantized.scales)
        table = torch.nn.functional.pad(torch.cat([levels, -levels], dim=1), (0, _ZERO))
        places = codes >> _BLOCK_BITS & -(1 << _FLAG_BITS) | codes & (1 << _FLAG_BITS) - 1
        return Entries((codes >> _FLAG_BITS).long(), table.view(-1).index_select(0, places))

    def dequantize(self, quantized: Quantized) -> Tensor:
        dense = quantized.codes.new_zeros(quantized.size, dtype=torch.float32)
        self.add_to(dense, quantized, 1.0)
        return dense

    def add_to(self, target: Tensor, quantized: Quantized, factor: float) -> None:
        positions, values = self.entries(quantized)
        assert positions is not None
        target.scatter_add_(0, positions, values.mul_(factor).to(target.dtype))

    def pack(self, quantized: Quantized, length: int) -> Iterator[bytes]:
        codes, levels = quantized.codes.numpy().reshape(-1, self.top_k), quantized.scales.numpy()
        for start in range(0, quantized.size, length):
            blocks = slice(start // BLOCK, _blocks(start + length))
            sent = codes[blocks].reshape(-1)
            yield self._pack(sent[sent & _ZERO == 0] - (start << _FLAG_BITS), levels[blocks])

    def _pack(self, codes: NDArray[np.int32], levels: NDArray[np.int16]) -> bytes:
        gaps = np.diff(codes >> _FLAG_BITS, prepend=np.int32(-1)) - 1
        symbols = ((gaps & (1 << self._low_bits) - 1) << 2 | codes & 3).astype("<u2")
        fixed = np.unpackbits(symbols.view(np.uint8).reshape(-1, 2), axis=1, count=self._width, bitorder="little")
        stops = np.cumsum((gaps >> self._low_bits) + 1) - 1
        unary = np.zeros(stops[-1] + 1 if len(stops) else 0, np.uint8)
        unary[stops] = 1
        sections = (np.array(len(codes), "<u4"), levels, np.packbits(fixed), np.packbits(unary))
        return b"".join(section.tobytes() for section in sections)

    def unpack(self, parts: Sequence[bytes], sizes: Sequence[int]) -> Quantized:
        codes, levels = zip(*map(self._unpack, parts, sizes, accumulate(sizes, initial=0)), strict=True)
        return Quantized(torch.from_numpy(np.concatenate(codes)), torch.from_numpy(np.concatenate(levels)), sum(sizes))

    def _unpack(self, data: bytes, size: int, start: int) -> tuple[NDArray[np.int32], NDArray[np.int16]]:
        count = int.from_bytes(data[:4], "little")
        fixed_start = 4 + 4 * _blocks(size)
        unary_start = fixed_start + -(-count * self._width // 8)
        if count > _blocks(size) * self.top_k or not unary_start <= len(data) <= self.most_bytes(size):
            raise DamagedError("its length does not fit its count of values")
        raw = np.frombuffer(data, np.uint8)
        levels = raw[4:fixed_start].view("<i2").reshape(-1, 2)
        if (levels & 0x7F80 == 0x7F80).any():
            raise DamagedError("it holds values that are not finite")
        fixed = np.unpackbits(raw[fixed_start:unary_start], count=count * self._width).reshape(count, self._width)
        symbols = (fixed @ (1 << np.arange(self._width)).astype(np.float32)).astype(np.int32)  # exact, and by BLAS
        stops = np.flatnonzero(np.unpackbits(raw[unary_start:]).view(bool))
        if len(stops) != count:
            raise DamagedError("its positions do not match its count of values")
        ranks = np.arange(count)  # a stop's place, less its rank, is the sum of the high bits up to it
        positions = ((stops - ranks) << self._low_bits) + np.cumsum(symbols >> 2) + ranks
        if count and positions[-1] >= size:
            raise DamagedError("it has a position past the end")
        return (positions.astype(np.int32) + start) << _FLAG_BITS | symbols & 3, levels


def _means(magnitudes: Tensor, mask: Tensor) -> Tensor:
    """The mask is of zeros and ones, with which a CPU is faster than with booleans."""
    return (magnitudes * (mask / mask.sum(1, keepdim=True).clamp_(min=1))).sum(1, keepdim=True)
