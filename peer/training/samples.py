"""Text as blocks of tokens, in an order that every peer can work out."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from potluck.peer.errors import UsageError
from potluck.peer.storage import files
from potluck.peer.training.corpus import Corpus

IGNORED = -100  # transformers' label for a token that is not scored
_PIECE_CHARACTERS = 2**18  # tokenizers take over a hundred times their input in memory


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor
    labels: Tensor

    @property
    def scored_tokens(self) -> int:
        return int((self.labels[:, 1:] != IGNORED).sum())


class Samples:
    def __init__(self, tokens: NDArray[np.uint32], seq_length: int) -> None:
        self._tokens, self._seq_length = tokens, seq_length
        self.count = (len(tokens) + seq_length - 2) // seq_length  # a last block of one token would score nothing

    @classmethod
    def load(
        cls,
        corpus: Corpus,
        tokenizer: Any,
        cache: Path,
        *,
        seq_length: int,
        eval_fraction: float,
        held_out: bool,
        workers: int,
    ) -> Self:
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in corpus.files]
        recipe = (
            stamps,
            corpus.encoding,
            eval_fraction,
            held_out,
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.eos_token_id,
        )
        path = cache / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}.tokens"
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cache_dir: cannot use {cache}: {error.strerror}") from None
        with filelock.FileLock(path.with_suffix(".lock")):  # peers on one machine may share a cache
            if not path.exists():
                with files.atomically(path) as file:
                    for tokens in _tokenized(corpus.documents(eval_fraction, held_out=held_out), tokenizer, workers):
                        file.write(np.array(tokens, "<u4").tobytes())
        if path.stat().st_size < 8:
            raise UsageError(f"dataset: there is too little text to {'hold any out' if held_out else 'train on'}")
        return cls(np.memmap(path, "<u4", mode="r"), seq_length)

    def batch(self, indices: Sequence[int], pad_to_multiple_of: int = 1) -> Batch:
        rows = [self._tokens[index * self._seq_length : (index + 1) * self._seq_length] for index in indices]
        width = min(-(-max(map(len, rows)) // pad_to_multiple_of) * pad_to_multiple_of, self._seq_length)
        labels = np.full((len(rows), width), IGNORED, np.int64)
        for padded, row in zip(labels, rows, strict=True):
            padded[: len(row)] = row
        # Padding comes last, where a causal model cannot see it, so it needs no attention mask.
        return Batch(torch.from_numpy(labels).clamp(min=0), torch.from_numpy(labels))

    def at(self, positions: Iterable[int], seed: int) -> list[int]:
        """The samples at these positions of the run's order, in which each pass is shuffled anew."""
        return [
            int(_shuffle(self.count, seed, position // self.count)[position % self.count]) for position in positions
        ]

    def spread(self, most: int) -> list[int]:
        """Up to `most` samples, from all through the text."""
        count = min(most, self.count)
        return [index * self.count // count for index in range(count)]


@functools.lru_cache(maxsize=3)
def _shuffle(count: int, seed: int, passes: int) -> NDArray[np.int64]:
    return np.random.RandomState([seed, passes % 2**32]).permutation(
        count
    )  # the one generator that NumPy never changes


def _pieces(documents: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Documents cut at line ends, each piece with whether it is its document's last."""
    for text in documents:
        start = 0
        while start < len(text):
            stop = start + _PIECE_CHARACTERS
            if stop < len(text):
                stop = text.rfind("\n", start, stop) + 1 or stop
            yield text[start:stop], stop >= len(text)
            start = stop


def _tokenized(documents: Iterable[str], tokenizer: Any, workers: int) -> Iterator[list[int]]:
    backend = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # a text that mentions the end-of-text token does not end there
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def tokenize(piece: tuple[str, bool]) -> list[int]:
        ids: list[int] = backend.encode_batch_fast([piece[0]], add_special_tokens=False)[0].ids
        return ids + separator if piece[1] else ids

    pieces = _pieces(documents)
    if not workers:
        yield from map(tokenize, pieces)
        return
    with ThreadPoolExecutor(workers) as pool:
        while some := list(itertools.islice(pieces, 4 * workers)):
            yield from pool.map(tokenize, some)
