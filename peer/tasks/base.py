"""The class that every task extends, a user's own included."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.data.cache import Values
from potluck.peer.data.records import Record
from potluck.peer.tasks.losses import IGNORED as IGNORED
from potluck.peer.tasks.losses import summed_cross_entropy

Sample = dict[str, Any]  # numbers, and sequences of them
Batch = dict[str, Tensor]
Random = np.random.RandomState  # the one generator that NumPy never changes
NOTABLE_SHARE = 0.01  # of the records, from which a loss is worth a warning
_MOST_CHARACTERS_IN_A_TOKEN = 128


class Finding(NamedTuple):
    """What a user should know about the data before the run."""

    text: str
    warning: bool = True
    event: str = "data"
    details: Mapping[str, Any] = {}


class Task(ABC):
    """Says what a run teaches: which columns it reads, how records become samples, and what their loss is.

    A subclass needs a `name`, its `columns` and `samples`. The rest suits a model that computes its own loss.
    """

    name: ClassVar[str]
    version: ClassVar[int | None] = None  # what peers must agree on, in place of a hash of the task's file
    arguments: ClassVar[type[HFTrainerArguments]] = HFTrainerArguments  # a subclass adds the task's own settings
    model_class: Any = AutoModelForCausalLM
    columns: ClassVar[tuple[str, ...]] = ("text",)
    other_columns: ClassVar[tuple[tuple[str, ...], ...]] = ()  # tried in turn, for data that lacks `columns`
    optional_columns: ClassVar[tuple[str, ...]] = ()  # read beside those, from each row that has them
    mixes_layouts: ClassVar[bool] = False  # whether those are other kinds of record, to be read side by side
    running_text: ClassVar[bool] = False  # whether a record's text may be cut into pieces, and plain text files be read
    numbers_documents: ClassVar[bool] = False  # whether each such piece says which "document" it is from
    reads_whole_corpus: ClassVar[bool] = False  # whether `study` is called. Every member must then have the same data
    new_head = True  # whether pretrained weights may lack the layers on top
    peft_type: str | None = None

    def __init__(self, args: HFTrainerArguments, tokenizer: Any) -> None:
        self.args, self.tokenizer = args, tokenizer
        self.complaints: set[str] = set()  # why records have given no sample, for the user
        self.is_released = False  # whether its data is that of a run of 0.1.0, which must not be refused now
        self.step = 0  # of the run, at which the model's weights stand
        self.summed_cross_entropy: Callable[[Tensor, Tensor], Tensor] = summed_cross_entropy  # compiled, if asked

    @classmethod
    def clean(cls, record: Record) -> Record:
        """Sees each record before the run starts. A ValueError is reported with the file and the line."""
        return record

    @classmethod
    def split_by(cls, record: Record) -> bool | str | None:
        """Whether a cleaned record is held out, or a text that it shares with those that go the same way."""
        return None

    @classmethod
    def openings_of(cls, record: Record) -> Iterable[str]:
        """Texts that stand for ever longer beginnings of a record, the last for all of it.

        Records that begin alike are held out together, and none is trained on that begins or continues one that the
        run is measured on.
        """
        return ()

    @classmethod
    def survey(cls, args: HFTrainerArguments, values_in: Callable[[str, int], Values]) -> HFTrainerArguments:
        """Completes or checks the settings. `values_in(column, most)` gives the distinct values in the data."""
        return args

    @classmethod
    def follow_pretrained(cls, args: HFTrainerArguments, stated: HFTrainerArguments, config: Any) -> HFTrainerArguments:
        """Fits what `survey` has added to the stated settings to the config of the weights that a run starts from."""
        return args

    @classmethod  # noqa: B027 - most tasks take a tokenizer as it is
    def prepare_tokenizer(cls, tokenizer: Any) -> None:
        """At the founder, before the tokenizer is shared."""

    def review(self, drawn: list[Record], every: Iterable[Record]) -> Iterable[Finding]:
        """Before a peer trains on data. `drawn` are some hundred records taken at random, and `every` reads them all.

        Raises UsageError if the data would teach the wrong thing.
        """
        return ()

    def stop_tokens(self) -> list[int]:
        """Those that end what the model is taught to write. The exported model generates up to any of them."""
        return []

    def model_settings(self) -> dict[str, Any]:
        """Laid over the model's config."""
        return {}

    def check_model(self, model: Any) -> None:  # noqa: B027
        """At the founder. Raises UsageError for a model that would run, but learn the wrong thing."""

    def extend(self, model: Any) -> nn.Module | None:
        """At every peer. It may freeze weights, and return a module to train with them, as `model.addition`."""
        return None

    def initialise(self, model: Any) -> None:  # noqa: B027
        """At the founder, after `extend`. It may change the weights that the run starts from."""

    def learning_rate(self, parameter_name: str) -> float:
        return self.args.learning_rate

    @property
    def positions(self) -> int:
        """The longest input that the model is given."""
        return self.args.seq_length

    @property
    def group_size(self) -> int | None:
        """If a sample's loss depends on the others in its pass: how many every pass must have."""
        return None

    def study(self, training: Iterable[Record], held_out: Iterable[Record]) -> None:  # noqa: B027
        """With `reads_whole_corpus`, in every process before its first sample."""

    @abstractmethod
    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        """Any number for each record. All peers must get the same, so draw only from `random`."""

    def held_out_samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        return self.samples(records, random)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Pads sequences at their ends, and adds an attention mask."""
        pad = self.tokenizer.pad_token_id
        fills = {"labels": IGNORED, "input_ids": 0 if pad is None else pad}
        batch = {key: self._padded([sample[key] for sample in samples], fills.get(key, 0)) for key in samples[0]}
        if "input_ids" in batch and "attention_mask" not in batch:
            batch["attention_mask"] = self._padded([np.ones(len(s["input_ids"]), int) for s in samples], 0)
        return batch

    def _padded(self, values: list[Any], fill: int) -> Tensor:
        rows = [torch.as_tensor(value) for value in values]
        rows = [row.float() if row.is_floating_point() else row.long() for row in rows]
        if rows[0].ndim != 1:
            return torch.stack(rows)
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)
        if padded.is_floating_point():  # a vector of targets, and no sequence of tokens
            return padded
        width = padded.shape[1]
        extra = min(-width % self.args.pad_to_multiple_of, max(self.args.seq_length - width, 0))
        return torch.nn.functional.pad(padded, (0, extra), value=fill)

    def weight(self, batch: Batch) -> int:
        """What the loss is a mean over, so that batches of any size add up rightly."""
        labels = batch["labels"]
        if labels.is_floating_point() or labels.ndim < 2:
            return len(labels)
        shifted = self.model_class is AutoModelForCausalLM  # nothing predicts the first token
        return int((labels[:, int(shifted) :] != IGNORED).sum())

    def loss(self, model: Any, batch: Batch) -> Tensor:
        loss: Tensor = model(**batch).loss
        return loss

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the targets that are not IGNORED. It takes far less memory than torch's, for a vocabulary."""
        return self.summed_cross_entropy(logits, targets) / (targets != IGNORED).sum()

    def measure(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """For held-out data: the loss, and any other means over the batch's weight."""
        return {"loss": self.loss(model, batch)}

    def assess(self, model: Any, samples: Sequence[Sample]) -> dict[str, float]:
        """Figures that take the held-out samples as a whole, and so are no means over batches."""
        return {}

    def show(self, batch: Batch, row: int) -> dict[str, str]:
        """One sample in words, for `potluck plan --show_batches`."""
        ids = batch["input_ids"][row][batch["attention_mask"][row].bool()]
        labels = batch["labels"][row]
        return {"input": self.tokenizer.decode(ids), "labels": self._show_labels(labels)}

    def _show_labels(self, labels: Tensor) -> str:
        if labels.ndim == 0 or labels.is_floating_point() or "Classification" in self.model_class.__name__:
            return str(labels[labels != IGNORED].tolist() if labels.ndim else labels.item())
        runs = np.split(labels.numpy(), np.flatnonzero(labels.numpy() == IGNORED))
        return " … ".join(self.tokenizer.decode(scored) for run in runs if len(scored := run[run != IGNORED]))


def clipped(text: str, tokens: int) -> str:
    """The start of a text that will be cut to `tokens`. Tokenizers take a hundred times their input in memory."""
    return text[: _MOST_CHARACTERS_IN_A_TOKEN * tokens]


def cut_share(what: str, lengths: Sequence[int], seq_length: int) -> Iterator[Finding]:
    """`lengths` are in tokens."""
    if (share := sum(length > seq_length for length in lengths) / max(len(lengths), 1)) >= NOTABLE_SHARE:
        yield Finding(f"About {share:.0%} of the {what} lose their end, since seq_length is {seq_length}")


def check_texts(record: Record, *columns: str) -> Record:
    for column in columns:
        if not isinstance(record.get(column, ""), str):
            raise ValueError(f"{column} must be text, but is a {type(record[column]).__name__}")
    return record
