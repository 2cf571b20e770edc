"""sync: local. Each peer takes optimizer steps of its own, and a step of the run merges their weight changes.

Three vectors in host memory keep the books:

    shared   the run's weights, the same to the bit at every peer
    anchor   what the model's weights would be without the progress that is in no step yet
    error    what the codec has held back of the progress that is

A cut and a merge touch only these, so both can happen while the model is in the middle of a batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.peer.codecs.scheme import Extras, shares_of
from potluck.peer.errors import DamagedError
from potluck.peer.optimizer.inner import Inner
from potluck.peer.optimizer.modes import Encoded, Mode
from potluck.peer.optimizer.tensors import ModelTensors, all_finite
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.manifest import Run

ERROR_DECAY = 0.95  # what the codec has held back grows stale; SparseLoCo's value


class LocalMode(Mode):
    changes_model = False
    steps_of_grace = 16

    def __init__(self, run: Run, tensors: ModelTensors, inner: Inner | None, trains: bool) -> None:
        super().__init__(run, tensors, inner, trains)
        self._shared = tensors.new_vector()
        for view, parameter in zip(tensors.views(self._shared), tensors.parameters, strict=True):
            view.copy_(parameter.detach())
        self._momentum = tensors.new_vector() if run.rules.outer_momentum else torch.zeros(0)
        self._anchor = self._shared.clone() if trains else torch.zeros(0)
        self._error = torch.zeros_like(self._anchor)
        self._anchor_buffers = tensors.shared_buffers
        self._set_aside: Tensor | None = None  # the model's progress, while it shows the shared weights
        self._behind = self.spoilt = False

    def shared_parameters(self) -> Iterator[Tensor]:
        return self.tensors.views(self._shared)

    def take_gradients(self, weight: float, lr_factor: float) -> None:
        if limit := self.run.at(0).update.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.tensors.parameters, limit)
        self.inner.step(lr_factor)

    def _plus_progress(self, vector: Tensor) -> Tensor:
        if not self.spoilt:
            views = zip(self.tensors.parameters, *map(self.tensors.views, (self._anchor, vector)), strict=True)
            for parameter, anchor, total in views:
                total += parameter.detach().cpu() - anchor
            if self._set_aside is not None:
                vector += self._set_aside
        return vector

    def cut(self, weight: float) -> Encoded | None:
        unsent = self._plus_progress(self._error.clone())
        if not all_finite([unsent]):
            return None
        everything = np.packbits(np.ones(len(self.tensors.parameters), np.uint8)).tobytes()
        extras = Extras(everything, self.tensors.changed_buffers(since=self._anchor_buffers))
        carried = float((unsent.norm() / torch.dist(unsent, self._error)).nan_to_num(1.0).clamp(max=1e6))
        return Encoded(self._scheme.encode(unsent.numpy(), 1.0, extras), weight, vector=unsent, carried=carried)

    def settle(self, sent: Encoded) -> None:
        assert sent.vector is not None
        vector, error, anchor = sent.vector.numpy(), self._error.numpy(), self._anchor.numpy()
        for piece, values in self._scheme.decode(sent.parts):
            anchor[piece] += vector[piece] - error[piece]
            error[piece] = (vector[piece] - values) * np.float32(ERROR_DECAY)

    def drop_unsent(self) -> None:
        self._error.zero_()
        self._set_aside, self._behind, self.spoilt = None, True, True

    def apply(self, record: Record, result: Sequence[bytes]) -> None:
        shares, shared, momentum = shares_of(record.members), self._shared.numpy(), self._momentum.numpy()
        rate, carry = np.float32(self.run.rules.outer_learning_rate), np.float32(self.run.rules.outer_momentum)
        with np.errstate(all="ignore"):  # the caller checks the weights
            for piece, change in self._scheme.decode_result(result, shares):
                if carry:
                    momentum[piece] = momentum[piece] * carry + change
                    change = change + momentum[piece] * carry
                shared[piece] += change * rate
        self.tensors.merge_buffers(self._scheme.extras_in(result, len(shares)), shares)
        self._behind = True

    def refresh_model(self) -> None:
        if not self._behind:
            return
        if self.spoilt or not self.trains:
            for parameter, shared in zip(self.tensors.parameters, self.shared_parameters(), strict=True):
                parameter.copy_(shared)
        else:
            views = zip(
                self.tensors.parameters, self.tensors.views(self._anchor), self.shared_parameters(), strict=True
            )
            for parameter, anchor, shared in views:
                parameter.sub_(anchor.to(parameter.device)).add_(shared.to(parameter.device))
        if self.trains:
            self._anchor.copy_(self._shared)
            state = self.inner.optimizer.state
            if self.spoilt and not all_finite(v for s in state.values() for v in s.values() if isinstance(v, Tensor)):
                state.clear()
        self.tensors.reset_buffers()
        self._anchor_buffers = self.tensors.shared_buffers
        self._behind = self.spoilt = False

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        self.refresh_model()
        if self.trains:
            progress = self._plus_progress(self.tensors.new_vector())
            self._behind = self.spoilt = True
            self.refresh_model()
            self._set_aside = progress
        try:
            yield
        finally:
            if self._set_aside is not None:
                for parameter, view in zip(self.tensors.parameters, self.tensors.views(self._set_aside), strict=True):
                    parameter.add_(view.to(parameter.device))
                self._set_aside = None

    def shared_state(self) -> Any:
        return {"momentum": self._momentum}

    def load_shared(self, parameters: Sequence[Tensor], state: Any) -> None:
        self._momentum.copy_(_vector_like(self._momentum, state, "momentum"))
        for view, value in zip(self.shared_parameters(), parameters, strict=True):
            view.copy_(value)
        self.drop_unsent()

    def own_state(self) -> Any:
        if not self.trains:
            return None
        return {"error_feedback": self._plus_progress(self._error.clone()), "optimizer": self.inner.state()}

    def load_own(self, state: Any) -> None:
        error = _vector_like(self._error, state, "error_feedback")
        self.inner.load(state.get("optimizer"))
        self._error.copy_(error)


def _vector_like(template: Tensor, state: Any, key: str) -> Tensor:
    vector = state.get(key) if isinstance(state, dict) else None
    if not isinstance(vector, Tensor) or vector.shape != template.shape:
        raise DamagedError(f"its {key} is missing, or has the wrong shape")
    return vector
