"""The model, tokenizer and text of a run: made by its founder, and rebuilt from the manifest by everyone else."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from potluck.peer.errors import UsageError
from potluck.peer.optimizer.membership import Membership
from potluck.peer.protocol.manifest import Run
from potluck.peer.settings.arguments import HFTrainerArguments, UpdateArguments
from potluck.peer.settings.fields import contradiction
from potluck.peer.storage import files
from potluck.peer.training import models
from potluck.peer.training.corpus import STDLIB, Corpus
from potluck.peer.training.plan import Plan
from potluck.peer.training.samples import Samples

TASK = "causal-lm"
_SHARED, _OWN = "shared by the founder", "each member's own"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_TEXT_PREFIX = "text-"
_MOST_SHARED_FILES = 10_000  # each is a line in the manifest, which travels as one message


@dataclass(frozen=True)
class Task:
    args: HFTrainerArguments
    model: Any
    tokenizer: Any
    corpus: Corpus | None  # None if each member brings its own, and this one has not
    membership: Membership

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
        origin = STDLIB if corpus.sources == (STDLIB,) else _SHARED if args.share_data else _OWN
        if origin == _SHARED:
            if len(corpus.files) > _MOST_SHARED_FILES:
                raise UsageError(
                    f"share_data takes at most {_MOST_SHARED_FILES} files, and dataset has {len(corpus.files)}"
                )
            for number, path in enumerate(corpus.files):
                membership.extra_files.append(f"{_TEXT_PREFIX}{number:05d}.txt")
                files.write(folder.run_files / membership.extra_files[-1], corpus.read(path).encode())
            corpus = _shared_corpus(folder.run_files, membership.extra_files)
        pretrained = Path(plan.sources.weights).name if plan.sources.weights else None
        membership.extra_settings = {**args.shared(), "task": TASK, "dataset": origin, "model_name_or_path": pretrained}
        return cls(args, model, models.run_tokenizer(folder.run_files), corpus, membership)

    @classmethod
    def _of_run(cls, run: Run, plan: Plan, membership: Membership) -> Self:
        if run.manifest.settings.get("task") != TASK:
            raise UsageError("this run was founded by a script with its own model and loop: join it with that script")
        settings, folder = run.manifest.settings, membership.folder
        args = plan.trainer_args.within(settings)
        model, tokenizer = models.run_model(folder.run_files, args.seed), models.run_tokenizer(folder.run_files)
        _check_sources(plan, run, model, tokenizer, folder.cache)
        corpus = plan.corpus
        if settings.get("dataset") == STDLIB:
            corpus = Corpus.find([STDLIB], "utf-8")
        elif settings.get("dataset") == _SHARED:
            corpus = _shared_corpus(folder.run_files, list(run.manifest.files))
        if plan.corpus and corpus and not _same_text(plan.corpus, corpus):
            raise contradiction("dataset", " ".join(plan.trainer_args.dataset), settings.get("dataset"))
        return cls(args, model, tokenizer, corpus, membership)

    @property
    def update_args(self) -> UpdateArguments:
        return UpdateArguments.pick(self.args.shared())

    def samples(self, *, held_out: bool) -> Samples:
        if self.corpus is None:
            raise UsageError("each member of this run brings its own text: name yours with --dataset")
        return Samples.load(
            self.corpus,
            self.tokenizer,
            self.membership.folder.cache,
            seq_length=self.args.seq_length,
            eval_fraction=self.args.eval_fraction,
            held_out=held_out,
            workers=self.args.dataloader_num_workers,
        )

    def join_line(self) -> str:
        assert self.membership.run is not None
        line = self.membership.join_line()
        if self.membership.run.manifest.settings.get("dataset") != _OWN:
            return line
        encoding = ["--encoding", self.args.encoding] if self.args.encoding != "utf-8" else []
        return (
            f"{line} {shlex.join(['--dataset', *(self.corpus.sources if self.corpus else ['YOUR_TEXT']), *encoding])}"
        )

    def tokenizer_files(self) -> list[Path]:
        return [path for name in _TOKENIZER_FILES if (path := self.membership.folder.run_files / name).exists()]


def _shared_corpus(folder: Path, names: list[str]) -> Corpus:
    paths = tuple(folder / name for name in sorted(names) if name.startswith(_TEXT_PREFIX))
    return Corpus((str(folder / f"{_TEXT_PREFIX}*.txt"),), paths, "utf-8")


def _same_text(first: Corpus, second: Corpus) -> bool:
    return first == second or (
        len(first.files) == len(second.files)
        and all(first.read(a) == second.read(b) for a, b in zip(first.files, second.files, strict=True))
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
