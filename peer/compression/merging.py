"""How a group's contributions become one result: at a reducer, and then at each member."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from potluck.peer.compression.base import Codec, bundle, sent_by, squares, unbundle
from potluck.peer.compression.sparse import BLOCK, Sparse

MOST_GATHERED = 4  # sparse contributions side by side; a merge of more is the shorter
MERGED_TOP_K = 4  # times a contribution's

Shares = Sequence[float]
Scales = Sequence[float]  # a factor on the values of each of several contributions, or none at all
Move = Callable[[Tensor], Tensor]  # to where the result is wanted


class Reduced(NamedTuple):
    part: bytes  # that every member receives
    squares: float  # of that part, as `measure` gives them
    squares_by_sender: list[float]


class Merge(ABC):
    def gathers(self, senders: int) -> bool:
        """Whether a result is a bundle of the contributions."""
        return False

    @abstractmethod
    def result_bytes(self, size: int, senders: int) -> int:
        """The longest that a part of a result can be."""

    @abstractmethod
    def reduce(self, parts: Sequence[bytes], shares: Shares, size: int, scales: Scales = ()) -> Reduced:
        """From one part of each contribution. Raises MalformedPartError."""

    @abstractmethod
    def measure(self, part: bytes, senders: int, size: int) -> float:
        """At least the sum of squares of a part of a result. Raises DamagedError."""

    @abstractmethod
    def values(
        self, parts: Sequence[bytes], shares: Shares, sizes: Sequence[int], move: Move, scales: Scales = ()
    ) -> Tensor:
        """Of consecutive parts of a result that has been measured."""


class WeightedMean(Merge):
    """A reducer averages, and encodes the average once for everyone."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def result_bytes(self, size: int, senders: int) -> int:
        return self._codec.most_bytes(size)

    def reduce(self, parts: Sequence[bytes], shares: Shares, size: int, scales: Scales = ()) -> Reduced:
        if len(parts) == 1:
            with sent_by(0):
                return Reduced(parts[0], only := self.measure(parts[0], 1, size), [only])
        mean, measured = torch.zeros(size), []
        for sender, (part, factor) in enumerate(zip(parts, _factors(shares, scales), strict=True)):
            with sent_by(sender):
                measured.append(squares(values := self._codec.decode(part, size)))
            mean.add_(values.mul_(factor))
        with sent_by(measured.index(max(measured))):
            return Reduced(self._codec.encode(mean), squares(mean), measured)

    def measure(self, part: bytes, senders: int, size: int) -> float:
        return squares(self._codec.decode(part, size))

    def values(
        self, parts: Sequence[bytes], shares: Shares, sizes: Sequence[int], move: Move, scales: Scales = ()
    ) -> Tensor:
        return self._codec.dequantize(self._codec.unpack(parts, sizes).map(move))


class MeanOverSenders(Merge):
    """The peers that did not send a value hold theirs back, and did not find 0."""

    def __init__(self, codec: Sparse) -> None:
        self._codec, self._merged = codec, Sparse(min(MERGED_TOP_K * codec.top_k, BLOCK))

    def gathers(self, senders: int) -> bool:
        return senders <= MOST_GATHERED

    def result_bytes(self, size: int, senders: int) -> int:
        return (
            8 + senders * (8 + self._codec.most_bytes(size)) if self.gathers(senders) else self._merged.most_bytes(size)
        )

    def reduce(self, parts: Sequence[bytes], shares: Shares, size: int, scales: Scales = ()) -> Reduced:
        received = []
        for sender, part in enumerate(parts):
            with sent_by(sender):
                received.append(self._codec.entries(self._codec.unpack([part], [size])))
        measured = [squares(values) for _, values in received]
        if self.gathers(len(parts)):
            return Reduced(bundle(parts), sum(measured), measured)
        part = self._merged.encode(_mean(received, shares, scales, size).nan_to_num_())
        return Reduced(part, self.measure(part, len(parts), size), measured)

    def _entries(
        self, parts: Sequence[bytes], senders: int, sizes: Sequence[int], move: Move
    ) -> list[tuple[Tensor, Tensor]]:
        if not self.gathers(senders):
            return [self._merged.entries(self._merged.unpack(parts, sizes).map(move))]
        by_sender = zip(*(unbundle(part, senders) for part in parts), strict=True)
        return [self._codec.entries(self._codec.unpack(own, sizes).map(move)) for own in by_sender]

    def measure(self, part: bytes, senders: int, size: int) -> float:
        return sum(squares(values) for _, values in self._entries([part], senders, [size], lambda tensor: tensor))

    def values(
        self, parts: Sequence[bytes], shares: Shares, sizes: Sequence[int], move: Move, scales: Scales = ()
    ) -> Tensor:
        received = self._entries(parts, len(shares), sizes, move)
        if self.gathers(len(shares)):
            return _mean(received, shares, scales, sum(sizes))
        positions, values = received[0]
        return values.new_zeros(sum(sizes)).scatter_(0, positions, values)


def _factors(shares: Shares, scales: Scales) -> Sequence[float]:
    return [share * scale for share, scale in zip(shares, scales, strict=True)] if scales else shares


def _mean(received: Sequence[tuple[Tensor, Tensor]], shares: Shares, scales: Scales, size: int) -> Tensor:
    """Without scatter_add_, whose atomic adds flush subnormals on a GPU."""
    (positions, values), *others = received
    factors = _factors(shares, scales)
    tiny = torch.finfo(torch.float32).tiny  # so that what nobody sent comes to 0
    total = values.new_zeros(size).scatter_(0, positions, values * factors[0])
    weight = values.new_full((size,), tiny).scatter_(0, positions, max(shares[0], tiny))
    for (positions, values), share, factor in zip(others, shares[1:], factors[1:], strict=True):
        total.scatter_(0, positions, total.index_select(0, positions).add_(values * factor))
        weight.scatter_(0, positions, weight.index_select(0, positions).add_(share))
    return total.div_(weight)
