"""The fingerprint of the shared weights: a root over the hashes of their shards, and a sketch of their values.

Local mode's weights are equal to the bit everywhere, so their bytes are hashed, and a shard from any donor can be
checked. In gradients mode unlike devices round differently, and the digest only tells like replicas that they agree.
There a shard is first folded, on its device, into the sum of each 1024 values' bits: nothing of the
model's size crosses to the host, and the step does not wait for a hash.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from potluck.peer.optim.device import HOST, moved, on_device_or_host
from potluck.peer.optim.flat import Flat
from potluck.peer.protocol.messages import SKETCH_SIZE, Fingerprint
from potluck.peer.storage.hashing import piece_hash, root_hash

_ROW = 1024


def _hash(shard: Tensor) -> str:
    return piece_hash(moved(shard, HOST).numpy().data)


class Mark(NamedTuple):
    """What a fingerprint needs of one shard of the parameters."""

    hash: str
    sums: list[float]
    norm: float


class Fingerprinter:
    """Takes the shards of the parameters, and then those of the buffers."""

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self._hashes: list[str] = []
        self._sketch = [0.0] * SKETCH_SIZE
        self._squares = 0.0

    def add_parameters(self, shard: Tensor, known: Mark | None = None) -> Mark:
        mark = known or on_device_or_host(shard.device, lambda device: self._mark(moved(shard, device)))
        self._hashes.append(mark.hash)
        self._sketch = [total + more for total, more in zip(self._sketch, mark.sums, strict=True)]
        self._squares += mark.norm**2
        return mark

    def _mark(self, shard: Tensor) -> Mark:
        values = shard.view(torch.float32)
        if len(values) % _ROW:
            values = torch.nn.functional.pad(values, (0, -len(values) % _ROW))
        figures = torch.cat([values.view(SKETCH_SIZE, -1).sum(1), torch.linalg.vector_norm(values)[None]])
        *sums, norm = moved(figures, HOST).tolist()
        hashed = shard if self._exact else values.view(torch.int64).view(-1, _ROW // 2).sum(1).view(torch.uint8)
        return Mark(_hash(hashed), sums, norm)

    def add_bytes(self, shard: Tensor) -> None:
        self._hashes.append(_hash(shard))

    def result(self) -> Fingerprint | None:
        """None if a parameter is not finite."""
        if not math.isfinite(self._squares):
            return None
        return Fingerprint(root_hash(self._hashes), tuple(self._sketch), math.sqrt(self._squares))


def fingerprint(
    shards: Iterable[Tensor],
    buffers: Iterable[Tensor],
    *,
    exact: bool,
    tick: Callable[[], None],
    known: dict[int, Mark] | None = None,
) -> Fingerprint | None:
    """`known` has the shards that have not changed since they were last read, and is given the others."""
    measured, flat, known = Fingerprinter(exact=exact), Flat(buffers), {} if known is None else known
    for number, shard in enumerate(shards):
        known[number] = measured.add_parameters(shard, known.get(number))
        tick()
    for place in flat.shards:
        measured.add_bytes(flat.read(place, torch.empty(flat.longest_shard, dtype=torch.uint8)))
    return measured.result()
