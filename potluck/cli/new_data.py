"""The data that `potluck amend` gives a run, checked as its founding data was."""

from pathlib import Path

from msgspec.structs import replace

from potluck.peer.admin.commands import Admin
from potluck.peer.auth.keyring import milliseconds
from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.data import sharing, streams
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import UsageError
from potluck.peer.protocol.manifest import Values
from potluck.peer.startup import slow_imports
from potluck.peer.tasks.settings import trainer_arguments
from potluck.peer.telemetry.events import printable


def new_data(corpus: Corpus, args: HFTrainerArguments, admin: Admin, folder: Path) -> tuple[Values, list[Path]]:
    manifest = admin.run.manifest
    if "task" not in manifest.settings:
        raise UsageError("dataset: this run was founded by a script, which reads its own data")
    if corpus.kind == "files" and not args.share_data:
        raise UsageError("dataset: new data has to be sent to every member; pass --share_data to allow that")
    if corpus.hub and ((info := streams.repo_info(str(corpus))).private or info.gated):
        raise UsageError(f"dataset: {corpus} is private or gated, and running peers would not use their tokens for it")
    with slow_imports():
        from potluck.peer.models.factory import ModelFactory
        from potluck.peer.tasks.datasets import open_dataset, surveyed
        from potluck.peer.tasks.registry import find_task
        from potluck.peer.training.data_checks import review
        from potluck.peer.training.samples import Samples

    own = {"task": manifest.settings["task"], "task_file": args.task_file, "dataloader_num_workers": 0}
    runs = trainer_arguments(own).within(manifest.settings)
    if find_task(runs).kind.reads_whole_corpus:
        raise UsageError(f"dataset: what {runs.task} teaches rests on all its data, so new data needs a new run")
    if evaluation := sharing.evaluation_in(manifest.files, admin.folder.run_files):
        corpus = replace(corpus, evaluation=evaluation.sources)
    dataset = open_dataset(corpus, runs, folder)
    samples = Samples(ModelFactory(surveyed(runs, dataset), admin.folder.run_files, folder).task, dataset, runs.seed)
    for finding in review(samples):
        print(printable(finding.text))
    samples.first(1)  # a fault in this, or in the held-out samples, would end every peer
    if not evaluation:
        samples.held_out()
    # The number is in the files' names, so another copy of the founder must not choose the same.
    return sharing.describe(dataset, args.share_data, milliseconds(), folder)
