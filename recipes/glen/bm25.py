"""BM25: the weights that choose keywords, and the baseline."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

Term = TypeVar("Term", bound=Hashable)
_B = 0.75


def weights(documents: Sequence[Sequence[Term]], k1: float) -> Iterator[dict[Term, float]]:
    """Of each document's terms, in the order in which they first occur."""
    holders = Counter(term for document in documents for term in set(document))
    rarity = {term: math.log(1 + (len(documents) - n + 0.5) / (n + 0.5)) for term, n in holders.items()}
    mean_length = max(sum(map(len, documents)), 1) / len(documents)
    for document in documents:
        damping = k1 * (1 - _B + _B * len(document) / mean_length)
        yield {term: rarity[term] * n * (k1 + 1) / (n + damping) for term, n in Counter(document).items()}


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def rankings(texts: Sequence[str], queries: Iterable[str], most: int) -> Iterator[list[int]]:
    """On whole documents, with neither stemming nor stop words. One that shares no word is not retrieved."""
    postings: dict[str, dict[int, float]] = defaultdict(dict)
    for number, weighted in enumerate(weights([_words(text) for text in texts], k1=1.2)):
        for word, weight in weighted.items():
            postings[word][number] = weight
    for query in queries:
        scores = np.zeros(len(texts))
        for word in _words(query):
            scores[list(postings[word])] += list(postings[word].values())
        yield [int(number) for number in np.argsort(-scores, kind="stable")[:most] if scores[number]]
