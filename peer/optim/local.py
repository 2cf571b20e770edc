"""sync: local. Each peer takes optimizer steps of its own, and a step of the run merges their changes.

Two flat vectors keep the books:

    shared   the run's weights, the same to the bit at every peer
    anchor   what the model's weights would be without the progress that is in no step yet

That progress includes what the codec has held back. It stays in the model, so that the peer does not learn it again.
In company, a sparse run damps each piece of progress once before it is sent, so a third vector says roughly how much
of the progress is damped already. Preparing and merging write only these vectors, so both can happen while
the model is in the middle of a batch.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.peer.compression.base import squares
from potluck.peer.compression.scheme import Chunk, Extras, weights_of
from potluck.peer.compression.sparse import Sparse
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.optim import damping
from potluck.peer.optim.device import HOST, chunk_values, in_chunks, moved, on_device_or_host, visiting, zeros
from potluck.peer.optim.digest import Mark
from potluck.peer.optim.encoding import Encoded
from potluck.peer.optim.flat import Computed, Flat
from potluck.peer.optim.inner import Inner
from potluck.peer.optim.modes import Mode
from potluck.peer.optim.tensors import ModelTensors, all_finite
from potluck.peer.protocol.gain import crowding, most_gain
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.manifest import Run

STALE_SHARE = 0.03  # of what the sparse codec has held back: given up at each visit, since others have learnt it too
_STALE_BATCHES, _MOST_STALE = 16, 0.12  # with more batches than that between two visits, the share grows up to this


class LocalMode(Mode):
    """Merges the peers' weight changes with an outer optimizer. The shared weights are equal to the bit at every peer.

    It follows DiLoCo (Douillard et al., 2023, arXiv:2311.08105), and with the sparse codec SparseLoCo (Sarfi et al.,
    2025, arXiv:2508.15706), which sends the largest values of each chunk and keeps the rest as error feedback.
    Fragments take turns as in Streaming DiLoCo (Douillard et al., 2025, arXiv:2501.18512).
    """

    exact = True
    steps_of_grace = 16
    _marks: dict[int, Mark]

    def __init__(self, run: Run, tensors: ModelTensors, inner: Inner | None, trains: bool, scratch: Path) -> None:
        super().__init__(run, tensors, inner, trains, scratch)
        if inner:
            inner.allow_rough_steps()
        # A peer that does not train needs only one copy of the weights.
        self.changes_model = not trains and all(parameter.is_cpu for parameter in tensors.parameters)
        size = self.scheme.size
        self._shared = zeros(size, HOST)
        for view, parameter in zip(tensors.views(self._shared), tensors.parameters, strict=True):
            view.copy_(parameter.detach())
            if self.changes_model:  # under a storage of its own, or transformers would copy it to save it
                parameter.data = torch.from_numpy(view.numpy())
        self._momentum = zeros(size if run.rules.outer_momentum else 0, HOST)
        self._anchor = zeros(size, HOST).copy_(self._shared) if trains else zeros(0, HOST)
        self._anchor_buffers = tensors.shared_buffers
        self._model = Flat(tensors.parameters)
        self._set_aside = False  # the model shows the shared weights, and the anchor is minus the progress
        self._damped: Tensor | None = None  # in bfloat16, since an error only damps a little more or less
        self._crowding = self._stale = 0.0
        self._held_back: dict[tuple[int, int], float] = {}  # its norm, after the last contribution of a fragment
        self._next_part: dict[int, int] = {}  # of each fragment, for a trainer that sends portions
        self._decay_due = True  # once for each contribution, however often it is prepared
        self._behind: set[int] = set()  # the parameters whose shared weights have changed since the model took them
        self._marks = {}

    def follow(self, head: Record) -> None:
        super().follow(head)
        self._crowding = crowding(head.members) if self.run.rules.compression == "sparse" else 0.0
        fragments = self.scheme.planned.fragments if self.scheme.planned else 1
        batches = fragments * median_low([work.batches for work in head.works.values()] or [0])
        more = min(STALE_SHARE * max(batches / _STALE_BATCHES, 1), _MOST_STALE) - STALE_SHARE
        self._stale = STALE_SHARE * self._crowding + more * min(2 * self._crowding, 1)

    def move_books(self, device: torch.device) -> None:
        books = [book.to(device) for book in (self._shared, self._anchor, self._momentum)]
        self._damped = None if self._damped is None else self._damped.to(device)
        (self._shared, self._anchor, self._momentum), self.home = books, device

    def shared_parameters(self) -> Iterator[Tensor]:
        return self.tensors.views(self._shared)

    def _shared_shards(self) -> Iterator[Tensor]:
        return (self._shared.view(torch.uint8)[place] for place in self._model.shards)

    def take_gradients(self, weight: float, lr_factor: float, norm: float) -> None:
        if self._set_aside:
            raise UsageError("step() cannot be called inside shared_weights()")
        limit = self.run.at(0).update.max_grad_norm
        if limit and (scale := limit / (norm + 1e-6)) < 1:
            torch._foreach_mul_([p.grad for p in self.tensors.parameters if p.grad is not None], scale)
        self.inner.step(lr_factor)

    def _progress(self, place: slice, anchor: Tensor) -> Tensor:
        """Where `anchor` lies, which is that place of it."""
        if self.non_finite or self._set_aside:
            return torch.zeros_like(anchor) if self.non_finite else -anchor
        progress = torch.empty_like(anchor)
        weights = self._model.peek(slice(4 * place.start, 4 * place.stop), progress.view(torch.uint8))
        return torch.sub(weights.view(torch.float32), anchor, out=progress)

    def prepare(self, weight: float, portion: float = 1.0) -> Encoded:
        everything = np.packbits(np.ones(len(self.tensors.parameters), np.uint8)).tobytes()
        extras = Extras(everything, self.tensors.changed_buffers(since=self._anchor_buffers))
        parts = self._parts_in(portion)
        encoded, unsent = Encoded(self.scheme, self._scratch, weight, extras, parts), 0.0
        device = self.lane.device if self.lane.concurrent else HOST
        self._damp(device)
        for chunk in self.scheme.chunks(chunk_values(device), parts):
            unsent += on_device_or_host(device, partial(self._encode, encoded, chunk))
            self.lane.tick()
        # What is sent is at right angles to what is not, and new progress is taken to be so to the old.
        old = self._held_back.get(encoded.place, 0.0) * (1 - self._stale)
        encoded.held_back = math.sqrt(max(unsent - encoded.squares, 0))
        encoded.carried = math.sqrt(unsent / max(unsent - old**2, unsent / 1e4, 1e-100))
        if encoded.portion < 1:  # these have gathered progress since their last turn
            encoded.carried = encoded.portion**-0.5
        return encoded

    def _parts_in(self, portion: float) -> range:
        """The parts of a fragment take turns, at least one at a time."""
        count = len(self.scheme.sizes)
        taken, first = max(int(count * portion), 1), self._next_part.get(self.scheme.place.start, 0) % count
        return range(min(first, count - taken), min(first + taken, count))

    def _damp(self, device: torch.device) -> None:
        """Moves the anchor, so the model gives up the same when it takes the next step in."""
        if self.non_finite or not self._crowding:
            self._damped = None
            return
        if self._damped is None:
            size = self.scheme.size
            self._damped = on_device_or_host(self.home, lambda on: torch.zeros(size, dtype=torch.bfloat16, device=on))
        place, offsets = self.scheme.place, self.tensors.offsets
        for index in self.tensors.within(place):
            parameter, own = self.tensors.parameters[index], range(index, index + 1)
            books = (next(self.tensors.views(book[offsets[index] :], own)) for book in (self._anchor, self._damped))
            momentum, columns = self.inner.momentum_of(parameter), damping.columns_of(parameter.shape)
            matrices = [
                each.detach().reshape(-1, columns) for each in (*books, parameter, momentum) if each is not None
            ]
            first, stop = max(place.start - offsets[index], 0), min(place.stop - offsets[index], parameter.numel())
            for rows in damping.stretches(first, stop, columns, chunk_values(device)):
                on_device_or_host(device, partial(self._damp_rows, [matrix[rows] for matrix in matrices]))
                self.lane.tick()
        self._decay_due = False

    def _damp_rows(self, rows: Sequence[Tensor], device: torch.device) -> None:
        weights, *momentum = (moved(each, device) for each in rows[2:])
        with visiting(rows[0], device) as anchor, visiting(rows[1], device) as old:
            progress = -anchor if self._set_aside else weights - anchor
            new = progress - old
            kept = damping.damped(new, momentum[0] if momentum else new, self._crowding)
            kept.add_(old, alpha=1 - self._stale * self._decay_due)
            old.copy_(kept)
            anchor.add_(progress.sub_(kept))

    def _encode(self, encoded: Encoded, chunk: Chunk, device: torch.device) -> float:
        """Returns the sum of squares of the chunk's progress."""
        codec = self.scheme.codec
        progress = self._progress(chunk.place, moved(self._anchor[chunk.place], device))
        unsent, quantized = squares(progress), codec.quantize(progress)
        encoded.add(chunk, quantized, squares(codec.entries(quantized).values) if isinstance(codec, Sparse) else unsent)
        return unsent

    def acknowledge(self, sent: Encoded) -> None:
        sent.add_to(self._anchor, 1.0)
        if self._damped is not None:
            sent.add_to(self._damped, -1.0)
        self._held_back[sent.place] = sent.held_back
        self._next_part[sent.place[0]] = sent.filled.stop
        self._decay_due = True

    def drop_unsent(self) -> None:
        self._held_back = {}
        self._set_aside = False
        self.non_finite = True

    def apply(self, record: Record, result: Sequence[bytes]) -> None:
        """A trainer may take batches meanwhile, but must not refresh or show the model."""
        shares, rules, place = weights_of(record.members).shares, self.run.rules, self.scheme.place
        gain = min(record.gain or 1.0, most_gain(record.members))
        for number, shard in enumerate(self._model.shards):
            if shard.start < 4 * place.stop and 4 * place.start < shard.stop:
                self._marks.pop(number, None)

        def merge(chunk: Chunk, device: torch.device) -> None:
            # Never with alpha=, which some devices fuse into one rounding and others do not.
            change = self._merged(result, record, chunk, device)
            if gain != 1:
                change.mul_(gain)
            with visiting(self._shared[chunk.place], device) as shared:
                if carry := rules.outer_momentum:
                    momentum = (moved(self._momentum[chunk.place], device) * carry).add_(change)
                    change = (momentum * carry).add_(change)
                    self._momentum[chunk.place].copy_(momentum)
                shared.add_(change if rules.outer_learning_rate == 1 else change.mul_(rules.outer_learning_rate))

        for chunk in self.scheme.chunks(chunk_values(self.home)):
            on_device_or_host(self.home, partial(merge, chunk))
            self.lane.tick()
        self.tensors.merge_buffers(self.scheme.extras_in(result, len(shares)), shares)
        self._behind.update(self.tensors.within(place))

    @contextmanager
    def _whole_or_given_up(self) -> Iterator[None]:
        """Ctrl-C can land here, and the difference of a half-changed model and anchor is no progress."""
        with ExitStack() as if_interrupted:
            if_interrupted.callback(self.give_up)
            yield
            if_interrupted.pop_all()

    def _rows(self, *books: Tensor, only: Container[int] | None = None) -> Iterator[tuple[Tensor, ...]]:
        """The model's weights a chunk at a time, each with its place in these books."""
        for index, same in enumerate(zip(self.tensors.parameters, *map(self.tensors.views, books), strict=True)):
            if only is None or index in only:
                yield from in_chunks(*same)

    def refresh_model(self) -> None:
        if not (self._behind or self.non_finite) or self._set_aside:
            return
        with self._whole_or_given_up():
            if self.non_finite or not self.trains:
                for weights, shared in self._rows(self._shared):
                    weights.copy_(moved(shared, weights.device))
                if self.trains:
                    self._anchor.copy_(self._shared)
                    self._damped = None
                    state = self.inner.optimizer.state
                    if not all_finite(v for s in state.values() for v in s.values() if torch.is_tensor(v)):
                        state.clear()
            else:
                for weights, anchor, shared in self._rows(self._anchor, self._shared, only=self._behind):
                    weights.sub_(moved(anchor, weights.device)).add_(moved(shared, weights.device))
                    anchor.copy_(shared)
            self.tensors.reset_buffers()
            self._anchor_buffers = self.tensors.shared_buffers
            self._behind, self.non_finite = set(), False

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        self.refresh_model()
        if not self.trains or self._set_aside:
            yield
            return
        try:
            with self._whole_or_given_up():
                for weights, anchor, shared in self._rows(self._anchor, self._shared):
                    anchor.sub_(moved(weights, self.home))
                    weights.copy_(moved(shared, weights.device))
                self._set_aside = True
            yield
        finally:
            if self._set_aside:
                with self._whole_or_given_up():
                    for weights, anchor, shared in self._rows(self._anchor, self._shared):
                        weights.copy_(moved(shared - anchor, weights.device))
                        anchor.copy_(shared)
                    self._set_aside = False

    def shared_state(self) -> Any:
        return {"momentum": self._momentum}

    def load_shared(self, read: Callable[[torch.device], Any]) -> None:
        self._marks = {}
        state = read(self.home)
        momentum = state.get("momentum") if isinstance(state, dict) else None
        if not isinstance(momentum, Tensor) or (momentum.shape, momentum.dtype) != (
            self._momentum.shape,
            torch.float32,
        ):
            raise DamagedError("its momentum is missing, or has the wrong shape")
        self._momentum = momentum

    def own_state(self) -> Any:
        if not (self.trains and (self.non_finite or all_finite(self.tensors.parameters))):
            return None

        def progress(place: slice) -> Tensor:
            return on_device_or_host(
                self.home, lambda device: self._progress(place, moved(self._anchor[place], device))
            )

        places = [slice(shard.start // 4, shard.stop // 4) for shard in self._model.shards]
        unsent = [Computed(place.stop - place.start, partial(progress, place)) for place in places]
        return {"unsent": unsent, "optimizer": self.inner.state()}

    def load_own(self, state: Any) -> None:
        pieces = state.get("unsent") if isinstance(state, dict) else None
        if not (isinstance(pieces, list) and all(isinstance(piece, Tensor) and piece.ndim == 1 for piece in pieces)):
            raise DamagedError("its unsent progress is missing")
        if sum(map(len, pieces)) != len(self._shared):
            raise DamagedError("its unsent progress has the wrong length")
        self.inner.load(state.get("optimizer"))
        self.refresh_model()
        for room, piece in zip(self._anchor.split(list(map(len, pieces))), pieces, strict=True):
            room.copy_(piece)
        self._held_back = {(0, self.scheme.size): math.sqrt(sum(map(squares, pieces)))}
        for weights, progress, shared in self._rows(self._anchor, self._shared):
            weights.add_(moved(progress, weights.device))
            progress.copy_(shared)
