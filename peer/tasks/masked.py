"""Masked language modelling, in which the tokens of a word are masked together."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForMaskedLM

from potluck.peer.data.records import Record
from potluck.peer.errors import UsageError
from potluck.peer.tasks.base import IGNORED, Batch, Random, Sample, Task, check_texts
from potluck.peer.tasks.causal import encodings, separator_of

_NO_WORD = -1
_MASKED, _REPLACED = 0.8, 0.1  # of the chosen words, as in BERT. The rest stay as they are


class MaskedLM(Task):
    """Trains a model to restore masked words, as in BERT (Devlin et al., 2019) with whole-word masking.

    Of the words that are chosen, 80% are masked, 10% replaced and 10% kept.
    """

    name = "masked-lm"
    model_class = AutoModelForMaskedLM
    running_text = True
    new_head = False

    @classmethod
    def clean(cls, record: Record) -> Record:
        return check_texts(record, "text")

    @classmethod
    def prepare_tokenizer(cls, tokenizer: Any) -> None:
        if tokenizer.mask_token_id is None:
            raise UsageError("masked-lm needs a tokenizer with a mask token, such as BERT's or ALBERT's")

    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        before, after = self._frame()
        if (space := self.args.seq_length - len(before) - len(after)) < 1:
            raise UsageError(f"seq_length is {self.args.seq_length}, which the tokenizer's special tokens fill")
        tokens, words = self._joined(records)
        ordinary = np.setdiff1d(np.arange(len(self.tokenizer), dtype=np.int32), self.tokenizer.all_special_ids)
        start = 0
        while start < len(tokens):
            stop = start + space
            if stop < len(tokens) and words[stop] == words[stop - 1] != _NO_WORD:  # the word goes to the next sample
                stop = start + int(np.argmax(words[start:stop] == words[stop]) or space)
            inputs, labels = self._masked(tokens[start:stop], words[start:stop], ordinary, random)
            if (labels != IGNORED).any():
                yield {
                    "input_ids": np.concatenate([before, inputs, after]),
                    "labels": np.pad(labels, (len(before), len(after)), constant_values=IGNORED),
                }
            start = stop

    def loss(self, model: Any, batch: Batch) -> Tensor:
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        return self.cross_entropy(model(**inputs).logits, batch["labels"])

    def _frame(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The special tokens that go before and after a text."""
        framed = np.array(self.tokenizer(self.tokenizer.mask_token).input_ids, np.int32)
        middle = int(np.argmax(framed == self.tokenizer.mask_token_id))
        return framed[:middle], framed[middle + 1 :]

    def _joined(self, records: list[Record]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """All the tokens, and for each the number of its word."""
        tokenizer = self.tokenizer
        tokens, words, count = [], [], 0
        separator = separator_of(tokenizer) if tokenizer.sep_token_id is None else [tokenizer.sep_token_id]
        special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        for text, _ in encodings(tokenizer, records, special=True):
            ids, numbers = text.ids, [count + word for word in text.word_ids]
            count = numbers[-1] + 1 if numbers else count
            numbers = [_NO_WORD if id in special else number for id, number in zip(ids, numbers, strict=True)]
            tokens.append(np.array(ids + separator, np.int32))
            words.append(np.array(numbers + [_NO_WORD] * len(separator), np.int32))
        return np.concatenate(tokens), np.concatenate(words)

    def _masked(
        self, tokens: NDArray[np.int32], words: NDArray[np.int32], ordinary: NDArray[np.int32], random: Random
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        numbers, word_of = np.unique(words, return_inverse=True)
        lots = np.where(numbers == _NO_WORD, 1.0, random.random_sample(len(numbers)))
        chosen = (lots < self.args.mlm_probability) | ((lots == lots.min()) & (lots < 1))  # at least one
        chosen, fate = chosen[word_of], random.random_sample(len(numbers))[word_of]
        others = ordinary[random.randint(len(ordinary), size=len(tokens))]
        inputs = np.where(chosen & (fate < _MASKED + _REPLACED), others, tokens)
        inputs[chosen & (fate < _MASKED)] = self.tokenizer.mask_token_id
        return inputs, np.where(chosen, tokens, IGNORED)
