"""What the two sync modes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from potluck.peer.compression.scheme import Chunk, Scheme, weights_of
from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.optim.device import HOST, Lane, moved
from potluck.peer.optim.digest import Mark, fingerprint
from potluck.peer.optim.encoding import Encoded
from potluck.peer.optim.inner import Inner
from potluck.peer.optim.tensors import ModelTensors
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Fingerprint

OPTIMIZER_COPIES = 2  # of the weights, that one which has made no step yet is taken to need


def book_count(rules: CollaborativeArguments) -> float:
    """Copies of the weights: a sum of gradients, or the shared weights, what is unsent and any outer momentum."""
    return 1 if rules.sync == "gradients" else 2 + bool(rules.outer_momentum) + (rules.compression == "sparse") / 2


class Mode(ABC):
    """Holds the shared state, and this peer's unsent work. A peer that does not train has only the first.

    What a mode keeps beside the model and the optimizer is its books: flat vectors that start in host memory, and that
    a trainer moves to its device if they fit. All work on them goes a chunk at a time.
    """

    changes_model: bool  # the shared state is the model's own, so it can only be touched between batches
    exact: bool  # the shared weights are equal to the bit at every peer
    steps_of_grace: int  # that may pass without this peer's work before the work is too stale to send
    non_finite = False  # the model's progress has been given up, and with it the batch under way
    _marks: dict[int, Mark] | None = None  # of the shards that have not changed, if the mode keeps track of that

    def __init__(self, run: Run, tensors: ModelTensors, inner: Inner | None, trains: bool, scratch: Path) -> None:
        self.run = run
        self.tensors = tensors
        self.trains = trains
        self._scratch = scratch
        self.give_up: Callable[[], None] = self.drop_unsent  # the replica drops its account of the work too
        self._inner = inner
        self.scheme = Scheme(run)  # of the next step
        self.lane = Lane(tensors.parameters[0].device)
        self.home = HOST  # of the books

    @property
    def inner(self) -> Inner:
        assert self._inner is not None
        return self._inner

    def follow(self, head: Record) -> None:
        """Before the step that comes after `head` is prepared or applied."""
        if head.layout != self.scheme.planned:
            self.scheme = Scheme(self.run, head)

    def books_fit(self) -> bool:
        """On the device, beside the largest batch so far."""
        copies = book_count(self.run.rules) + (0 if self.inner.optimizer.state else OPTIMIZER_COPIES)
        return 4 * self.scheme.size * copies <= self.lane.spare()

    def fingerprint(self) -> Fingerprint | None:
        shards, buffers = self._shared_shards(), self.tensors.shared_buffers
        return fingerprint(shards, buffers, exact=self.exact, tick=self.lane.tick, known=self._marks)

    def _merged(self, result: Sequence[bytes], record: Record, chunk: Chunk, device: torch.device) -> Tensor:
        parts = [result[index] for index in chunk.parts]
        weights, move = weights_of(record.members), partial(moved, device=device)
        return self.scheme.merge.values(parts, weights, chunk.sizes, move, over_senders=record.gain is None)

    @abstractmethod
    def move_books(self, device: torch.device) -> None:
        """All of them, or if memory runs out, none."""

    @abstractmethod
    def shared_parameters(self) -> Sequence[Tensor] | Iterator[Tensor]: ...

    @abstractmethod
    def _shared_shards(self) -> Iterator[Tensor]:
        """As bytes, where they lie. Each is valid until the next."""

    @abstractmethod
    def take_gradients(self, weight: float, lr_factor: float, norm: float) -> None:
        """Turns the finite gradients on the model's parameters into unsent work, without waiting for the device."""

    @abstractmethod
    def prepare(self, weight: float, portion: float = 1.0) -> Encoded:
        """Encodes the unsent work, which stays unsent. Raises DamagedError if it is not finite.

        A mode that can send the rest later encodes only a `portion` of the parts.
        """

    @abstractmethod
    def acknowledge(self, sent: Encoded) -> None:
        """A record names this contribution."""

    @abstractmethod
    def drop_unsent(self) -> None:
        """From any thread, so it touches no device."""

    @abstractmethod
    def apply(self, record: Record, result: Sequence[bytes]) -> None: ...

    @abstractmethod
    def refresh_model(self) -> None:
        """Brings the steps applied since the last call into the model. Only between batches."""

    @abstractmethod
    def showing_shared(self) -> AbstractContextManager[None]:
        """Has the model hold the shared weights for a while."""

    @abstractmethod
    def shared_state(self) -> Any:
        """What every replica needs beside the weights."""

    @abstractmethod
    def load_shared(self, read: Callable[[torch.device], Any]) -> None:
        """Replaces that with what `read` puts on a device. The weights are already the new ones."""

    @abstractmethod
    def own_state(self) -> Any:
        """What only this peer needs to go on, or None."""

    @abstractmethod
    def load_own(self, state: Any) -> None: ...
