"""The documents and queries of a run."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck import UsageError
from potluck.recipes.glen.keywords import keyword_identifiers
from potluck.tasks import Record

MOST_DOCUMENTS = 10**6
_CHARACTERS_PER_TOKEN = 64  # at the most, so that a long document need not be tokenized whole


def normal(text: str) -> str:
    return " ".join(text.lower().split())


def token_ids(tokenizer: Any, text: str, most: int) -> list[int]:
    """With the end of text, which is among the `most`."""
    start = normal(text)[: most * _CHARACTERS_PER_TOKEN]
    ids: list[int] = tokenizer(start, add_special_tokens=False, split_special_tokens=True).input_ids
    return [*ids[: most - 1], tokenizer.eos_token_id]


@dataclass
class Query:
    text: str
    held_out: bool
    relevant: set[int] = field(default_factory=set)


class Collection:
    """Documents are numbered in the order of their ids, so the order of files and rows decides nothing."""

    def __init__(
        self, training: Iterable[Record], held_out: Iterable[Record], tokenizer: Any, length: int, keywords: int
    ):
        documents: dict[str, tuple[int, NDArray[np.int32]]] = {}
        pairs: list[tuple[bool, Record]] = []
        for is_held_out, records in ((True, held_out), (False, training)):
            for record in records:
                if "query" in record:
                    pairs.append((is_held_out, record))
                    continue
                docid, checksum = record["docid"], zlib.crc32(normal(record["text"]).encode())
                if docid not in documents:
                    documents[docid] = checksum, np.array(token_ids(tokenizer, record["text"], length), np.int32)
                if documents[docid][0] != checksum:
                    raise UsageError(f"dataset: two different documents have the docid {docid!r}")
                if len(documents) > MOST_DOCUMENTS:
                    raise UsageError(f"dataset: it has over {MOST_DOCUMENTS:,} documents, the limit")
        if len(documents) < 2:
            raise UsageError("dataset: it needs two documents or more, in a file with the columns docid and text")
        self.docids = sorted(documents)
        self.numbers = {docid: number for number, docid in enumerate(self.docids)}
        self.tokens = [documents[docid][1] for docid in self.docids]
        self.keywords = keyword_identifiers([ids[:-1].data for ids in self.tokens], tokenizer, keywords)
        self.queries: list[Query] = []
        self.query_numbers: dict[str, int] = {}
        self.asked: dict[int, list[Record]] = defaultdict(list)  # each document's training queries
        for is_held_out, record in pairs:
            self._add_query(record, is_held_out)

    def _add_query(self, record: Record, held_out: bool) -> None:
        """Held-out ones come first, so that one that is also in the training split is not trained on."""
        text = record["query"]
        if (document := self.numbers.get(record["docid"])) is None:
            raise UsageError(f"dataset: no document has the docid {record['docid']!r}, of the query {text[:80]!r}")
        if self.query_numbers.setdefault(text, len(self.queries)) == len(self.queries):
            self.queries.append(Query(text, held_out))
        query = self.queries[self.query_numbers[text]]
        query.relevant.add(document)
        if not query.held_out:
            self.asked[document].append(record)
