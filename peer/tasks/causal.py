"""Predicting the next token of running text."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from potluck.peer.data.records import CONTINUES, Record
from potluck.peer.tasks import tokenized
from potluck.peer.tasks.base import IGNORED, Finding, Random, Sample, check_texts, cut_share
from potluck.peer.tasks.next_token import NextToken

_RECORDS_AT_ONCE = 16  # tokenizers take over a hundred times their input in memory
_END_OF_TEXT = "<|endoftext|>"  # between the documents of many a file, whatever model it is for


def separator_of(tokenizer: Any) -> list[int]:
    """What stands between two documents."""
    tokens = (tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.bos_token_id)
    known = [token for token in tokens if token is not None]
    return known[:1] or list(tokenizer.backend_tokenizer.encode("\n\n", add_special_tokens=False).ids)


def encodings(tokenizer: Any, records: list[Record], *, special: bool = False) -> Iterator[tuple[Any, bool]]:
    """Each text's tokens, and whether its document ends with it.

    With `special`, a special token that is spelt out in a text is that token, and else it is letters.
    """
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = not special
    foreign = special and backend.token_to_id(_END_OF_TEXT) is None
    end = backend.decode(separator_of(tokenizer), skip_special_tokens=False) if foreign else _END_OF_TEXT
    for start in range(0, len(records), _RECORDS_AT_ONCE):
        some = records[start : start + _RECORDS_AT_ONCE]
        encoded = backend.encode_batch(
            [each["text"].replace(_END_OF_TEXT, end) for each in some], add_special_tokens=False
        )
        yield from zip(encoded, (not record.get(CONTINUES) for record in some), strict=True)


class CausalLM(NextToken):
    """Trains a model to predict the next token of running text.

    Documents are joined with a separator and cut into samples of `seq_length` tokens, so that little is padding. Rows
    that come as tokens are not joined.
    """

    name = "causal-lm"
    other_columns: ClassVar[tuple[tuple[str, ...], ...]] = (("input_ids",),)
    optional_columns: ClassVar[tuple[str, ...]] = tokenized.COLUMNS
    running_text = True
    reads_special_tokens = True  # as transformers does when the model is used

    @classmethod
    def clean(cls, record: Record) -> Record:
        if "input_ids" in record and tokenized.is_meant(record):
            return tokenized.clean(record)
        return {"text": check_texts(record, "text")["text"]}

    def review(self, drawn: list[Record], every: Iterable[Record]) -> Iterable[Finding]:
        if any("input_ids" in record for record in drawn):
            size = len(self.tokenizer)
            for record in every:
                if "input_ids" in record:
                    tokenized.check_vocabulary(record, size)
        lengths = [len(record["labels"]) for record in drawn if "labels" in record]
        return cut_share("rows with labels", lengths, self.args.seq_length)

    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        if texts := [record for record in records if "text" in record]:
            yield from self._blocks(texts)
        size = len(self.tokenizer)
        for record in records:
            if max(record.get("input_ids", ()), default=0) >= size:  # far into a stream, it must not end the run
                self.complaints.add("input_ids has tokens that the model's tokenizer lacks")
            elif "input_ids" in record:
                yield from tokenized.samples(record, self.args.seq_length)

    def _blocks(self, records: list[Record]) -> Iterator[Sample]:
        """A piece that does not end its document is set off from the next too, by a separator that is not scored."""
        separator = separator_of(self.tokenizer)
        runs, unscored, count = [], list[int](), 0
        for text, ends in encodings(self.tokenizer, records, special=self.reads_special_tokens):
            ids = text.ids
            added = [] if ids[-len(separator) :] == separator else separator
            runs.append(np.array(ids + added, np.int32))
            count += len(runs[-1])
            unscored += () if ends else range(count - len(added), count)
        tokens = np.concatenate(runs)
        labels = tokens.copy() if unscored else tokens
        labels[unscored] = IGNORED
        # A model whose tokenizer starts every input with a token can fail badly without it.
        begin = np.array(
            [id for id in self.tokenizer("a").input_ids[:1] if id == self.tokenizer.bos_token_id], np.int32
        )
        space = self.args.seq_length - len(begin)
        for start in range(0, len(tokens), space):
            inputs, scored = (np.concatenate([begin, each[start : start + space]]) for each in (tokens, labels))
            if (scored[1:] != IGNORED).any():
                yield {"input_ids": inputs, "labels": scored}
