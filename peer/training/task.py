"""The model, tokenizer and text of a run: made by its founder, and rebuilt from the manifest by everyone else."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from potluck.peer.errors import UsageError
from potluck.peer.optimizer.invitation import Invitation
from potluck.peer.optimizer.membership import Membership
from potluck.peer.protocol.manifest import Run, Values
from potluck.peer.settings.arguments import HFTrainerArguments, UpdateArguments
from potluck.peer.settings.fields import contradiction
from potluck.peer.storage import files
from potluck.peer.training import models, texts
from potluck.peer.training.corpus import Corpus
from potluck.peer.training.plan import Plan
from potluck.peer.training.samples import Samples

TASK = "causal-lm"


@dataclass(frozen=True)
class Task:
    args: HFTrainerArguments
    model: Any
    tokenizer: Any
    own_corpus: Corpus | None
    membership: Membership
    _loaded: dict[bool, tuple[object, Samples]] = field(default_factory=dict)

    @classmethod
    def prepare(cls, plan: Plan, membership: Membership) -> Self:
        models.quiet_transformers()
        run = membership.connect(plan.trainer_args.stated().get("total_steps"))
        task = cls._of_run(run, plan, membership) if run else cls._for_founding(plan, membership)
        models.check_fit(task.model, task.tokenizer, task.args.seq_length)
        return task

    @classmethod
    def _for_founding(cls, plan: Plan, membership: Membership) -> Self:
        args, corpus, folder = plan.trainer_args, plan.corpus, membership.folder
        assert corpus is not None
        model, tokenizer = models.founding_model(plan.sources, args.seed, folder.cache)
        membership.extra_files = models.write_run_files(model, tokenizer, folder.run_files)
        described, shared = texts.describe(corpus, args.share_data, revision=0)
        for name, text in shared.items():
            files.write(folder.run_files / name, text)
        membership.extra_files += shared
        pretrained = Path(plan.sources.weights).name if plan.sources.weights else None
        membership.extra_settings = {**args.shared(), **described, "task": TASK, "model_name_or_path": pretrained}
        return cls(args, model, models.run_tokenizer(folder.run_files), corpus, membership)

    @classmethod
    def _of_run(cls, run: Run, plan: Plan, membership: Membership) -> Self:
        if run.manifest.settings.get("task") != TASK:
            raise UsageError("this run was founded by a script with its own model and loop: join it with that script")
        settings, folder = run.manifest.settings, membership.folder
        args = run.complete(plan.trainer_args)
        model, tokenizer = models.run_model(folder.run_files, args.seed), models.run_tokenizer(folder.run_files)
        _check_sources(plan, run, model, tokenizer, folder.cache)
        if plan.corpus and texts.contradicts(run, folder.run_files, plan.corpus):
            raise UsageError(
                f"dataset: this is not the run's text, which is {settings.get('dataset')} and stays as it was then. "
                "Leave dataset out; the founder can change it with potluck amend"
            )
        return cls(args, model, tokenizer, plan.corpus, membership)

    @property
    def update_args(self) -> UpdateArguments:
        return UpdateArguments.pick(self.args.shared())

    def _settings_at(self, step: int) -> Values:
        return self.membership.run.at(step).settings if self.membership.run else self.membership.extra_settings

    def corpus(self, step: int) -> Corpus | None:
        """None if each member brings its own text, and this one has not."""
        run = self.membership.run
        names = list(run.manifest.files) if run else self.membership.extra_files
        return texts.corpus_of(self._settings_at(step), names, self.membership.folder.run_files, self.own_corpus)

    def samples(self, step: int, *, held_out: bool) -> Samples:
        """Those that `step` is made with, which an amendment can change."""
        which = [self._settings_at(step).get(key) for key in ("dataset", "text_revision")]
        if held_out not in self._loaded or self._loaded[held_out][0] != which:
            if (corpus := self.corpus(step)) is None:
                raise UsageError("each member of this run brings its own text: name yours with --dataset")
            self._loaded[held_out] = (
                which,
                Samples.load(
                    corpus,
                    self.tokenizer,
                    self.membership.folder.cache,
                    seq_length=self.args.seq_length,
                    eval_fraction=self.args.eval_fraction,
                    held_out=held_out,
                    workers=self.args.dataloader_num_workers,
                ),
            )
        return self._loaded[held_out][1]

    def invitation(self) -> Invitation:
        encoding = ["--encoding", self.args.encoding] if self.args.encoding != "utf-8" else []
        return (
            self.membership.invitation(*self.own_corpus.sources, *encoding)
            if self.own_corpus
            else self.membership.invitation()
        )


def _check_sources(plan: Plan, run: Run, model: Any, tokenizer: Any, cache: Path) -> None:
    """Paths differ between machines, so what they hold is compared instead."""
    sources, pretrained = plan.sources, run.manifest.settings.get("model_name_or_path")
    if sources.weights and Path(sources.weights).name != pretrained:
        raise contradiction("model_name_or_path", sources.weights, pretrained or "not set")
    if sources.config and not sources.weights:
        mine, runs = (
            models.config_settings(models.load_config(sources.config, cache)),
            models.config_settings(model.config),
        )
        for key in sorted(mine.keys() & runs.keys(), key=lambda key: key != "model_type"):
            if mine[key] != runs[key]:
                raise contradiction(f"model_config_path: {key}", mine[key], runs[key])
    stated = sources.tokenizer not in (None, sources.weights)
    if (
        stated
        and sources.tokenizer
        and models.load_tokenizer(sources.tokenizer, cache).get_vocab() != tokenizer.get_vocab()
    ):
        raise contradiction("tokenizer_path", sources.tokenizer, "another vocabulary")
