"""Phase 1's identifiers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck import UsageError
from potluck.recipes.glen import bm25

ENDED = -1  # fills a short identifier's row
_K1 = 100  # so large that a keyword's count is hardly damped


def special_ids(tokenizer: Any) -> set[int]:
    return {id for id, token in tokenizer.added_tokens_decoder.items() if token.special} | {*tokenizer.all_special_ids}


def keyword_identifiers(documents: Sequence[Sequence[int]], tokenizer: Any, count: int) -> NDArray[np.int64]:
    """A row for each document: its heaviest tokens, a counter if an earlier one has the same, and the end of text."""
    ordinary = sorted(set(range(len(tokenizer))) - special_ids(tokenizer))
    tokens = tokenizer.convert_ids_to_tokens(ordinary)
    lettered = {id for id, token in zip(ordinary, tokens, strict=True) if any(map(str.isalpha, token))}
    counters = sorted(ordinary, key=lambda id: id in lettered)
    rows = np.full((len(documents), count + 2), ENDED)
    taken = set()
    unused: dict[tuple[int, ...], Iterator[int]] = {}
    for row, weights in zip(rows, bm25.weights(documents, _K1), strict=True):
        # Rounded, since machines differ in a logarithm's last digit. Of equals, the first in the text wins.
        ranked = sorted((id for id in weights if id in lettered), key=lambda id: -round(weights[id], 9))
        identifier = keywords = tuple(ranked[:count])
        while identifier in taken:
            if (counter := next(unused.setdefault(keywords, iter(counters)), None)) is None:
                raise UsageError(f"dataset: over {len(counters)} documents have the same keywords: remove the copies")
            identifier = (*keywords, counter)
        taken.add(identifier)
        row[: len(identifier) + 1] = [*identifier, tokenizer.eos_token_id]
    return rows
