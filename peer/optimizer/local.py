"""sync: local. Each peer takes optimizer steps of its own, and a step of the run merges their weight changes.

Two vectors in host memory keep the books:

    shared   the run's weights, the same to the bit at every peer
    anchor   what the model's weights would be without the progress that is in no step yet

That progress includes what the codec has held back. It stays in the model, so that the peer does not learn it again.
A cut and a merge write only these vectors, so both can happen while the model is in the middle of a batch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.peer.codecs.base import Vector, squares
from potluck.peer.codecs.scheme import Extras, shares_of
from potluck.peer.codecs.sparse import Entries, Sparse
from potluck.peer.errors import DamagedError, UsageError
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
        self._decay_due = True  # once for each contribution, however often it is cut
        self._behind = self.spoilt = False

    def shared_parameters(self) -> Iterator[Tensor]:
        return self.tensors.views(self._shared)

    def take_gradients(self, weight: float, lr_factor: float) -> None:
        if self._set_aside:
            raise UsageError("step() cannot be called inside shared_weights()")
        if limit := self.run.at(0).update.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.tensors.parameters, limit)
        self.inner.step(lr_factor)

    def _progress(self, piece: slice, device: torch.device | str = "cpu") -> Tensor:
        progress = torch.zeros(piece.stop - piece.start, device=device)
        for values, place in () if self.spoilt else self.tensors.within(piece):
            target = progress[place.start - piece.start : place.stop - piece.start]
            values = torch.zeros_like(target) if self._set_aside else values.to(target.device)
            torch.sub(values, self._anchor[place].to(target.device), out=target)
        return progress

    def cut(self, weight: float) -> Encoded:
        codec, parts, unsent, sent = self._scheme.codec, Spool.of((), self._scratch), 0.0, 0.0
        for index, piece in enumerate(self._scheme.pieces):
            try:
                part = encode(codec, progress := self._progress(piece, self.tensors.parameters[0].device))
            except torch.OutOfMemoryError:  # the batch under way may have filled the device
                part = encode(codec, progress := self._progress(piece))
            parts.put(index, part)
            places, values = self._values_in(part, piece)
            unsent, sent = unsent + min(float(progress.dot(progress)), 1e100), sent + squares(values)
            if isinstance(codec, Sparse) and self._decay_due:  # now, since later progress must not shrink with it
                self._anchor[piece].add_(progress.cpu(), alpha=1 - ERROR_DECAY)
                self._anchor.numpy()[piece][places] -= values * np.float32(1 - ERROR_DECAY)
        self._decay_due = False
        everything = np.packbits(np.ones(len(self.tensors.parameters), np.uint8)).tobytes()
        parts.put(len(parts), Extras(everything, self.tensors.changed_buffers(since=self._anchor_buffers)).as_part())
        # What is sent is at right angles to what is not, and new progress is taken to be so to the old.
        held_back = ERROR_DECAY * math.sqrt(max(unsent - sent, 0))
        carried = math.sqrt(unsent / max(unsent - self._held_back**2, unsent / 1e4, 1e-100))
        return Encoded(parts, weight, math.sqrt(sent), held_back=held_back, carried=carried)

    def _values_in(self, part: bytes, piece: slice) -> Entries | tuple[slice, Vector]:
        codec, size = self._scheme.codec, piece.stop - piece.start
        return codec.entries(part, size) if isinstance(codec, Sparse) else (slice(None), codec.decode(part, size))

    def settle(self, sent: Encoded) -> None:
        for piece, part in zip(self._scheme.pieces, sent.parts, strict=False):
            places, values = self._values_in(part, piece)
            self._anchor.numpy()[piece][places] += values
        self._held_back, self._decay_due = sent.held_back, True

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

    @contextmanager
    def _whole_or_given_up(self) -> Iterator[None]:
        """Ctrl-C can land here, and the difference of a half-changed model and anchor is no progress."""
        with ExitStack() as if_interrupted:
            if_interrupted.callback(self.give_up)
            yield
            if_interrupted.pop_all()

    def _views(self) -> Iterator[tuple[torch.nn.Parameter, Tensor, Tensor]]:
        return zip(self.tensors.parameters, self.tensors.views(self._anchor), self.shared_parameters(), strict=True)

    def refresh_model(self) -> None:
        if not self._behind or self._set_aside:
            return
        with self._whole_or_given_up():
            if self.spoilt or not self.trains:
                for parameter, shared in zip(self.tensors.parameters, self.shared_parameters(), strict=True):
                    parameter.copy_(shared)
            else:
                for parameter, anchor, shared in self._views():
                    parameter.sub_(anchor.to(parameter.device)).add_(shared.to(parameter.device))
            if self.trains:
                self._anchor.copy_(self._shared)
                state = self.inner.optimizer.state
                if self.spoilt and not all_finite(v for s in state.values() for v in s.values() if torch.is_tensor(v)):
                    state.clear()
            self.tensors.reset_buffers()
            self._anchor_buffers = self.tensors.shared_buffers
            self._behind = self.spoilt = False

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        self.refresh_model()
        if not self.trains or self._set_aside:
            yield
            return
        try:
            with self._whole_or_given_up():
                for parameter, anchor, shared in self._views():
                    anchor.sub_(parameter.cpu())
                    parameter.copy_(shared)
                self._set_aside = True
            yield
        finally:
            if self._set_aside:
                with self._whole_or_given_up():
                    for parameter, anchor, shared in self._views():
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
