"""Predicting each window of a text from the compressed windows before it."""

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from potluck import UsageError
from potluck.recipes.compression.arguments import CompressionArguments
from potluck.recipes.compression.compressor import Compressor, turn_off_dropout
from potluck.tasks import IGNORED, Batch, NextToken, Random, Record, Sample, check_texts, encodings, load_addition

# What stands before a window: the context's vectors, nothing, as many of its last tokens, or all of them.
Context = Literal["compressed", "none", "truncated", "full"]


class Compression(NextToken):
    """Trains a compressor, so that the decoder predicts each window of a text from the compressed windows before it.

    For a row with a context, a question and an answer, it is the context that is compressed.
    """

    name = "compression"
    version = 1
    arguments = CompressionArguments
    columns = ("context", "question", "answer")
    other_columns = (("text",),)
    running_text = numbers_documents = True
    args: CompressionArguments

    def __init__(self, args: CompressionArguments, tokenizer: Any) -> None:
        super().__init__(args, tokenizer)
        window = args.window_size
        if odd := [ratio for ratio in args.ratios if window % ratio]:
            raise UsageError(f"window_size is {window}, which is no multiple of the compression ratio {odd[0]}")
        if args.seq_length <= window:
            raise UsageError(f"seq_length is {args.seq_length}, but must be above window_size, {window}")
        if args.super_tokenizer_max_length < window:
            raise UsageError(f"super_tokenizer_max_length must be at least window_size, {window}")
        if args.lora_r:
            raise UsageError("lora_r is set, but compression trains a compressor, and no adapters")

    @classmethod
    def clean(cls, record: Record) -> Record:
        return check_texts(record, *record)

    @classmethod
    def split_by(cls, record: Record) -> str | None:
        return record.get("context")

    @classmethod
    def prepare_tokenizer(cls, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None:
            raise UsageError("compression needs a tokenizer with an end-of-text token")

    def extend(self, model: Any) -> Compressor:
        compressor = Compressor(model, self.args.super_tokenizer_num_hidden_layers)
        if self.args.is_model_frozen:
            turn_off_dropout(model)
        return compressor

    def initialise(self, model: Any) -> None:
        if self.args.super_tokenizer_name_or_path:
            load_addition(model, self.args.super_tokenizer_name_or_path)

    @property
    def _span(self) -> int:
        """Whole windows, and no more than training has shown the compressor."""
        args = self.args
        return min(args.super_tokenizer_max_length, args.seq_length - 1) // args.window_size * args.window_size

    @property
    def positions(self) -> int:
        args = self.args
        return 1 + max(
            self._span, min(args.seq_length // args.ratios[0] + args.ratios[-1] + args.window_size, args.seq_length)
        )

    def ids(self, text: str) -> list[int]:
        return list(next(encodings(self.tokenizer, [{"text": text}]))[0].ids)

    def question_ids(self, question: str) -> list[int]:
        return self.ids(f"\n\n{question.strip()}\n\n")

    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        self.complaints.add(f"a text must be longer, and a question shorter, than window_size, {self.args.window_size}")
        for record in records:
            yield from self._blocks(record, random) if "text" in record else self._answered(record, random)

    def _blocks(self, record: Record, random: Random) -> Iterator[Sample]:
        ids, length, window = self.ids(record["text"]), self.args.seq_length, self.args.window_size
        for start in range(0, len(ids), length):
            shape = {"ratio": int(random.choice(self.args.ratios)), "first": window, "window": window}
            yield from _scored_after(window, ids[start : start + length], document=record["document"], **shape)

    def _answered(self, record: Record, random: Random) -> Iterator[Sample]:
        """One window: what the ratio leaves over of the context, the question, and the answer."""
        args, question, ratio = self.args, self.question_ids(record["question"]), int(random.choice(self.args.ratios))
        tail = [*question, *self.ids(record["answer"]), self.tokenizer.eos_token_id][: args.window_size]
        context, document = self.ids(record["context"])[: args.seq_length - len(tail)], record["context"].encode()
        shape = {"ratio": ratio, "first": len(context) // ratio * ratio, "window": args.seq_length}
        return _scored_after(len(context) + len(question), context + tail, document=zlib.crc32(document), **shape)

    def begun(self, model: Any, embeddings: Tensor) -> Tensor:
        """After a first token, which predicts the next where there is no context. Many models also fail without one."""
        tokenizer = self.tokenizer
        token = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        first = model.get_input_embeddings()(torch.full((len(embeddings), 1), token, device=embeddings.device))
        return torch.cat([first, embeddings], 1)

    def compressor_outputs(self, model: Any, ids: Tensor) -> Tensor:
        """At a ratio of k, every kth of these stands for the k tokens that end there."""
        spans = model.get_input_embeddings()(ids).split(self._span, 1)
        return torch.cat([model.addition(self.begun(model, span))[:, 1:] for span in spans], 1)

    def summed_loss(self, model: Any, batch: Batch, context: Context = "compressed") -> Tensor:
        ids, labels, windows = batch["input_ids"], batch["labels"], _windows(batch)
        embeddings, ratios = model.get_input_embeddings()(ids), batch["ratio"].tolist()
        if context == "compressed":
            longest = max(1, *(start for _, start, _ in windows))
            outputs = self.compressor_outputs(model, batch.get("context_ids", ids)[:, :longest])
        alike: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # by their contexts' length, to save padding
        for row, start, stop in windows:
            ratio = ratios[row]
            if context == "compressed":
                before = outputs[row, ratio - 1 : start : ratio]
            else:
                kept = {"none": 0, "truncated": start // ratio, "full": start}[context]
                before = embeddings[row, start - kept : start]
            alike[len(before)].append((torch.cat([before, embeddings[row, start : stop - 1]]), labels[row, start:stop]))
        return torch.stack([self._decoded_loss(model, *zip(*rows, strict=True)) for rows in alike.values()]).sum()

    def _decoded_loss(self, model: Any, inputs: Sequence[Tensor], labels: Sequence[Tensor]) -> Tensor:
        targets = nn.utils.rnn.pad_sequence(list(labels), batch_first=True, padding_value=IGNORED)
        embeddings = self.begun(model, nn.utils.rnn.pad_sequence(list(inputs), batch_first=True))
        width = targets.shape[1]
        logits = model(inputs_embeds=embeddings, use_cache=False, logits_to_keep=width).logits[:, -width:]
        return self.summed_cross_entropy(logits, targets)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return self.summed_loss(model, batch) / (batch["labels"] != IGNORED).sum()

    def perplexity(self, model: Any, samples: Sequence[Sample], context: Context = "compressed") -> float:
        size = self.args.per_device_eval_batch_size
        total, tokens = 0.0, 0
        for start in range(0, len(samples), size):
            batch = {
                name: value.to(model.device) for name, value in self.collate(samples[start : start + size]).items()
            }
            total, tokens = total + float(self.summed_loss(model, batch, context)), tokens + self.weight(batch)
        return math.exp(min(total / tokens, 700))

    def assess(self, model: Any, samples: Sequence[Sample]) -> dict[str, float]:
        """A compressor can lower the loss by merely setting the tone. Only beating another document's shows more."""
        by_ratio = itertools.groupby(
            sorted(samples, key=lambda sample: sample["ratio"]), lambda sample: sample["ratio"]
        )
        found = {f"perplexity_at_{ratio}": self.perplexity(model, list(some)) for ratio, some in by_ratio}
        found["perplexity_without_context"] = self.perplexity(model, samples, "none")
        if swapped := with_other_contexts(samples):
            found["perplexity_with_another"] = self.perplexity(model, swapped)
        return found

    def show(self, batch: Batch, row: int) -> dict[str, str]:
        return super().show(batch, row) | {"ratio": str(int(batch["ratio"][row]))}


def _windows(batch: Batch) -> list[tuple[int, int, int]]:
    """The row, start and stop of each window that is scored."""
    firsts, lengths, sizes = batch["first"].tolist(), batch["attention_mask"].sum(1).tolist(), batch["window"].tolist()
    return [
        (row, start, min(start + size, length))
        for row, (first, length, size) in enumerate(zip(firsts, lengths, sizes, strict=True))
        for start in range(first, length, size)
    ]


def _scored_after(unscored: int, ids: list[int], **more: int) -> Iterator[Sample]:
    if unscored < len(ids):
        labels = np.where(np.arange(len(ids)) < unscored, IGNORED, ids)
        yield {"input_ids": np.array(ids, np.int32), "labels": labels, **more}


def with_other_contexts(samples: Sequence[Sample]) -> list[Sample]:
    """Each with the text of the next one from another document to compress. None if all are from one."""
    swapped = []
    for number, sample in enumerate(samples):
        others = (samples[(number + ahead) % len(samples)] for ahead in range(len(samples)))
        if not (other := next((each for each in others if each["document"] != sample["document"]), None)):
            return []
        swapped.append(sample | {"context_ids": np.resize(other["input_ids"], len(sample["input_ids"]))})
    return swapped
