"""A contribution on its way from a device to its file."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from potluck.peer.compression.base import Quantized
from potluck.peer.compression.scheme import Chunk, Extras, Scheme
from potluck.peer.compression.sparse import Sparse
from potluck.peer.optim.device import HOST, moved, on_device_or_host, visiting
from potluck.peer.storage.spool import Spool


class Encoded:
    """A contribution as it was sent: if a record names it, exactly this much comes off the unsent work.

    Dense chunks go straight to the file. Sparse ones are small but slow to pack, so they are kept, and are packed while
    training goes on.
    """

    def __init__(
        self, scheme: Scheme, folder: Path, weight: float, extras: Extras, filled: range | None = None
    ) -> None:
        self._scheme = scheme
        self.place = scheme.place.start, scheme.place.stop
        self.weight = weight
        self.parts = Spool.create(folder)
        self.parts.put(scheme.part_count - 1, extras.as_part())
        self.filled = filled or range(len(scheme.sizes))  # the other parts are empty
        self.portion = len(self.filled) / len(scheme.sizes) if filled else 1.0
        for number in range(len(scheme.sizes)):
            if number not in self.filled:
                self.parts.put(number, b"")
        self._chunks: list[tuple[Chunk, Quantized | None]] = []
        self.squares = 0.0
        self.batches = 0  # gradients: how many had been taken
        self.held_back = 0.0  # local: the norm of what stays unsent
        self.carried = 1.0  # local: the norm of the unsent progress, over that of the new progress in it

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    @property
    def packed(self) -> bool:
        return len(self.parts) == self._scheme.part_count

    def add(self, chunk: Chunk, quantized: Quantized, squares: float) -> None:
        on_host, kept = quantized.map(partial(moved, device=HOST)), isinstance(self._scheme.codec, Sparse)
        self._chunks.append((chunk, on_host if kept else None))
        self.squares += squares
        if not kept:
            self._pack(chunk, on_host)

    def _pack(self, chunk: Chunk, quantized: Quantized) -> None:
        for index, part in zip(chunk.parts, self._scheme.codec.pack(quantized, self._scheme.length), strict=True):
            self.parts.put(index, part)

    def pack(self, tick: Callable[[], None]) -> None:
        """The chunks that were kept. It touches no device."""
        for chunk, kept in self._chunks:
            if kept:
                self._pack(chunk, kept)
                tick()

    def add_to(self, vector: Tensor, factor: float) -> None:
        """Its values, as every peer decodes them."""
        codec = self._scheme.codec

        def add(quantized: Quantized, target: Tensor, device: torch.device) -> None:
            with visiting(target, device) as there:
                codec.add_to(there, quantized.map(partial(moved, device=device)), factor)

        for chunk, kept in self._chunks:
            quantized = kept or codec.unpack([self.parts[index] for index in chunk.parts], chunk.sizes)
            on_device_or_host(vector.device, partial(add, quantized, vector[chunk.place]))
