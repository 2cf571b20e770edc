"""What one step exchanges, and about how many bits that takes."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from potluck.peer.config.arguments import CollaborativeArguments

BLOCK = 4096  # values, of which the sparse codec sends `top_k`
DENSE = 0  # in place of a `top_k`: every value, in int8
MOST_FRAGMENTS = 8
_DENSE_BITS = {"none": 32.0, "fp16": 16.125, "int8": 8.25}
_FIRST_TOP_K = 128  # before anything is measured
_MOST_GATHERED = 4  # contributions side by side; a merge of more is the shorter
_MERGED_TOP_K = 4  # times a contribution's

TopK = Annotated[int, Meta(ge=DENSE, le=BLOCK)]


class Layout(Struct, frozen=True, array_like=True):
    top_k: TopK
    result_top_k: TopK
    gathered: Annotated[int, Meta(ge=1, le=8)]  # up to so many sparse contributions reach every member as they are
    fragment: Annotated[int, Meta(ge=0, lt=MOST_FRAGMENTS)] = 0  # which stretch of the flat vector
    fragments: Annotated[int, Meta(ge=1, le=MOST_FRAGMENTS)] = 1

    def bits(self, senders: int) -> tuple[float, float]:
        """For each parameter of the model: in a contribution, and in the result as a sender receives it."""
        own = bits_at(self.top_k)
        gathers = self.top_k != DENSE and senders <= self.gathered
        back = (senders - 1) * own if gathers else bits_at(self.result_top_k)
        return own / self.fragments, back / self.fragments


def bits_at(top_k: int) -> float:
    """For each value of a block, to within a few per cent: two magnitudes, and for each one sent, its gap and code."""
    if top_k == DENSE:
        return _DENSE_BITS["int8"]
    return (32 + top_k * (math.log2(BLOCK / top_k) + 3.5 - 0.5 * top_k / BLOCK)) / BLOCK


def layout_of(rules: CollaborativeArguments, planned: Layout | None) -> Layout:
    """Of a step of a sparse run."""
    if planned and rules.sparse_top_k == "auto":
        return planned
    top_k = _FIRST_TOP_K if rules.sparse_top_k == "auto" else rules.sparse_top_k
    return Layout(top_k, min(_MERGED_TOP_K * top_k, BLOCK), _MOST_GATHERED)


def bits_of(rules: CollaborativeArguments, planned: Layout | None, senders: int) -> tuple[float, float]:
    """As `Layout.bits`, for any run."""
    dense = _DENSE_BITS.get(rules.compression or "")
    return (dense, dense) if dense else layout_of(rules, planned).bits(senders)
