"""sync: gradients. A step is one optimizer step on the weighted mean of everyone's gradients."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.peer.codecs.scheme import Extras, shares_of
from potluck.peer.optimizer.encoding import encode
from potluck.peer.optimizer.inner import Inner
from potluck.peer.optimizer.modes import Encoded, Mode
from potluck.peer.optimizer.tensors import ModelTensors
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.manifest import Run
from potluck.peer.storage.spool import Spool


class GradientMode(Mode):
    changes_model = True
    steps_of_grace = 0

    def __init__(
        self, run: Run, tensors: ModelTensors, inner: Inner | None, trains: bool, scratch: Path, sum_on_host: bool
    ) -> None:
        super().__init__(run, tensors, inner, trains, scratch)
        # The sum is never kept in .grad itself: a bad batch could not be taken out of it, nor a batch weighted.
        self._sum = (
            tensors.new_vector("cpu" if sum_on_host else tensors.parameters[0].device) if trains else torch.zeros(0)
        )
        self._batches = self._batches_settled = 0
        self._last_touched = np.zeros(len(tensors.parameters), np.int64)

    def shared_parameters(self) -> Sequence[Tensor]:
        return self.tensors.parameters

    def take_gradients(self, weight: float, lr_factor: float) -> None:
        self._batches += 1
        for index, (parameter, total) in enumerate(
            zip(self.tensors.parameters, self.tensors.views(self._sum), strict=True)
        ):
            if parameter.grad is not None:
                total.add_(parameter.grad.to_dense().to(total.device), alpha=weight)
                self._last_touched[index] = self._batches

    def cut(self, weight: float) -> Encoded:
        touched = np.packbits(self._last_touched > self._batches_settled).tobytes()
        extras = Extras(touched, self.tensors.changed_buffers(since=self.tensors.shared_buffers))
        parts = Spool.of(
            (encode(self._scheme.codec, self._sum[p].cpu() / weight) for p in self._scheme.pieces), self._scratch
        )
        parts.put(len(parts), extras.as_part())
        return Encoded(parts, weight, self._scheme.norm(parts), self._batches)

    def settle(self, sent: Encoded) -> None:
        if sent.batches == self._batches:
            return self.drop_unsent()
        for piece, values in self._scheme.decode(sent.parts):
            self._sum[piece] -= torch.from_numpy(values * np.float32(sent.weight)).to(self._sum.device)
        self._batches_settled = sent.batches

    def drop_unsent(self) -> None:
        self._sum.zero_()
        self._batches_settled = self._batches

    def apply(self, record: Record, result: Sequence[bytes]) -> None:
        shares, gradient, squares = shares_of(record.members), self.tensors.new_vector(), 0.0
        for piece, values in self._scheme.decode_result(result, shares):
            gradient.numpy()[piece] = values
            squares += float(np.square(values, dtype=np.float64).sum())  # torch's norm varies with the thread count
        limit = self.run.at(0).update.max_grad_norm
        if limit and (scale := limit / (math.sqrt(squares) + 1e-6)) < 1:
            gradient *= scale

        extras = self._scheme.extras_in(result, len(shares))
        touched = np.unpackbits(np.bitwise_or.reduce([np.frombuffer(e.touched, np.uint8) for e in extras]))
        parameters = self.tensors.parameters
        for parameter, view, used in zip(parameters, self.tensors.views(gradient), touched, strict=False):
            if not used:
                parameter.grad = None  # torch then skips it, weight decay and all
            elif parameter.is_contiguous():
                parameter.grad = view.to(parameter.device)
            else:  # a fused optimizer takes the gradient's strides to be the parameter's
                parameter.grad = torch.empty_like(parameter).copy_(view)
        self.inner.step(record.lr_factor)
        for parameter in parameters:
            parameter.grad = None
        self.tensors.merge_buffers(extras, shares)
        self.tensors.reset_buffers()

    def refresh_model(self) -> None:
        """The model's parameters are the shared ones, so they are never behind."""

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        yield

    def shared_state(self) -> Any:
        return self.inner.state()

    def load_shared(self, parameters: Sequence[Tensor], state: Any) -> None:
        self.inner.load(state)
        for parameter, value in zip(self.tensors.parameters, parameters, strict=True):
            parameter.copy_(value)
        self.drop_unsent()

    def own_state(self) -> None:
        """Gradients are of no use once a step has passed, so their samples are dealt again instead."""

    def load_own(self, state: Any) -> None:
        """There is none to load."""
