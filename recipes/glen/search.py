"""Searching among the identifiers that exist, and scoring what is found."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.recipes.glen.keywords import ENDED

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
_CUTOFFS = (1, 10, 100)


class Index:
    """A row for each document. The distinct identifiers, sorted, are a prefix tree: a node is a range of them."""

    def __init__(self, identifiers: Ints, weights: Floats | None = None) -> None:
        self.identifiers, self.weights = identifiers, weights
        self.leaves, leaf_of, sizes = np.unique(identifiers, axis=0, return_inverse=True, return_counts=True)
        self._documents = np.argsort(leaf_of, kind="stable")
        self._firsts = np.cumsum([0, *sizes])
        branches = np.logical_or.accumulate(self.leaves[1:] != self.leaves[:-1], axis=1)
        self._levels = [np.flatnonzero([True, *column, True]) for column in branches.T]
        self.unique_share = float((sizes == 1).sum() / len(identifiers))

    def best(self, log_chances: Callable[[Ints], Floats], width: int | None) -> tuple[Ints, Floats]:
        """Leaves and their scores, best first. `log_chances` gives a row for each prefix, or one for all."""
        bounds, beam, scores = np.array([0, len(self.leaves)]), np.zeros(1, np.int64), np.zeros(1)
        for depth, level in enumerate(self._levels):
            first, last = np.searchsorted(level, bounds[beam]), np.searchsorted(level, bounds[beam + 1])
            parents = np.repeat(np.arange(len(beam)), last - first)
            children = np.arange(len(parents)) + (last - np.cumsum(last - first))[parents]
            tokens, chances = self.leaves[level[children], depth], log_chances(self.leaves[bounds[beam], :depth])
            scores = scores[parents] + np.where(tokens == ENDED, 0, chances[parents % len(chances), tokens])
            kept = np.argsort(-scores, kind="stable")[:width]
            bounds, beam, scores = level, children[kept], scores[kept]
        return beam, scores

    def documents_of(self, leaf: int) -> Ints:
        return self._documents[self._firsts[leaf] : self._firsts[leaf + 1]]


def by_depth(log_chances: Floats, prefixes: Ints) -> Floats:
    """For a decoder whose steps do not depend on the prefix."""
    return log_chances[None, prefixes.shape[1]]


def figures(rankings: Sequence[Sequence[int]], relevant: Sequence[set[int]], depth: int) -> dict[str, float]:
    """Means over queries, of rankings that go `depth` deep."""
    ranks = [
        [rank for rank, document in enumerate(ranking, start=1) if document in wanted]
        for ranking, wanted in zip(rankings, relevant, strict=True)
    ]
    recalls = {
        f"recall@{cutoff}": statistics.fmean(
            sum(rank <= cutoff for rank in found) / len(wanted) for found, wanted in zip(ranks, relevant, strict=True)
        )
        for cutoff in _CUTOFFS
        if cutoff <= depth
    }
    return recalls | {f"mrr@{depth}": statistics.fmean(1 / found[0] if found else 0 for found in ranks)}
