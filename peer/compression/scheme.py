"""How a run's contributions are cut into parts: the flat vector in even pieces, then one part of extras."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from potluck.peer.compression.base import ALIGNMENT, Codec, bundle, sent_by, unbundle
from potluck.peer.compression.dense import Float16, Float32, Int8
from potluck.peer.compression.merging import (
    MOST_GATHERED,
    MeanOverSenders,
    Merge,
    Reduced,
    Scales,
    Shares,
    WeightedMean,
)
from potluck.peer.compression.sparse import BLOCK, Sparse
from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.errors import DamagedError
from potluck.peer.protocol.history import Member
from potluck.peer.protocol.manifest import ModelSpec, Run
from potluck.peer.protocol.signing import MALFORMED

# More parts share the work out more evenly, and leave less to do after the last one has come.
_FEWEST_PARTS, _AMPLE_PARTS = 8, 256
_MESSAGE_BYTES, _FEWEST_MESSAGES = (2**18, 2**21 + 2**17), 12  # to each reducer
_DENSE: dict[str | None, Codec] = {"none": Float32(), "fp16": Float16(), "int8": Int8()}


class Extras(msgspec.Struct, frozen=True, array_like=True):
    """What a contribution holds beside the vector."""

    touched: bytes  # a bit for each parameter that had a gradient
    buffers: dict[int, bytes]  # those that changed, as float64 or int64

    def as_part(self) -> bytes:
        return msgspec.msgpack.encode(self)


class Chunk(NamedTuple):
    """Consecutive parts, which are encoded or decoded at once."""

    place: slice  # in the flat vector
    parts: range
    sizes: list[int]


def codec_of(rules: CollaborativeArguments) -> Codec:
    return _DENSE.get(rules.compression) or Sparse(rules.sparse_top_k)


def merge_of(codec: Codec) -> Merge:
    return MeanOverSenders(codec) if isinstance(codec, Sparse) else WeightedMean(codec)


def offsets_of(model: ModelSpec) -> list[int]:
    """Where each parameter starts in the flat vector, and last the vector's length."""
    return [0, *accumulate(-(-parameter.size // ALIGNMENT) * ALIGNMENT for parameter in model.parameters)]


def shares_of(members: Sequence[Member]) -> Shares:
    weights = [m.work.weight * (m.outlier.trust if m.outlier else 1) for m in members if m.work]
    total = 0.0
    for weight in weights:  # sum() rounds differently from Python 3.12 on
        total += weight
    return [float(np.float32(weight / total)) for weight in weights]


def scales_of(members: Sequence[Member]) -> Scales:
    return [member.outlier.scale if member.outlier else 1.0 for member in members if member.work]


class Scheme:
    """Says how a run's contributions are encoded, cut into parts and merged, and how long each part may be.

    It depends only on the run's manifest, so all members have the same one.
    """

    def __init__(self, run: Run) -> None:
        self._model = run.manifest.model
        self.codec = codec_of(run.rules)
        self.merge = merge_of(self.codec)
        self.size = offsets_of(self._model)[-1]
        self.snapshot_bytes = self.size * (12 if run.rules.sync == "gradients" else 4)  # roughly, as with AdamW
        length = max(self.size // _AMPLE_PARTS, self.codec.usual_part)
        self.length = -(-min(length, self.size // _FEWEST_PARTS + 1, 4 * self.codec.usual_part) // BLOCK) * BLOCK
        self.sizes = [min(self.length, self.size - start) for start in range(0, self.size, self.length)]
        self.part_count = len(self.sizes) + 1

    def chunks(self, most_values: int) -> list[Chunk]:
        count, chunks = max(most_values // self.length, 1), []
        for first in range(0, len(self.sizes), count):
            sizes, start = self.sizes[first : first + count], first * self.length
            chunks.append(Chunk(slice(start, start + sum(sizes)), range(first, first + len(sizes)), sizes))
        return chunks

    def _part_limits(self, senders: int) -> list[int]:
        extras = 32 + len(self._model.parameters) + sum(16 + 8 * buffer.size for buffer in self._model.buffers)
        counts = {senders, min(senders, MOST_GATHERED)}  # fewer senders can give the longer result
        limits = {size: max(self.merge.result_bytes(size, count) for count in counts) for size in set(self.sizes)}
        return [*(limits[size] for size in self.sizes), senders * extras]

    def most_bytes(self, senders: int) -> int:
        """The longest that a whole result can be."""
        return sum(self._part_limits(senders))

    def parts_per_message(self, reducers: int) -> int:
        """A message costs as much as a megabyte does. But each is a sign of life, which a thin link must give often."""
        part = self.codec.most_bytes(self.length)
        message = min(max(part * self.part_count // 100, _MESSAGE_BYTES[0]), _MESSAGE_BYTES[1])
        return max(min(message // part, self.part_count // (_FEWEST_MESSAGES * reducers)), 1)

    def longest_message(self, senders: int) -> int:
        return sum(limit + 8 for limit in sorted(self._part_limits(senders))[-self.parts_per_message(1) :])

    def is_gathered(self, index: int, senders: int) -> bool:
        return index == len(self.sizes) or self.merge.gathers(senders)

    def reduce(self, index: int, parts: Sequence[bytes], shares: Shares, scales: Scales = ()) -> Reduced:
        if index < len(self.sizes):
            return self.merge.reduce(parts, shares, self.sizes[index], scales)
        for sender, part in enumerate(parts):
            with sent_by(sender):
                self._open_extras(part)
        return Reduced(bundle(parts), 0.0, [0.0] * len(parts))

    def products(self, index: int, parts: Sequence[bytes], members: Sequence[Member]) -> list[float]:
        """In one sound part, each outlier's inner product with the sum of the ordinary contributions' unit vectors."""
        senders = [(member.outlier, member.work.norm) for member in members if member.work]
        if index == len(self.sizes) or not any(outlier for outlier, _ in senders):
            return [0.0] * len(parts)
        size = self.sizes[index]
        ordinary = torch.zeros(size, dtype=torch.float64)
        for part, (outlier, norm) in zip(parts, senders, strict=True):
            if not outlier and norm > 1e-30:
                ordinary.add_(self.codec.decode(part, size), alpha=1 / norm)
        return [
            float(self.codec.decode(part, size).double() @ ordinary) if outlier else 0.0
            for part, (outlier, _) in zip(parts, senders, strict=True)
        ]

    def check_result_part(self, index: int, part: bytes, senders: int) -> float:
        """Returns its sum of squares."""
        if index < len(self.sizes):
            return self.merge.measure(part, senders, self.sizes[index])
        self.extras_in([part], senders)
        return 0.0

    def check_result(self, result: Sequence[bytes], senders: int) -> float:
        """Returns its sum of squares."""
        if len(result) != self.part_count or not senders:
            raise DamagedError("it does not have the parts of a result")
        return sum(self.check_result_part(index, part, senders) for index, part in enumerate(result))

    def extras_in(self, result: Sequence[bytes], senders: int) -> list[Extras]:
        return [self._open_extras(part) for part in unbundle(result[-1], senders)]

    def _open_extras(self, part: bytes) -> Extras:
        try:
            extras = msgspec.msgpack.decode(part, type=Extras)
        except MALFORMED as error:
            raise DamagedError(f"it is malformed: {error}") from None
        buffers = self._model.buffers
        if len(extras.touched) != -(-len(self._model.parameters) // 8):
            raise DamagedError("it is for another number of parameters")
        for index, data in extras.buffers.items():
            if not 0 <= index < len(buffers) or len(data) != 8 * buffers[index].size:
                raise DamagedError("it has a buffer of the wrong shape")
            if "float" in buffers[index].dtype and not np.isfinite(np.frombuffer(data, "<f8")).all():
                raise DamagedError("it has a buffer that is not finite")
        return extras
