"""How a step's contributions are cut into parts: a stretch of the flat vector in even pieces, then one of extras."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np

from potluck.peer.compression.base import ALIGNMENT, Codec, bundle, sent_by, unbundle
from potluck.peer.compression.dense import Float16, Float32, Int8
from potluck.peer.compression.merging import Merge, Reduced, Weights
from potluck.peer.compression.sparse import Sparse
from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.errors import DamagedError
from potluck.peer.protocol.assignments import Sender, senders_of
from potluck.peer.protocol.history import Member, Record
from potluck.peer.protocol.layouts import BLOCK, DENSE, Layout, layout_of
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


def merge_of(rules: CollaborativeArguments, planned: Layout | None = None) -> Merge:
    if codec := _DENSE.get(rules.compression):
        return Merge(codec)
    layout = layout_of(rules, planned)
    if layout.top_k == DENSE:
        return Merge(Int8())
    return Merge(Sparse(layout.top_k), Sparse(layout.result_top_k) if layout.result_top_k else Int8(), layout.gathered)


def offsets_of(model: ModelSpec) -> list[int]:
    """Where each parameter starts in the flat vector, and last the vector's length."""
    return [0, *accumulate(-(-parameter.size // ALIGNMENT) * ALIGNMENT for parameter in model.parameters)]


def weights_of(members: Sequence[Member], *, compares_all: bool = False) -> Weights:
    return weights_for(senders_of(members), compares_all=compares_all)


def weights_for(senders: Sequence[Sender], *, compares_all: bool = False) -> Weights:
    """The reducers compare the contributions with the ordinary ones' unit vectors if asked, or if one is an outlier."""
    weights = [each.weight * (each.outlier.trust if each.outlier else 1) for each in senders]
    total = 0.0
    for weight in weights:  # sum() rounds differently from Python 3.12 on
        total += weight
    probes = [0.0 if each.outlier or each.norm < 1e-30 else 1 / each.norm for each in senders]
    return Weights(
        [float(np.float32(weight / total)) for weight in weights],
        [each.outlier.scale if each.outlier else 1.0 for each in senders],
        probes if compares_all or any(each.outlier for each in senders) else (),
    )


class Scheme:
    """Says how a step's contributions are encoded, cut into parts and merged, and how long each part may be.

    It depends only on the run's manifest and the plan in the step before, so all members have the same one.
    """

    def __init__(self, run: Run, parent: Record | None = None) -> None:
        self._model = run.manifest.model
        self.is_local = run.rules.sync == "local"
        self.planned = parent.layout if parent and run.rules.sparse_top_k == "auto" else None
        self.merge = merge_of(run.rules, self.planned)
        self.codec = self.merge.codec
        self.size = offsets_of(self._model)[-1]
        self.snapshot_bytes = self.size * (4 if self.is_local else 12)  # roughly, as with AdamW
        blocks = -(-self.size // BLOCK)
        fragments = max(min(self.planned.fragments, blocks), 1) if self.planned else 1
        fragment = self.planned.fragment % fragments if self.planned else 0
        start, stop = (min(blocks * cut // fragments * BLOCK, self.size) for cut in (fragment, fragment + 1))
        self.place, size = slice(start, stop), stop - start  # what the step exchanges of the flat vector
        length = max(size // _AMPLE_PARTS, self.codec.usual_part)
        self.length = -(-min(length, size // _FEWEST_PARTS + 1, 4 * self.codec.usual_part) // BLOCK) * BLOCK
        self.sizes = [min(self.length, size - first) for first in range(0, size, self.length)]
        self.part_count = len(self.sizes) + 1

    def chunks(self, most_values: int, only: range | None = None) -> list[Chunk]:
        count, chunks, parts = max(most_values // self.length, 1), [], only or range(len(self.sizes))
        for first in parts[::count]:
            sizes, start = self.sizes[first : min(first + count, parts.stop)], self.place.start + first * self.length
            chunks.append(Chunk(slice(start, start + sum(sizes)), range(first, first + len(sizes)), sizes))
        return chunks

    def _part_limits(self, senders: int) -> list[int]:
        extras = 32 + len(self._model.parameters) + sum(16 + 8 * buffer.size for buffer in self._model.buffers)
        counts = {senders, min(senders, self.merge.gathered or 1)}  # fewer senders can give the longer result
        limits = {size: max(self.merge.result_bytes(size, count) for count in counts) for size in set(self.sizes)}
        return [*(limits[size] for size in self.sizes), senders * extras]

    def longest_part(self, number: int) -> int:
        """Of a contribution."""
        return self.codec.most_bytes(self.sizes[number]) if number < len(self.sizes) else self._part_limits(1)[-1]

    def most_bytes(self, senders: int) -> int:
        """The longest that a whole result can be."""
        return sum(self._part_limits(senders))

    def parts_per_message(self, reducers: int) -> int:
        """A message costs as much as a megabyte does. But each is a sign of life, which a thin link must give often."""
        part = self.codec.most_bytes(self.length)
        message = min(max(part * self.part_count // 100, _MESSAGE_BYTES[0]), _MESSAGE_BYTES[1])
        return max(min(message // part, self.part_count // (_FEWEST_MESSAGES * reducers)), 1)

    def longest_message(self, senders: int) -> int:
        return sum(limit + 16 for limit in sorted(self._part_limits(senders))[-self.parts_per_message(1) :])

    def is_gathered(self, index: int, senders: int) -> bool:
        return index == len(self.sizes) or self.merge.gathers(senders)

    def reduce(self, index: int, parts: Sequence[bytes], weights: Weights) -> Reduced:
        if index < len(self.sizes):
            return self.merge.reduce(parts, weights, self.sizes[index])
        for sender, part in enumerate(parts):
            with sent_by(sender):
                self._open_extras(part)
        return Reduced(bundle(parts), 0.0, [0.0] * len(parts))

    def check_result_part(self, index: int, part: bytes, weights: Weights) -> float:
        """Returns its sum of squares."""
        if index < len(self.sizes):
            return self.merge.measure(part, weights, self.sizes[index])
        self.extras_in([part], len(weights.shares))
        return 0.0

    def check_result(self, result: Sequence[bytes], weights: Weights) -> float:
        """Returns its sum of squares."""
        if len(result) != self.part_count or not weights.shares:
            raise DamagedError("it does not have the parts of a result")
        return sum(self.check_result_part(index, part, weights) for index, part in enumerate(result))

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
