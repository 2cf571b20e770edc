"""The model, data and schedule of a run: made by its founder, and rebuilt from the manifest by everyone else."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from potluck.peer.admin.invitation import YOUR_COPY, Invitation, words_to_fill_in
from potluck.peer.config.arguments import MAX_COUNT, HFTrainerArguments, UpdateArguments
from potluck.peer.config.fields import contradiction
from potluck.peer.config.schedule import LENGTHS, Extent, Schedule, counts_steps, kept_warmup, length_of, with_length
from potluck.peer.data import sharing
from potluck.peer.data.cache import DatasetCache
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import UsageError
from potluck.peer.models import loading
from potluck.peer.models.factory import ModelFactory
from potluck.peer.protocol.manifest import OWN_DATA, Run
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.tasks.base import Finding, Sample
from potluck.peer.tasks.datasets import evaluation_dataset, open_dataset, surveyed
from potluck.peer.tasks.registry import find_task
from potluck.peer.telemetry.events import Events
from potluck.peer.training import defaults
from potluck.peer.training.data_checks import review, unused_data
from potluck.peer.training.new_run import NewRun
from potluck.peer.training.peer_config import PeerConfig
from potluck.peer.training.samples import Samples

LATEST = MAX_COUNT  # the step whose data is got ready before joining: what an amendment has replaced may be gone


class Workload:
    """Holds a run's model factory, schedule and data, as this peer has them.

    A founder makes them from its settings. A joiner rebuilds them from the manifest, and is refused if what it has
    stated contradicts the run. The data is asked for by step, since an amendment can change it.
    """

    def __init__(self, factory: ModelFactory, own: Corpus | None, bootstrap: Bootstrap) -> None:
        self.factory, self.own_corpus, self.bootstrap = factory, own, bootstrap
        self.founding_model: Any = None
        self._founding_settings: dict[str, Any] = {}
        self._founding_files: list[str] = []
        self._own_dataset: DatasetCache | None = None
        self._evaluation: Samples | None = None
        self._schedule: tuple[Run, Schedule] | None = None
        self._current: tuple[sharing.Described, Samples, bool] | None = None

    @classmethod
    def prepare(cls, peer_config: PeerConfig, bootstrap: Bootstrap) -> Self:
        loading.quiet_transformers()
        run = bootstrap.connect(peer_config.trainer_args)
        return cls._of_run(run, peer_config, bootstrap) if run else cls._for_founding(peer_config, bootstrap)

    @classmethod
    def _for_founding(cls, peer_config: PeerConfig, bootstrap: Bootstrap) -> Self:
        args, folder = peer_config.trainer_args, bootstrap.folder
        assert peer_config.corpus is not None
        found = find_task(args)
        new_run = NewRun(args, peer_config.sources, peer_config.corpus, folder.run_files, folder.cache)
        _tell(new_run.findings, bootstrap.events)
        described, _ = sharing.describe(new_run.dataset, args.share_data, 0, folder.run_files)
        derived = new_run.derived(peer_config.collab_args)
        rules = peer_config.collab_args.pick(peer_config.collab_args.stated() | derived)
        args = with_length(new_run.factory.args.changed(**derived), rules, new_run.samples.count)
        model = ModelFactory(args, folder.run_files, folder.cache).found(peer_config.sources)
        derived |= defaults.learning_rate(args, model)
        args = args.changed(**derived)
        if derived:
            text = ", ".join(f"{name} {value}" for name, value in derived.items())
            bootstrap.events.emit("defaults", f"Chosen for this model and data: {text}", **derived)

        self = cls(ModelFactory(args, folder.run_files, folder.cache), peer_config.corpus, bootstrap)
        self.founding_model = model
        self._own_dataset = new_run.dataset
        samples = Samples(self.factory.task, new_run.dataset, args.seed)
        self._current = (sharing.Described.within(described), samples, True)
        self._founding_files = sorted(path.name for path in folder.run_files.iterdir() if path.is_file())
        self._founding_settings = {
            **args.shared(),
            **described,
            "model_name_or_path": Path(peer_config.sources.weights).name if peer_config.sources.weights else None,
            "base_repo": self.factory.frozen.repo if self.factory.frozen else None,
            "eval_digest": new_run.evaluation.digest if new_run.evaluation else None,
            "derived_steps": not counts_steps(new_run.factory.args),
            "default_warmup": "warmup_steps" not in peer_config.trainer_args.stated(),
            "warmup_ratio": ratio if isinstance(ratio := peer_config.trainer_args.warmup_steps, float) else None,
            "task_digest": found.digest,
            "task_installed": found.installed,
        }
        bootstrap.propose(rules.stated(), self._founding_settings, self._founding_files)
        return self

    @classmethod
    def _of_run(cls, run: Run, peer_config: PeerConfig, bootstrap: Bootstrap) -> Self:
        if "task" not in run.manifest.settings:
            raise UsageError("this run was founded by a script with its own model and loop: join it with that script")
        args, folder = peer_config.trainer_args, bootstrap.folder
        if isinstance(args.warmup_steps, float):
            args = args.changed(warmup_steps=kept_warmup(args.warmup_steps, _founding_length(run)))
        for name in LENGTHS[1:]:
            if getattr(args, name) and not run.has_had(name, getattr(args, name)) and (length := run.latest.length):
                founded = run.manifest.settings.get(name)
                remedy = f"leave it out, or as its founder raise {length.setting} above {length.count}"
                raise UsageError(
                    f"{name} is {getattr(args, name)} here, but was {founded or 'not set'} in this run: {remedy}"
                )
        found = find_task(run.complete(args))
        if found.digest != run.manifest.settings.get("task_digest"):
            raise UsageError(f"the code of the task {found.kind.name} differs from its founder's: get the same version")
        args = run.complete(found.kind.arguments.pick(args.stated()))
        self = cls(ModelFactory(args, folder.run_files, folder.cache), peer_config.corpus, bootstrap)
        _check_sources(peer_config, run, self.factory)
        if peer_config.corpus and not any(
            self._has_had(stage, peer_config.corpus) for stage in run.stages if "dataset" in stage
        ):
            raise UsageError(
                f"dataset: this is not the run's data, which is {run.manifest.settings['dataset']} and stays as it "
                "was then. Leave dataset out; the founder can change it with potluck amend"
            )
        named = evaluation_dataset(peer_config.trainer_args, args, folder.cache)
        if named and named.digest != run.manifest.settings.get("eval_digest"):
            raise UsageError(
                "eval_dataset: this is not what the run is measured on, which its founder chose and which stays as "
                "it was then. Leave eval_dataset out"
            )
        return self

    @property
    def args(self) -> HFTrainerArguments:
        return self.factory.args

    @property
    def update_args(self) -> UpdateArguments:
        return UpdateArguments.pick(self.args.shared() | ({"total_samples": None} if self.args.total_steps else {}))

    @property
    def schedule(self) -> Schedule:
        """It follows amendments. The loop asks after every batch."""
        run = self.bootstrap.run
        assert run is not None
        if not self._schedule or self._schedule[0] is not run:
            self._schedule = run, Schedule.of(self.args, run.latest.rules, run.latest.length)
        return self._schedule[1]

    def take_model(self) -> Any:
        model = self.founding_model
        self.founding_model = None
        return self.factory.model() if model is None else model

    def _dataset_of_own(self, described: sharing.Described) -> DatasetCache:
        assert self.own_corpus is not None
        corpus = self._as_read(self.own_corpus, described)
        if not self._own_dataset or self._own_dataset.corpus.released_length != corpus.released_length:
            self._own_dataset = open_dataset(corpus, self.args, self.factory.cache)
        return self._own_dataset

    @property
    def _file_names(self) -> list[str]:
        run = self.bootstrap.run
        return list(run.manifest.files) if run else self._founding_files

    def _as_read(self, corpus: Corpus, described: sharing.Described) -> Corpus:
        return described.as_read(corpus, self._file_names, self.factory.run_files, self.args.seq_length)

    def _has_had(self, stage: dict[str, Any], own: Corpus) -> bool:
        described = sharing.Described.within(stage)
        if described.dataset == OWN_DATA:
            return True
        if own.kind == "files" or not (described.hub_revision or described.dataset in own.sources):
            return own.kind != "hub" and self._dataset_of_own(described).digest == described.data_digest
        theirs = {"columns": described.data_columns}
        if own.hub:
            theirs |= {"dataset_config_name": described.hub_config, "dataset_split": described.hub_split}  # type: ignore[dict-item]
        stated = self.args.stated()
        return own.sources == (described.dataset,) and all(stated.get(name, it) == it for name, it in theirs.items())

    def _described(self, step: int) -> sharing.Described:
        run = self.bootstrap.run
        return sharing.Described.within(run.at(step).settings if run else self._founding_settings)

    def brings_own_data(self, step: int) -> bool:
        return self._described(step).dataset == OWN_DATA

    def corpus(self, step: int) -> Corpus | None:
        """None if each member brings its own data, and this one has not."""
        described = self._described(step)
        corpus = described.corpus(self._file_names, self.factory.run_files, self.own_corpus)
        return corpus and self._as_read(corpus, described)

    def samples(self, step: int) -> Samples:
        """Those that `step` is made with, which an amendment can change."""
        return self._loaded(step)[1]

    def measured_on(self, step: int) -> Corpus | None:
        """The corpus whose held-out records measure `step`, if this peer has it."""
        return sharing.evaluation_in(self._file_names, self.factory.run_files) or self.corpus(step)

    def held_out(self, step: int) -> list[Sample]:
        if not (corpus := sharing.evaluation_in(self._file_names, self.factory.run_files)):
            return self.samples(step).held_out()
        if not self._evaluation:
            self._evaluation = Samples(self.factory.task, open_dataset(corpus, self.args, self.factory.cache), 0)
        return self._evaluation.held_out()

    def shares_order(self, step: int) -> bool:
        """Whether this peer holds the same records as the founder, so that the run can deal them out."""
        return self._loaded(step)[2]

    def _loaded(self, step: int) -> tuple[sharing.Described, Samples, bool]:
        described = self._described(step)
        if self._current and self._current[0] == described:
            return self._current
        if (corpus := self.corpus(step)) is None:
            raise UsageError("each member of this run brings its own data: name yours with --dataset")
        dataset = self._dataset_of_own(described) if described.dataset == OWN_DATA else self._own_dataset
        if not dataset or (described.dataset != OWN_DATA and dataset.digest != described.data_digest):
            dataset = open_dataset(corpus, self.args, self.factory.cache)
        surveyed(self.args, dataset)
        same = dataset.digest == described.data_digest
        if not same and self.factory.task.reads_whole_corpus:
            raise UsageError(
                f"dataset: {self.args.task} needs the same data at every peer, and {corpus} is not the run's"
            )
        samples = Samples(self.factory.task, dataset, self.args.seed if same else secrets.randbits(64))
        if not same and corpus.kind in ("hub", "shared"):
            text = f"This peer reads {corpus} otherwise than the founder, so it may repeat others' samples"
            self.bootstrap.events.say(f"{text}: install the versions that the founder has", warning=True)
        # The run's own data has been reviewed by its founder.
        _tell(unused_data(samples) if same else review(samples), self.bootstrap.events)
        self._current = (described, samples, same)
        return self._current

    def invitation(self) -> Invitation:
        run, own, args = self.bootstrap.run, self.own_corpus, self.args
        assert run is not None
        if not own:
            return self.bootstrap.invitation()
        return self.bootstrap.invitation(*words_to_fill_in(run, args.model_name_or_path or YOUR_COPY, own.flags()[1:]))


def _tell(findings: Iterable[Finding], events: Events) -> None:
    for finding in findings:
        events.emit(finding.event, finding.text, warning=finding.warning, **finding.details)


def _founding_length(run: Run) -> Extent | None:
    update = UpdateArguments().within(run.manifest.settings)
    return length_of(update.total_steps, update.total_samples)


def _check_sources(peer_config: PeerConfig, run: Run, factory: ModelFactory) -> None:
    """Paths differ between machines, so what they hold is compared instead."""
    sources, pretrained, task = peer_config.sources, run.manifest.settings.get("model_name_or_path"), factory.task
    if sources.weights and Path(sources.weights).name != pretrained and not factory.frozen:
        raise contradiction("model_name_or_path", sources.weights, pretrained or "not set")
    if sources.config and not sources.weights:
        mine = loading.config_settings(loading.config_for(task, sources.config))
        runs = loading.config_settings(factory.config())
        for key in sorted(mine.keys() & runs.keys(), key=lambda key: key != "model_type"):
            if mine[key] != runs[key]:
                raise contradiction(f"model_config_path: {key}", mine[key], runs[key])
    if sources.tokenizer and sources.tokenizer != sources.weights:
        vocabulary = loading.load_tokenizer(sources.tokenizer).get_vocab()
        if vocabulary != task.tokenizer.get_vocab():
            raise contradiction("tokenizer_path", sources.tokenizer, "another vocabulary")
