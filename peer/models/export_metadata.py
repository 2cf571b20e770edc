"""potluck.json, beside an exported model: its step, its task, and how to measure it again."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.config.fields import Scope
from potluck.peer.data.corpus import Corpus
from potluck.peer.data.sharing import is_evaluation
from potluck.peer.errors import UsageError
from potluck.peer.protocol.manifest import FROZEN_FILE
from potluck.peer.tasks.settings import arguments_class

NAME = "potluck.json"
_FORMAT = 2  # in 1, the corpus does not say that it has the split of 0.1.0
_SETTINGS = (
    *("task", "labels", "ignore_labels", "problem_type", "mlm_probability"),
    *("seq_length", "eval_fraction", "max_eval_samples", "per_device_eval_batch_size", "total_steps"),
)


class ExportMetadata(msgspec.Struct):
    format_version: int
    step: int
    evaluation: dict[str, Any]
    corpus: Corpus | None = None


def _names(kind: type[HFTrainerArguments]) -> list[str]:
    return [*_SETTINGS, *(field.name for field in kind.own() if field.spec.scope is not Scope.MACHINE)]


def describe(step: int, args: HFTrainerArguments, corpus: Corpus | None) -> bytes:
    metadata = ExportMetadata(_FORMAT, step, {name: getattr(args, name) for name in _names(type(args))}, corpus)
    return msgspec.json.format(msgspec.json.encode(metadata))


def holds_adapters(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def read(folder: Path) -> ExportMetadata:
    if not ((folder / "config.json").is_file() or (folder / FROZEN_FILE).is_file() or holds_adapters(folder)):
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UsageError(f"{folder} {'holds no model' if folder.exists() else 'does not exist'}{hint}")
    if not (folder / NAME).exists():
        if holds_adapters(folder):
            raise UsageError(f"{folder} holds adapters that are not Potluck's: merge them with peft first")
        return ExportMetadata(_FORMAT, 0, {})
    try:
        return msgspec.json.decode((folder / NAME).read_bytes(), type=ExportMetadata)
    except msgspec.DecodeError as error:
        raise UsageError(f"{folder / NAME} is damaged: {error}") from None


def settings_of(folder: Path, stated: dict[str, Any]) -> HFTrainerArguments:
    """Those that the model's run evaluated with, under those that the user has stated."""
    saved = read(folder).evaluation
    kind = arguments_class({name: saved[name] for name in saved.keys() & {"task"}} | stated)
    return kind.pick({name: saved[name] for name in _names(kind) if name in saved} | stated)


def _was_measured_apart(corpus: Corpus | None) -> bool:
    """On an eval_dataset, or on validation files that are still there."""
    with contextlib.suppress(UsageError):
        return corpus is not None and (is_evaluation(corpus) or any(f.split != "train" for f in corpus.listed(0)))
    return False


def corpus_of(folder: Path, args: HFTrainerArguments) -> Corpus:
    """Unless all of it is measured, it is split as the model's run split its data."""
    metadata = read(folder)
    if not (corpus := Corpus.named_by(args) or metadata.corpus):
        raise UsageError(f"{folder} does not say which data to evaluate on: name it with --dataset")
    if (
        args.dataset
        and args.eval_fraction < 1
        and _was_measured_apart(metadata.corpus)
        and not _was_measured_apart(corpus)
    ):
        raise UsageError(f"eval_fraction: the run of {folder} held out no share of its data, so leave it out")
    length = metadata.corpus.released_length if metadata.corpus else 0
    if metadata.format_version == 1:
        length = metadata.evaluation.get("seq_length", args.seq_length)
    stated = {name: value for name, value in args.stated().items() if name in ("encoding", "quoting")}
    return msgspec.structs.replace(corpus, released_length=length if args.eval_fraction < 1 else 0, **stated)
