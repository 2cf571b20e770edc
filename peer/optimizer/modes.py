"""What the two sync modes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from potluck.peer.codecs.scheme import Scheme
from potluck.peer.optimizer.inner import Inner
from potluck.peer.optimizer.tensors import ModelTensors
from potluck.peer.protocol.history import Record
from potluck.peer.protocol.manifest import Run


@dataclass(frozen=True)
class Encoded:
    """A contribution as it was sent: if a record names it, exactly this much comes off the unsent work."""

    parts: Sequence[bytes]
    weight: float
    norm: float
    batches: int = 0  # gradients: how many had been taken
    held_back: float = 0.0  # local: the norm of what stays unsent
    carried: float = 1.0  # local: the norm of the unsent progress, over that of the new progress in it


class Mode(ABC):
    """Holds the shared state, and this peer's unsent work. A peer that does not train has only the first."""

    changes_model: bool  # the shared state is the model's own, so it can only be touched between batches
    steps_of_grace: int  # that may pass without this peer's work before the work is too stale to send
    spoilt = False  # the model's progress has been given up, and with it the batch under way

    def __init__(self, run: Run, tensors: ModelTensors, inner: Inner | None, trains: bool, scratch: Path) -> None:
        self.run, self.tensors, self.trains, self._scratch = run, tensors, trains, scratch
        self.give_up: Callable[[], None] = self.drop_unsent  # the replica drops its account of the work too
        self._inner, self._scheme = inner, Scheme(run)

    @property
    def inner(self) -> Inner:
        assert self._inner is not None
        return self._inner

    @abstractmethod
    def shared_parameters(self) -> Sequence[Tensor] | Iterator[Tensor]: ...

    @abstractmethod
    def take_gradients(self, weight: float, lr_factor: float) -> None:
        """Turns the finite gradients on the model's parameters into unsent work."""

    @abstractmethod
    def cut(self, weight: float) -> Encoded:
        """Encodes all the unsent work, which stays unsent. Raises DamagedError if it is not finite."""

    @abstractmethod
    def settle(self, sent: Encoded) -> None:
        """A record names this contribution."""

    @abstractmethod
    def drop_unsent(self) -> None: ...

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
    def load_shared(self, parameters: Sequence[Tensor], state: Any) -> None:
        """Raises DamagedError, if at all, before it changes anything."""

    @abstractmethod
    def own_state(self) -> Any:
        """What only this peer needs to go on, or None."""

    @abstractmethod
    def load_own(self, state: Any) -> None: ...
