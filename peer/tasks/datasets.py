"""A run's data, as its task reads it."""

from pathlib import Path

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.data.cache import DatasetCache
from potluck.peer.data.corpus import Corpus
from potluck.peer.data.records import Cutting
from potluck.peer.errors import UsageError
from potluck.peer.tasks.registry import find_task


def open_dataset(corpus: Corpus, args: HFTrainerArguments, cache: Path) -> DatasetCache:
    found = find_task(args)
    cutting = Cutting(found.kind, corpus.released_length or args.seq_length, args.eval_fraction)
    return DatasetCache(corpus, cutting, cache, found.digest)


def evaluation_dataset(stated: HFTrainerArguments, args: HFTrainerArguments, cache: Path) -> DatasetCache | None:
    """The eval_dataset that is `stated`, all held out, as a run with `args` reads it."""
    if not (corpus := Corpus.for_evaluation(stated)):
        return None
    if find_task(args).kind.reads_whole_corpus:
        raise UsageError(f"eval_dataset: {args.task} reads its data as a whole, and takes what it holds out from that")
    return open_dataset(corpus, args.changed(eval_fraction=1), cache)


def surveyed(args: HFTrainerArguments, dataset: DatasetCache, setting: str = "dataset") -> HFTrainerArguments:
    dataset.first  # noqa: B018 - its faults name their own files
    try:
        return find_task(args).kind.survey(args, dataset.values_in)
    except UsageError as error:
        raise UsageError(f"{setting}: {dataset.corpus}: {error}") from None
