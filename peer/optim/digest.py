"""The fingerprint of the shared weights: a root over the hashes of their shards, and a sketch of their values.

Local mode's weights are equal to the bit everywhere, so their bytes are hashed, and a shard from any donor can be
checked. In gradients mode unlike devices round differently, and the digest only tells like replicas that they agree.
There a shard is first folded, on its device, into the sum of each 1024 values' bits: nothing of the
model's size crosses to the host, and the step does not wait for a hash.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from potluck.peer.optim.device import HOST, moved, on_device_or_host
from potluck.peer.optim.flat import Flat
from potluck.peer.protocol.messages import SKETCH_SIZE, Fingerprint
from potluck.peer.storage.hashing import piece_hash, root_hash

_ROW = 1024


class Fingerprinter:
    """Takes the shards of the parameters, and then those of the buffers."""

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self._hashes: list[str] = []
        self._sketch = [0.0] * SKETCH_SIZE
        self._squares = 0.0

    def add_parameters(self, shard: Tensor) -> None:
        on_device_or_host(shard.device, lambda device: self._add_parameters(moved(shard, device)))

    def _add_parameters(self, shard: Tensor) -> None:
        values = shard.view(torch.float32)
        if len(values) % _ROW:
            values = torch.nn.functional.pad(values, (0, -len(values) % _ROW))
        figures = torch.cat([values.view(SKETCH_SIZE, -1).sum(1), torch.linalg.vector_norm(values)[None]])
        *sums, norm = moved(figures, HOST).tolist()
        self.add_bytes(shard if self._exact else values.view(torch.int64).view(-1, _ROW // 2).sum(1).view(torch.uint8))
        self._sketch = [total + more for total, more in zip(self._sketch, sums, strict=True)]
        self._squares += norm**2

    def add_bytes(self, shard: Tensor) -> None:
        self._hashes.append(piece_hash(moved(shard, HOST).numpy().data))

    def result(self) -> Fingerprint | None:
        """None if a parameter is not finite."""
        if not math.isfinite(self._squares):
            return None
        return Fingerprint(root_hash(self._hashes), tuple(self._sketch), math.sqrt(self._squares))


def fingerprint(
    shards: Iterable[Tensor], buffers: Iterable[Tensor], *, exact: bool, tick: Callable[[], None]
) -> Fingerprint | None:
    measured, flat = Fingerprinter(exact=exact), Flat(buffers)
    for shard in shards:
        measured.add_parameters(shard)
        tick()
    for place in flat.shards:
        measured.add_bytes(flat.read(place, torch.empty(flat.longest_shard, dtype=torch.uint8)))
    return measured.result()
