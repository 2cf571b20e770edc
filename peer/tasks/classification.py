"""One label for a text, or for a pair of texts."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from potluck.peer.data.records import Record
from potluck.peer.errors import UsageError
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.tasks.base import Batch, Random, Sample, Task, check_texts

_MOST_LABELS = 2000


class Classification(Task):
    name = "classification"
    model_class = AutoModelForSequenceClassification
    columns = ("text", "text_pair", "label")
    other_columns = (("text", "label"),)
    peft_type = "SEQ_CLS"

    @classmethod
    def clean(cls, record: Record) -> Record:
        label = unicodedata.normalize("NFC", check_texts(record, *cls.columns)["label"].strip())
        return record | {"label": re.sub(r"^(-?\d+)\.0+$", r"\1", label)}  # as pandas writes a column with gaps

    @classmethod
    def survey(cls, args: HFTrainerArguments, values_in: Callable[[str, int], list[str]]) -> HFTrainerArguments:
        found = values_in("label", _MOST_LABELS + 1)
        if len(found) > _MOST_LABELS:
            raise UsageError(f"it has over {_MOST_LABELS} different labels, the limit: is that the right column?")
        labels = args.labels or sorted(found, key=lambda label: (len(label) * label.isdecimal(), label))
        if unknown := sorted(set(found) - set(labels)):
            raise UsageError(f"it has the label {unknown[0]!r}, but labels are {', '.join(labels)[:300]}")
        folded = [label.casefold() for label in labels]
        if alike := [label for label in labels if folded.count(label.casefold()) > 1]:
            raise UsageError(f"the labels {alike[0]!r} and {alike[1]!r} differ at most in their letter case")
        if len(labels) < 2:
            raise UsageError(f"its only label is {labels[0]!r}: list them all with --labels")
        return args.changed(labels=labels)

    @classmethod
    def follow_pretrained(cls, args: HFTrainerArguments, stated: HFTrainerArguments, config: Any) -> HFTrainerArguments:
        """A head that knows these labels already keeps them in its order."""
        numbers = {str(label).casefold(): number for number, label in config.id2label.items()}
        if stated.labels or numbers.keys() != {label.casefold() for label in args.labels}:
            return args
        return args.changed(labels=sorted(args.labels, key=lambda label: numbers[label.casefold()]))

    @classmethod
    def prepare_tokenizer(cls, tokenizer: Any) -> None:
        if tokenizer.pad_token is None:  # by which a causal model finds a text's end
            tokenizer.pad_token = tokenizer.eos_token

    def model_settings(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.args.labels)),
            "label2id": {label: number for number, label in enumerate(self.args.labels)},
            "problem_type": "single_label_classification",
            "pad_token_id": self.tokenizer.pad_token_id,
        }

    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        numbers = {label: number for number, label in enumerate(self.args.labels)}
        for record in records:
            if record["label"] not in numbers:
                raise UsageError(f"dataset: the label {record['label']!r} is not among the run's labels")
            encoded = self.tokenizer(
                record["text"], record.get("text_pair"), truncation=True, max_length=self.args.seq_length
            )
            if encoded.input_ids:
                yield {**encoded, "labels": numbers[record["label"]]}

    def measure(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        output = model(**batch)
        return {"loss": output.loss, "accuracy": (output.logits.argmax(-1) == batch["labels"]).float().mean()}

    def show(self, batch: Batch, row: int) -> dict[str, str]:
        return super().show(batch, row) | {"labels": self.args.labels[int(batch["labels"][row])]}
