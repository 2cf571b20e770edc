"""sync: local. Each peer takes optimizer steps of its own, and a step of the run merges their weight changes.

Two vectors in host memory keep the books:

    shared   the run's weights, the same to the bit at every peer
    anchor   what the model's weights would be without the progress that is in no step yet

That progress includes what the codec has held back. It stays in the model, so that the peer does not learn it again.
A cut and a merge write only these vectors, so both can happen while the model is in the middle of a batch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.peer.codecs.base import squares
from potluck.peer.codecs.scheme import Extras, shares_of
from potluck.peer.codecs.sparse import Sparse
from potluck.peer.errors import DamagedError
from potluck.peer.optimizer.encoding import encode
from potluck.peer.optimizer.inner import Inner
from potluck.peer.optimizer.modes import Encoded, Mode
from potluck.peer.optimizer.tensors import ModelTensors, all_finite
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.manifest import Run
from potluck.peer.storage.spool import Spool

ERROR_DECAY = 0.95  # what the sparse codec has held back grows stale; SparseLoCo's value


class LocalMode(Mode):
    steps_of_grace = 16

    def __init__(self, run: Run, tensors: ModelTensors, inner: Inner | None, trains: bool, scratch: Path) -> None:
        super().__init__(run, tensors, inner, trains, scratch)
        # A peer that does not train needs only one copy of the weights.
        self.changes_model = not trains and all(parameter.is_cpu for parameter in tensors.parameters)
        self._shared = tensors.new_vector()
        for view, parameter in zip(tensors.views(self._shared), tensors.parameters, strict=True):
            view.copy_(parameter.detach())
            if self.changes_model:  # under a storage of its own, or transformers would copy it to save it
                parameter.data = torch.from_numpy(view.numpy())
        self._momentum = tensors.new_vector() if run.rules.outer_momentum else torch.zeros(0)
        self._anchor = self._shared.clone() if trains else torch.zeros(0)
        self._anchor_buffers = tensors.shared_buffers
        self._set_aside = False  # the model shows the shared weights, and the anchor is minus the progress
        self._held_back = 0.0  # its norm, after the last contribution
        self._decay = 1.0  # that the next refresh owes the progress
        self._behind = self.spoilt = False

    def shared_parameters(self) -> Iterator[Tensor]:
        return self.tensors.views(self._shared)

    def take_gradients(self, weight: float, lr_factor: float) -> None:
        if limit := self.run.at(0).update.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.tensors.parameters, limit)
        self.inner.step(lr_factor)

    def _progress(self, piece: slice) -> Tensor:
        """On the model's device."""
        progress = torch.zeros(piece.stop - piece.start, device=self.tensors.parameters[0].device)
        for values, place in () if self.spoilt else self.tensors.within(piece):
            target = progress[place.start - piece.start : place.stop - piece.start]
            values = torch.zeros_like(target) if self._set_aside else values.to(target.device)
            torch.sub(values, self._anchor[place].to(target.device), out=target)
        return progress

    def cut(self, weight: float) -> Encoded:
        parts, total = Spool.of((), self._scratch), 0.0
        for index, piece in enumerate(self._scheme.pieces):
            progress = self._progress(piece)
            parts.put(index, encode(self._scheme.codec, progress))
            total += min(float(progress.dot(progress)), 1e100)
        everything = np.packbits(np.ones(len(self.tensors.parameters), np.uint8)).tobytes()
        parts.put(len(parts), Extras(everything, self.tensors.changed_buffers(since=self._anchor_buffers)).as_part())
        # New progress is taken to be at right angles to the old.
        carried = math.sqrt(total / max(total - self._held_back**2, total / 1e4, 1e-100))
        return Encoded(parts, weight, norm_before=math.sqrt(total), carried=carried)

    def settle(self, sent: Encoded) -> None:
        left = sent.norm_before**2
        for piece, values in self._scheme.decode(sent.parts):
            self._anchor.numpy()[piece] += values
            left -= squares(values)
        if isinstance(self._scheme.codec, Sparse):
            self._decay *= ERROR_DECAY
            self._held_back = ERROR_DECAY * math.sqrt(max(left, 0))

    def drop_unsent(self) -> None:
        self._held_back, self._set_aside, self._behind, self.spoilt = 0.0, False, True, True

    def apply(self, record: Record, result: Sequence[bytes]) -> None:
        """A trainer may take batches meanwhile, but must not refresh or show the model."""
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
        if not self._behind or self._set_aside:
            return
        if self.spoilt or not self.trains:
            for parameter, shared in zip(self.tensors.parameters, self.shared_parameters(), strict=True):
                parameter.copy_(shared)
        else:
            views = zip(
                self.tensors.parameters, self.tensors.views(self._anchor), self.shared_parameters(), strict=True
            )
            for parameter, anchor, shared in views:
                parameter.sub_(anchor.to(parameter.device))
                torch.add(shared.to(parameter.device), parameter, alpha=self._decay, out=parameter)
        if self.trains:
            self._anchor.copy_(self._shared)
            state = self.inner.optimizer.state
            if self.spoilt and not all_finite(v for s in state.values() for v in s.values() if isinstance(v, Tensor)):
                state.clear()
        self.tensors.reset_buffers()
        self._anchor_buffers, self._decay = self.tensors.shared_buffers, 1.0
        self._behind = self.spoilt = False

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        self.refresh_model()
        if not self.trains or self._set_aside:
            yield
            return
        views = list(zip(self.tensors.parameters, *map(self.tensors.views, (self._anchor, self._shared)), strict=True))
        for parameter, anchor, shared in views:
            anchor.sub_(parameter.cpu())
            parameter.copy_(shared)
        self._set_aside = True
        try:
            yield
        finally:
            if self._set_aside:
                for parameter, anchor, shared in views:
                    parameter.copy_(shared - anchor)
                self._anchor.copy_(self._shared)
                self._set_aside = False

    def shared_state(self) -> Any:
        return {"momentum": self._momentum}

    def load_shared(self, parameters: Sequence[Tensor], state: Any) -> None:
        momentum = state.get("momentum") if isinstance(state, dict) else None
        if not isinstance(momentum, Tensor) or momentum.shape != self._momentum.shape:
            raise DamagedError("its momentum is missing, or has the wrong shape")
        self._momentum.copy_(momentum)
        for view, value in zip(self.shared_parameters(), parameters, strict=True):
            view.copy_(value)
        self.drop_unsent()

    def own_state(self) -> Any:
        if not self.trains:
            return None
        unsent = [partial(self._progress, piece) for piece in self._scheme.pieces]
        return {"unsent": unsent, "optimizer": self.inner.state()}

    def load_own(self, state: Any) -> None:
        pieces = state.get("unsent") if isinstance(state, dict) else None
        if not (isinstance(pieces, list) and all(isinstance(piece, Tensor) and piece.ndim == 1 for piece in pieces)):
            raise DamagedError("its unsent progress is missing")
        if sum(map(len, pieces)) != len(self._shared):
            raise DamagedError("its unsent progress has the wrong length")
        self.inner.load(state.get("optimizer"))
        self.refresh_model()
        torch.cat(pieces, out=self._anchor)
        for parameter, progress in zip(self.tensors.parameters, self.tensors.views(self._anchor), strict=True):
            parameter.add_(progress.to(parameter.device))
        self._held_back = float(self._anchor.norm())
        self._anchor.copy_(self._shared)
