"""What a new run will be, from its founder's settings and data. No weights are read, so `potluck plan` can show it."""

import shutil
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from potluck.peer.config.arguments import CollaborativeArguments, HFTrainerArguments
from potluck.peer.config.schedule import automatic_mode
from potluck.peer.data import sharing
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import UsageError
from potluck.peer.models.factory import ModelFactory
from potluck.peer.models.sources import Sources
from potluck.peer.tasks.datasets import evaluation_dataset, open_dataset, surveyed
from potluck.peer.tasks.registry import find_task
from potluck.peer.training import defaults
from potluck.peer.training.data_checks import review, review_evaluation
from potluck.peer.training.samples import Samples


class NewRun:
    """Reads a founder's data, and refuses any that would teach the wrong thing. It starts the run's files afresh."""

    def __init__(
        self, stated: HFTrainerArguments, sources: Sources, corpus: Corpus, run_files: Path, cache: Path
    ) -> None:
        shutil.rmtree(run_files, ignore_errors=True)
        self.evaluation = evaluation_dataset(stated, stated, cache)
        if self.evaluation and (written := sharing.write_evaluation(self.evaluation, run_files)):
            corpus = replace(corpus, evaluation=written.sources)
        if corpus.weights and find_task(stated).kind.reads_whole_corpus:
            raise UsageError(f"dataset_weights: {stated.task} reads its data as a whole, so it cannot be a mixture")
        self.dataset = open_dataset(corpus, stated, cache)
        self.factory = ModelFactory.begun(stated, sources, self.dataset, run_files, cache)
        if (measured := self.dataset.first.contents.measured) and "eval_fraction" in stated.stated():
            raise UsageError(f"eval_fraction is set, but {measured[0]} is held out in its place: leave it out")
        self.samples = Samples(self.factory.task, self.dataset, stated.seed)
        self.findings = review(self.samples)
        if self.evaluation:
            surveyed(self.factory.args, self.evaluation, "eval_dataset")
            self.findings += review_evaluation(Samples(self.factory.task, self.evaluation, 0))

    def derived(self, rules: CollaborativeArguments) -> dict[str, Any]:
        mode = automatic_mode(self.factory.args, rules)
        return mode | defaults.batch_and_length(self.factory.args, rules.pick(rules.stated() | mode), self.samples)
