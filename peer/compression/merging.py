"""How a group's contributions become one result: at a reducer, and then at each member."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from potluck.peer.compression.base import Codec, Entries, Quantized, bundle, sent_by, squares, unbundle

Shares = Sequence[float]
Move = Callable[[Tensor], Tensor]  # to where the result is wanted


class Weights(NamedTuple):
    """How each of a step's contributions counts."""

    shares: Shares
    scales: Sequence[float] = ()  # a factor on the values of each, or none at all
    probes: Sequence[float] = ()  # the factor on each in the sum that all are compared with, or none if none are

    @property
    def factors(self) -> Sequence[float]:
        if not self.scales:
            return self.shares
        return [share * scale for share, scale in zip(self.shares, self.scales, strict=True)]


class Reduced(NamedTuple):
    part: bytes  # that every member receives
    squares: float  # of that part, as `measure` gives them
    squares_by_sender: list[float]
    products: Sequence[float] = ()  # of each contribution with the others, as the weights' `probes` sum them


def _add(total: Tensor, entries: Entries, factor: float) -> None:
    """Without alpha=, which some devices fuse, or scatter_add_, whose atomic adds flush subnormals on a GPU."""
    positions, values = entries
    if positions is None:
        total.add_(values * factor)
    else:
        total.scatter_(0, positions, total.index_select(0, positions).add_(values * factor))


def _unpack(codec: Codec, parts: Sequence[bytes], sizes: Sequence[int]) -> Quantized:
    zeros = cache(lambda size: codec.encode(torch.zeros(size)))
    return codec.unpack([part or zeros(size) for part, size in zip(parts, sizes, strict=True)], sizes)


class Merge:
    """The weighted mean, in which a value that was not sent counts as 0.

    A reducer encodes the mean once for everyone. Up to `gathered` contributions it passes on side by side instead,
    which loses nothing, and each member then works the mean out to the same bits. An empty part stands for zeros.
    """

    def __init__(self, codec: Codec, result_codec: Codec | None = None, gathered: int = 0) -> None:
        self.codec, self.result_codec, self.gathered = codec, result_codec or codec, gathered

    def gathers(self, senders: int) -> bool:
        """Whether a result is a bundle of the contributions."""
        return senders <= self.gathered

    def result_bytes(self, size: int, senders: int) -> int:
        """The longest that a part of a result can be."""
        if self.gathers(senders):
            return 8 + senders * (8 + self.codec.most_bytes(size))
        return self.result_codec.most_bytes(size)

    def reduce(self, parts: Sequence[bytes], weights: Weights, size: int) -> Reduced:
        """From one part of each contribution. Raises MalformedPartError."""
        if len(parts) == 1 and not self.gathers(1):
            with sent_by(0):
                return Reduced(parts[0], only := self.measure(parts[0], weights, size), [only])
        mean, probe, measured, kept = torch.zeros(size), torch.zeros(size if weights.probes else 0), [], []
        for sender, (part, factor) in enumerate(zip(parts, weights.factors, strict=True)):
            with sent_by(sender):
                entries = self.codec.entries(quantized := _unpack(self.codec, [part], [size]))
                measured.append(squares(entries.values))
            _add(mean, entries, factor)
            if weights.probes:
                _add(probe, entries, weights.probes[sender])
                kept.append(quantized)
        products = []
        for (positions, values), own, factor in zip(
            map(self.codec.entries, kept), measured, weights.probes, strict=False
        ):
            there = probe if positions is None else probe.index_select(0, positions)
            products.append(float((values.double() @ there.double()).nan_to_num(0, 0, 0)) - own * factor)
        with sent_by(measured.index(max(measured))):
            whole = squares(mean)
            if self.gathers(len(parts)):
                return Reduced(bundle(parts), whole, measured, products)
            part = self.result_codec.encode(mean)
        return Reduced(part, self.measure(part, weights, size) if self.gathered else whole, measured, products)

    def measure(self, part: bytes, weights: Weights, size: int) -> float:
        """The sum of squares of a part of a result. Raises DamagedError."""
        return squares(self.values([part], weights, [size], lambda tensor: tensor))

    def values(
        self, parts: Sequence[bytes], weights: Weights, sizes: Sequence[int], move: Move, *, over_senders: bool = False
    ) -> Tensor:
        """Of consecutive parts of a result. Protocol 1 averaged each gathered value `over_senders` of that value."""
        if not self.gathers(senders := len(weights.shares)):
            positions, values = self.result_codec.entries(_unpack(self.result_codec, parts, sizes).map(move))
            return values if positions is None else values.new_zeros(sum(sizes)).scatter_(0, positions, values)
        by_sender = zip(*(unbundle(part, senders) for part in parts), strict=True)
        received = [self.codec.entries(_unpack(self.codec, own, sizes).map(move)) for own in by_sender]
        mean = received[0].values.new_zeros(sum(sizes))
        for entries, factor in zip(received, weights.factors, strict=True):
            _add(mean, entries, factor)
        if over_senders:
            present = torch.zeros_like(mean)
            for (positions, values), share in zip(received, weights.shares, strict=True):
                _add(present, Entries(positions, torch.ones_like(values)), share)
            mean.div_(present.clamp_(min=torch.finfo(torch.float32).tiny))
        return mean
