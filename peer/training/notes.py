"""potluck.json, beside an exported model: its step, and how to measure it again."""

from pathlib import Path
from typing import Any

import msgspec

from potluck.peer.errors import UsageError
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.training.corpus import Corpus

NAME = "potluck.json"
EVALUATION_SETTINGS = {"seq_length", "eval_fraction", "max_eval_samples", "per_device_eval_batch_size"}


class Notes(msgspec.Struct):
    format_version: int
    step: int
    evaluation: dict[str, Any]


def describe(step: int, args: HFTrainerArguments, corpus: Corpus | None) -> bytes:
    evaluation = {name: getattr(args, name) for name in sorted(EVALUATION_SETTINGS)}
    if corpus:
        evaluation |= {"dataset": corpus.sources, "encoding": corpus.encoding}
    return msgspec.json.format(msgspec.json.encode(Notes(1, step, evaluation)))


def evaluation_of(folder: Path, stated: dict[str, Any]) -> tuple[HFTrainerArguments, Corpus]:
    """The settings that the model's run evaluated with, under those that the user has stated."""
    if not (folder / "config.json").is_file():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UsageError(f"{folder} {'holds no model' if folder.exists() else 'does not exist'}{hint}")
    saved: dict[str, Any] = {}
    if (folder / NAME).exists():
        try:
            saved = msgspec.json.decode((folder / NAME).read_bytes(), type=Notes).evaluation
        except msgspec.DecodeError as error:
            raise UsageError(f"{folder / NAME} is damaged: {error}") from None
    if "dataset" in stated:
        saved.pop("encoding", None)
    args = HFTrainerArguments.pick(saved | stated)
    if not args.dataset:
        raise UsageError(f"{folder} does not say which text to evaluate on: name it with --dataset")
    return args, Corpus.find(args.dataset, args.encoding)
