"""One label or one number for a text, or for a pair of texts."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.data.cache import Values
from potluck.peer.data.records import Record
from potluck.peer.errors import UsageError
from potluck.peer.tasks.base import Batch, Finding, Random, Sample, Task, check_texts, clipped, cut_share
from potluck.peer.tasks.labels import check_classes, number_in

_MOST_LABELS, _MOST_SHOWN = 2000, 12
_LARGEST_SCORE = 1e15  # its square has to fit in a float32


def _normal(label: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", label.strip()))  # pandas writes 1 as 1.0


class Classification(Task):
    """Trains a model to give a text, or a pair of texts, one label, or for a regression one number.

    The labels are fixed when the run is founded, so each has the same output at every peer.
    """

    name = "classification"
    model_class = AutoModelForSequenceClassification
    columns = ("text", "text_pair", "label")
    other_columns = (("text", "label"),)
    peft_type = "SEQ_CLS"

    @classmethod
    def clean(cls, record: Record) -> Record:
        if isinstance(record["label"], list):
            raise ValueError("label is a list, but a row can have only one")
        return record | {"label": _normal(check_texts(record, *cls.columns)["label"])}

    @classmethod
    def openings_of(cls, record: Record) -> Iterable[str]:
        yield record.get("text", "")
        yield repr(record)

    @classmethod
    def survey(cls, args: HFTrainerArguments, values_in: Callable[[str, int], Values]) -> HFTrainerArguments:
        ignored = set(map(_normal, args.ignore_labels))
        if both := set(args.labels) & ignored:
            raise UsageError(f"{min(both)!r} is among both labels and ignore_labels")
        if args.problem_type == "regression":
            if args.labels:
                raise UsageError("labels lists classes, but problem_type is regression")
            return args
        values = values_in("label", _MOST_LABELS + len(args.ignore_labels) + 1)
        if not (found := [label for label in values if label not in ignored]):
            raise UsageError("ignore_labels leaves out all its rows")
        if len(found) > _MOST_LABELS:
            remedy = "is that the right column? Numbers are predicted with --problem_type regression"
            raise UsageError(f"it has over {_MOST_LABELS} different labels, the limit: {remedy}")
        labels = args.labels or sorted(found, key=lambda label: (len(label) * label.isdecimal(), label))
        if unknown := sorted(set(found) - set(labels)):
            raise UsageError(f"it has the label {unknown[0]!r}, but labels are {', '.join(labels)[:300]}")
        folded = Counter(label.casefold() for label in labels)
        if alike := [label for label in labels if folded[label.casefold()] > 1]:
            raise UsageError(f"the labels {alike[0]!r} and {alike[1]!r} differ at most in their letter case")
        if not args.labels:
            check_classes({label: count for label, count in values.counts.items() if label not in ignored})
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

    @property
    def _regresses(self) -> bool:
        return self.args.problem_type == "regression"

    def model_settings(self) -> dict[str, Any]:
        labels = ["score"] if self._regresses else self.args.labels
        return {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: number for number, label in enumerate(labels)},
            "problem_type": self.args.problem_type,
            "pad_token_id": self.tokenizer.pad_token_id,
        }

    def review(self, drawn: list[Record], every: Iterable[Record]) -> Iterable[Finding]:
        ignored, counts = self._ignored, Counter(dict.fromkeys(self.args.labels, 0))
        counts.update(record["label"] for record in every)
        if unused := ignored - counts.keys():
            yield Finding(f"ignore_labels has {min(unused)!r}, but no row has that label")
        if self._regresses:
            if scores := {self._target(label): count for label, count in counts.items() if label not in ignored}:
                mean = np.average(list(scores), weights=list(scores.values()))
                yield Finding(f"Scores: from {min(scores):g} to {max(scores):g}, with a mean of {mean:g}", False)
        else:
            shown = [f"{label} {count:,}{' (left out)' * (label in ignored)}" for label, count in counts.most_common()]
            if (hidden := len(shown) - _MOST_SHOWN) > 1:
                shown[_MOST_SHOWN // 2 : -_MOST_SHOWN // 2] = [f"{hidden:,} more"]
            yield Finding(f"Rows by label: {', '.join(shown)}", warning=False, details={"labels": dict(counts)})
        lengths = [len(self._encoded(record, truncation=False).input_ids) for record in drawn]
        yield from cut_share("texts", lengths, self.args.seq_length)

    def _encoded(self, record: Record, **options: Any) -> Any:
        texts = (clipped(record[column], self.args.seq_length) for column in ("text", "text_pair") if column in record)
        return self.tokenizer(*texts, **options)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.args.labels)}

    @functools.cached_property
    def _ignored(self) -> set[str]:
        return set(map(_normal, self.args.ignore_labels))

    def _target(self, label: str) -> float:
        if not self._regresses:
            if label not in self._numbers:
                raise UsageError(f"dataset: the label {label!r} is not among the run's labels")
            return self._numbers[label]
        if (score := number_in(label)) is None or abs(score) > _LARGEST_SCORE:
            remedy = "write it so, or leave its rows out with ignore_labels"
            raise UsageError(f"dataset: the label {label[:80]!r} is no number such as 0.5, up to 1e15: {remedy}")
        return score

    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        for record in records:
            if record["label"] in self._ignored:
                self.complaints.add("their label is among ignore_labels")
                continue
            encoded = self._encoded(record, truncation=True, max_length=self.args.seq_length)
            if encoded.input_ids:
                yield {**encoded, "labels": self._target(record["label"])}

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return self.measure(model, batch)["loss"] if self._regresses else super().loss(model, batch)

    def measure(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        if self._regresses:  # computed here, since some models' own loss ignores problem_type
            inputs = {name: value for name, value in batch.items() if name != "labels"}
            errors = model(**inputs).logits[:, 0].float() - batch["labels"]
            return {"loss": errors.square().mean(), "mean_absolute_error": errors.abs().mean()}
        output = model(**batch)
        return {"loss": output.loss, "accuracy": (output.logits.argmax(-1) == batch["labels"]).float().mean()}

    def show(self, batch: Batch, row: int) -> dict[str, str]:
        label = batch["labels"][row]
        return super().show(batch, row) | {"labels": f"{label:g}" if self._regresses else self.args.labels[int(label)]}
