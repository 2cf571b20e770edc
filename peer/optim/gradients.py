"""sync: gradients. A step is one optimizer step on the weighted mean of everyone's gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.peer.compression.base import squares
from potluck.peer.compression.scheme import Chunk, Extras, weights_of
from potluck.peer.optim.device import HOST, chunk_values, in_chunks, moved, on_device_or_host, zeros
from potluck.peer.optim.encoding import Encoded
from potluck.peer.optim.flat import Flat
from potluck.peer.optim.inner import Inner
from potluck.peer.optim.modes import Mode
from potluck.peer.optim.tensors import ModelTensors
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.manifest import Run

_STEP_VALUES = 2**22  # of the gradient at once, or one parameter. The same everywhere, since Muon stacks matrices


class GradientMode(Mode):
    """Makes one large-batch optimizer step from the peers' gradients, as one process would from all their samples.

    It follows DeDLOC (Diskin et al., 2021, arXiv:2106.10207): each peer accumulates at its own pace until the swarm has
    its target batch. Its one book is the weighted sum of this peer's gradients. That is never kept in .grad itself: a
    bad batch could not be taken out of it, nor a batch weighted.
    """

    changes_model, exact = True, False
    steps_of_grace = 0

    def __init__(self, run: Run, tensors: ModelTensors, inner: Inner | None, trains: bool, scratch: Path) -> None:
        super().__init__(run, tensors, inner, trains, scratch)
        self._sum = zeros(self.scheme.size if trains else 0, HOST)
        self._totals = list(tensors.views(self._sum)) if trains else []
        self._batches = self._batches_settled = 0
        self._last_touched = np.zeros(len(tensors.parameters), np.int64)

    @property
    def _sum_is_void(self) -> bool:
        return self._batches == self._batches_settled

    def move_books(self, device: torch.device) -> None:
        self._sum = zeros(self.scheme.size, device) if self._sum_is_void else self._sum.to(device)
        self._totals = list(self.tensors.views(self._sum))
        self.home = device

    def shared_parameters(self) -> Sequence[Tensor]:
        return self.tensors.parameters

    def _shared_shards(self) -> Iterator[Tensor]:
        flat = Flat(self.tensors.parameters)
        buffer = torch.empty(flat.longest_shard, dtype=torch.uint8, device=self.lane.device)
        return (flat.peek(place, buffer) for place in flat.shards)

    def take_gradients(self, weight: float, lr_factor: float, norm: float) -> None:
        if self._sum_is_void:
            self._sum.zero_()
        self._batches += 1
        totals, gradients = [], []
        for index, (parameter, total) in enumerate(zip(self.tensors.parameters, self._totals, strict=True)):
            if parameter.grad is None:
                continue
            self._last_touched[index], gradient = self._batches, parameter.grad.to_dense()
            if gradient.device == self.home:
                totals.append(total)
                gradients.append(gradient)
            else:
                for rows, total_rows in in_chunks(gradient, total):
                    total_rows.add_(moved(rows, self.home), alpha=weight)
        if totals:
            torch._foreach_add_(totals, gradients, alpha=weight)

    def prepare(self, weight: float, portion: float = 1.0) -> Encoded:
        touched = np.packbits(self._last_touched > self._batches_settled).tobytes()
        extras = Extras(touched, self.tensors.changed_buffers(since=self.tensors.shared_buffers))
        encoded = Encoded(self.scheme, self._scratch, weight, extras)
        encoded.batches = self._batches

        def encode(chunk: Chunk, device: torch.device) -> None:
            mean = moved(self._sum[chunk.place], device) / weight
            encoded.add(chunk, self.scheme.codec.quantize(mean), squares(mean))

        for chunk in self.scheme.chunks(chunk_values(self.home)):
            on_device_or_host(self.home, partial(encode, chunk))
            self.lane.tick()
        return encoded

    def acknowledge(self, sent: Encoded) -> None:
        self._batches_settled = sent.batches
        if not self._sum_is_void:
            sent.add_to(self._sum, -sent.weight)

    def drop_unsent(self) -> None:
        self._batches_settled = self._batches

    def apply(self, record: Record, result: Sequence[bytes]) -> None:
        shares, parameters = weights_of(record.members).shares, self.tensors.parameters
        extras = self.scheme.extras_in(result, len(shares))
        touched = np.unpackbits(np.bitwise_or.reduce([np.frombuffer(e.touched, np.uint8) for e in extras]))
        for parameter in parameters:
            parameter.grad = None  # torch skips those that stay so, weight decay and all
        for group, gradient in self._clipped_gradient(record, result):
            for index, view in zip(group, self.tensors.views(gradient, group), strict=True):
                if touched[index]:
                    parameters[index].grad = _like(parameters[index], view)
            self.inner.step_alike(record.lr_factor)
            for index in group:
                parameters[index].grad = None
        self.tensors.merge_buffers(extras, shares)
        self.tensors.reset_buffers()

    def _groups(self) -> list[range]:
        """The parameters that are stepped together. Small groups spare a whole copy of the gradient."""
        offsets, starts = self.tensors.offsets, [0]
        for index in range(1, len(offsets) - 1) if self.inner.separable else ():
            if offsets[index + 1] - offsets[starts[-1]] > _STEP_VALUES:
                starts.append(index)
        return list(map(range, starts, [*starts[1:], len(offsets) - 1]))

    def _clipped_gradient(self, record: Record, result: Sequence[bytes]) -> Iterator[tuple[range, Tensor]]:
        """For each group, its stretch of the flat vector, which is valid until the next."""
        weights, offsets, device = weights_of(record.members), self.tensors.offsets, self.lane.device
        scale, groups = 1.0, self._groups()
        if limit := self.run.at(0).update.max_grad_norm:
            norm = math.sqrt(self.scheme.check_result(result, weights)) if record.norm is None else record.norm
            scale = min(limit / (norm + 1e-6), 1.0)
        buffer = zeros(max(offsets[group.stop] - offsets[group.start] for group in groups), device)
        chunks, left = iter(self.scheme.chunks(chunk_values(device))), buffer[:0]
        for group in groups:
            filled, size = 0, offsets[group.stop] - offsets[group.start]
            while filled < size:
                if not len(left):
                    left = self._merged(result, record, next(chunks), device)
                    self.lane.tick()
                count = min(len(left), size - filled)
                torch.mul(left[:count], scale, out=buffer[filled : filled + count])
                left, filled = left[count:], filled + count
            yield group, buffer

    def refresh_model(self) -> None:
        """The model's parameters are the shared ones, so they are never behind."""

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        yield

    def shared_state(self) -> Any:
        return self.inner.state()

    def load_shared(self, read: Callable[[torch.device], Any]) -> None:
        self.inner.optimizer.state.clear()  # or there would be two for a while
        self.inner.load(read(self.lane.device))

    def own_state(self) -> None:
        """Gradients are of no use once a step has passed, so their samples are dealt again instead."""

    def load_own(self, state: Any) -> None:
        """There is none to load."""


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A fused optimizer takes the gradient's strides to be the parameter's."""
    return gradient.to(parameter.device) if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)
