"""Codecs that send every value. A part is its blocks' codes, and then a scale for each block."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from potluck.peer.compression.base import ALIGNMENT, Codec, Quantized, from_bfloat16, to_bfloat16
from potluck.peer.errors import DamagedError


def _power_of_two(exponents: Tensor) -> Tensor:
    """From their bits, since a device's pow need not be exact."""
    return ((exponents + 127) << 23).view(torch.float32)


class DenseCodec(Codec):
    """Sends every value, in blocks that each have a scale of their own. A part's length follows from its size."""

    usual_part = 2**15
    code_type: torch.dtype
    scale_type: torch.dtype
    scales_per_block = 1

    def most_bytes(self, size: int) -> int:
        return size * self.code_type.itemsize + size // ALIGNMENT * self.scales_per_block * self.scale_type.itemsize

    def pack(self, quantized: Quantized, length: int) -> Iterator[bytes]:
        codes, scales, blocks = quantized.codes.numpy(), quantized.scales.numpy(), length // ALIGNMENT
        for start in range(0, len(codes), blocks):
            yield b"".join(section[start : start + blocks].reshape(-1).data for section in (codes, scales))

    def unpack(self, parts: Sequence[bytes], sizes: Sequence[int]) -> Quantized:
        codes, scales = [], []
        for part, size in zip(parts, sizes, strict=True):
            if len(part) != self.most_bytes(size):
                raise DamagedError(f"it has {len(part)} bytes instead of {self.most_bytes(size)}")
            raw = np.frombuffer(part, np.uint8)
            end = size * self.code_type.itemsize
            codes.append(raw[:end])
            scales.append(raw[end:])
        return Quantized(
            torch.from_numpy(np.concatenate(codes)).view(self.code_type).view(-1, ALIGNMENT),
            torch.from_numpy(np.concatenate(scales)).view(self.scale_type)[:, None],
            sum(sizes),
        )


class Float32(DenseCodec):
    code_type = torch.float32
    scale_type = torch.uint8
    scales_per_block = 0

    def quantize(self, values: Tensor) -> Quantized:
        return Quantized(values.view(-1, ALIGNMENT), values.new_empty(0, dtype=self.scale_type), len(values))

    def dequantize(self, quantized: Quantized) -> Tensor:
        return quantized.codes.view(-1)


class Float16(DenseCodec):
    """Each block is scaled by a power of two to the top of float16's range, so nothing overflows or flushes to 0."""

    code_type, scale_type = torch.float16, torch.int8

    def quantize(self, values: Tensor) -> Quantized:
        blocks = values.view(-1, ALIGNMENT)
        peaks = blocks.abs().amax(1, keepdim=True)
        exponents = ((peaks.view(torch.int32) >> 23) - 127 - 14).clamp_(-126, 113)
        return Quantized((blocks * _power_of_two(-exponents)).half(), exponents.to(torch.int8), len(values))

    def dequantize(self, quantized: Quantized) -> Tensor:
        return quantized.codes.float().mul_(_power_of_two(quantized.scales.int())).view(-1)


class Int8(DenseCodec):
    """Each block is rounded to 255 even levels between its own extremes."""

    code_type, scale_type = torch.int8, torch.int16

    def quantize(self, values: Tensor) -> Quantized:
        blocks = values.view(-1, ALIGNMENT)
        scales = to_bfloat16(blocks.abs().amax(1, keepdim=True) / 127, round_up=True).clamp_(min=1)
        return Quantized((blocks / from_bfloat16(scales)).round_().to(torch.int8), scales, len(values))

    def dequantize(self, quantized: Quantized) -> Tensor:
        return quantized.codes.float().mul_(from_bfloat16(quantized.scales)).view(-1)
