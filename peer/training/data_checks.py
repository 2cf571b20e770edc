"""What a user is told about the data before training on it, and the checks that can refuse it."""

from collections.abc import Iterator

import numpy as np

from potluck.peer.data.cache import DatasetCache
from potluck.peer.data.records import Record
from potluck.peer.tasks.base import NOTABLE_SHARE, Finding
from potluck.peer.training.samples import Samples

_TEXTS_READ, _CHARACTERS_READ = 32, 2**14  # for unknown tokens
_NOTABLE_UNKNOWN = 0.005
_MOST_NAMED = 3


def review(samples: Samples) -> list[Finding]:
    """Raises UsageError for data that would teach the wrong thing."""
    drawn, dataset = samples.drawn(), samples.dataset
    return [
        *_split(dataset),
        *samples.task.review(drawn, dataset.every()),
        *unused_data(samples),
        *_unknown(samples, drawn),
    ]


def review_held_out(samples: Samples) -> list[Finding]:
    """The warnings about data that is only measured."""
    found = samples.task.review(samples.drawn(held_out=True), samples.dataset.every())
    return [finding for finding in (*found, *unused_data(samples, held_out=True)) if finding.warning]


def review_evaluation(samples: Samples) -> list[Finding]:
    dataset, found = samples.dataset, review_held_out(samples)
    which = (
        f"{'the first ' if dataset.shards else ''}{dataset.first.contents.counts[True]:,} records of {dataset.corpus}"
    )
    sent = Finding(
        f"The run is measured on {len(samples.held_out()):,} samples from {which}, which are sent to every member",
        warning=False,
    )
    return [sent, *(finding._replace(text=f"In eval_dataset: {finding.text}") for finding in found)]


def unused_data(samples: Samples, *, held_out: bool = False) -> Iterator[Finding]:
    """What of the data goes unused."""
    if (contents := samples.dataset.first.contents).left_out:
        text = f"Left out {contents.left_out:,} rows of the data. The first: {contents.first_left_out}"
        yield Finding(text, event="rows_left_out", details={"rows": contents.left_out})
    if (share := samples.barren_share(held_out=held_out)) >= NOTABLE_SHARE or (held_out and share):
        text = f"About {share:.0%} of the records give no sample: {samples.why_barren}"
        yield Finding(text, event="records_unused", details={"share": share})


def _split(dataset: DatasetCache) -> Iterator[Finding]:
    contents, corpus = dataset.first.contents, dataset.corpus
    listed = corpus.listed(dataset.cutting.eval_fraction) if corpus.kind == "files" else []
    measured = contents.measured
    text = f"{'The first segment has ' if dataset.shards else ''}{contents.counts[False]:,} records to train on"
    if not corpus.evaluation:
        text += f", and {contents.counts[True]:,} held out" + (f": those of {_names(measured)}" if measured else "")
    if unread := [str(file.path) for file in listed if file.split != "train" and str(file.path) not in measured]:
        text += f". Never trained on, since named for validation or testing: {_names(unread)}"
    yield Finding(text, warning=False)
    if dataset.holds_out_too_much(contents):
        yield Finding("That is far more than eval_fraction, since what begins alike is held out together")
    if contents.copies:
        yield Finding(f"Left out {contents.copies:,} records, which are also in the data for measuring", warning=False)


def _names(files: list[str]) -> str:
    more = f" and {len(files) - _MOST_NAMED:,} more" if len(files) > _MOST_NAMED else ""
    return ", ".join(files[:_MOST_NAMED]) + more


def _unknown(samples: Samples, drawn: list[Record]) -> Iterator[Finding]:
    tokenizer = samples.task.tokenizer
    unknown = tokenizer.unk_token_id
    if unknown in (None, tokenizer.eos_token_id, tokenizer.pad_token_id) or samples.task.reads_whole_corpus:
        return
    drawn = drawn[:_TEXTS_READ] if samples.task.running_text else drawn
    made = samples.made_from(drawn)
    for column, what in (("input_ids", "tokens"), ("labels", "scored tokens")):
        rows = [
            row for sample in made if (row := np.asarray(sample.get(column, 0))).ndim == 1 and row.dtype.kind == "i"
        ]
        if column == "labels" and "Classification" in samples.task.model_class.__name__:
            return
        tokens = np.concatenate([np.zeros(0, int), *rows])
        if (share := (tokens == unknown).sum() / max((tokens >= 0).sum(), 1)) >= _NOTABLE_UNKNOWN:
            letters = {c for record in drawn for value in record.values() for c in str(value)[:_CHARACTERS_READ]}
            lacking = [c for c in sorted(letters) if unknown in tokenizer(c, add_special_tokens=False).input_ids]
            such_as = f", such as {' '.join(lacking[:8])}" if lacking else ""
            yield Finding(
                f"About {share:.1%} of the {what} are {tokenizer.unk_token}: the tokenizer lacks some of the data's "
                f"characters{such_as}, so the model can neither read nor write them"
            )
