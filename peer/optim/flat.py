"""Tensors laid end to end, and split into shards that are the same whatever a peer's devices."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from potluck.peer.checkpoint import archive
from potluck.peer.compression.base import ALIGNMENT
from potluck.peer.protocol.manifest import TensorSpec

_ALIGNMENT_BYTES = 4 * ALIGNMENT  # so float32 parameters lie as they do in the flat vector


@dataclass(frozen=True)
class Computed:
    """A float32 vector that is made only while it is read."""

    length: int
    make: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return 4 * self.length


Stored = Tensor | Computed


def spec_of(name: str, tensor: Stored) -> TensorSpec:
    if isinstance(tensor, Computed):
        return TensorSpec(name, (tensor.length,), "float32")
    return TensorSpec(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def bytes_of(tensor: Stored) -> Tensor:
    """A view, if the tensor is contiguous."""
    made = tensor.make() if isinstance(tensor, Computed) else tensor
    return made.detach().contiguous().view(-1).view(torch.uint8)


class Flat:
    """Places are in bytes. Each tensor is padded with zeros to a multiple of 256."""

    def __init__(self, tensors: Iterable[Stored]) -> None:
        self._tensors = list(tensors)
        self._offsets = [0, *accumulate(t.nbytes + -t.nbytes % _ALIGNMENT_BYTES for t in self._tensors)]
        size, step = self._offsets[-1], archive.SHARD_BYTES
        self.shards = [slice(start, min(start + step, size)) for start in range(0, size, step)]
        self.longest_shard = min(size, step)

    def _runs(self, place: slice) -> Iterator[tuple[Stored, slice, slice]]:
        """Each tensor that reaches into `place`, which of its bytes do, and where in it they and their padding lie."""
        first, last = bisect.bisect(self._offsets, place.start) - 1, bisect.bisect_left(self._offsets, place.stop)
        for index in range(first, last):
            tensor, offset = self._tensors[index], self._offsets[index]
            start, stop = max(place.start, offset), min(place.stop, self._offsets[index + 1])
            if start < stop:
                inside = slice(start - offset, min(stop - offset, tensor.nbytes))
                yield tensor, inside, slice(start - place.start, stop - place.start)

    def read(self, place: slice, buffer: Tensor) -> Tensor:
        """Copies into the start of `buffer`, on any device."""
        for tensor, inside, there in self._runs(place):
            end = there.start + inside.stop - inside.start
            buffer[there.start : end].copy_(bytes_of(tensor)[inside])
            if end < there.stop:
                buffer[end : there.stop].zero_()
        return buffer[: place.stop - place.start]

    def peek(self, place: slice, buffer: Tensor) -> Tensor:
        """The same, but without a copy where one tensor on the buffer's device holds all of `place`."""
        tensor, inside, _ = next(self._runs(place))
        if isinstance(tensor, Tensor) and inside.stop - inside.start == place.stop - place.start:
            view = bytes_of(tensor)[inside]
            if view.device == buffer.device and view.storage_offset() % 8 == 0:
                return view
        return self.read(place, buffer)

    def write(self, place: slice, source: Tensor) -> None:
        for tensor, inside, there in self._runs(place):
            assert isinstance(tensor, Tensor)
            raw = bytes_of(tensor)
            raw[inside].copy_(source[there.start : there.start + inside.stop - inside.start])
            if not tensor.is_contiguous():
                tensor.detach().copy_(raw.view(tensor.dtype).view(tensor.shape))
