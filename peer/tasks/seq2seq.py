"""An encoder reads the prompt, and a decoder writes the completion."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers import AutoModelForSeq2SeqLM

from potluck.peer.data.records import Record
from potluck.peer.errors import UsageError
from potluck.peer.tasks.base import Batch, Finding, Random, Sample, Task, check_texts, clipped, cut_share

# The loss of these is the cross-entropy of their logits, but for Switch's routing, which training adds by itself.
# That of others can have more terms, so it is left to them.
PLAIN_LOSSES = ("t5", "mt5", "umt5", "longt5", "bart", "marian", "pegasus", "switch_transformers")


class Seq2Seq(Task):
    """Trains an encoder and a decoder to write a prompt's completion, up to and with its end-of-text token."""

    name = "seq2seq"
    model_class = AutoModelForSeq2SeqLM
    columns = ("prompt", "completion")
    new_head = False
    peft_type = "SEQ_2_SEQ_LM"

    @classmethod
    def clean(cls, record: Record) -> Record:
        return check_texts(record, *cls.columns)

    @classmethod
    def openings_of(cls, record: Record) -> Iterable[str]:
        yield record.get("prompt", "")
        yield repr(record)

    @classmethod
    def prepare_tokenizer(cls, tokenizer: Any) -> None:
        if hasattr(tokenizer, "set_tgt_lang_special_tokens"):
            raise UsageError(
                "seq2seq cannot set the language codes that this tokenizer needs, as mBART's and NLLB's do"
            )

    def review(self, drawn: list[Record], every: Iterable[Record]) -> Iterable[Finding]:
        length = self.args.seq_length
        for column in Seq2Seq.columns:
            texts = [clipped(record[column], length) for record in drawn if column in record]
            yield from cut_share(f"{column}s", [len(self.tokenizer(text).input_ids) for text in texts], length)

    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        for record in records:
            if (prompt := self._ids(record["prompt"])) and (completion := self._ids(record["completion"])):
                yield {"input_ids": prompt, "labels": completion}

    def loss(self, model: Any, batch: Batch) -> Tensor:
        if model.config.model_type not in PLAIN_LOSSES:
            return super().loss(model, batch)
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        before = model.prepare_decoder_input_ids_from_labels(batch["labels"])
        return self.cross_entropy(model(**inputs, decoder_input_ids=before, use_cache=False).logits, batch["labels"])

    def _ids(self, text: str) -> list[int]:
        """With an end-of-text token, which some tokenizers leave out, and without which an answer would never end."""
        text = clipped(text, self.args.seq_length)
        ids: list[int] = self.tokenizer(text, truncation=True, max_length=self.args.seq_length).input_ids
        end = self.tokenizer.eos_token_id
        return ids if end is None or end in ids[-2:] else [*ids[: self.args.seq_length - 1], end]
