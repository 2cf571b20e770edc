"""Opening an exported model: for `potluck eval` and `merge`, the end of `potluck local`, and recipes' commands."""

import functools
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any, Self

import torch

from potluck.peer.data.shelf import Shelf
from potluck.peer.errors import UsageError, reading
from potluck.peer.protocol.manifest import FROZEN_FILE
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.storage.events import logger
from potluck.peer.tasks.base import Sample, Task
from potluck.peer.tasks.causal import CausalLM
from potluck.peer.tasks.registry import find_task
from potluck.peer.training import additions, lora, models, notes
from potluck.peer.training.blueprint import shelf_of, surveyed
from potluck.peer.training.evaluation import Score, evaluate
from potluck.peer.training.frozen import BASE_CONFIG, Frozen
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.samples import Samples

_PROMPT_TOKENS, _SAMPLE_TOKENS = 24, 200


def _open(folder: Path, args: HFTrainerArguments, cache: Path | None) -> tuple[Task, Any]:
    models.quiet_transformers()
    kind = find_task(args).kind
    with tempfile.TemporaryDirectory() as scratch:  # as a run would have it, also if it comes from elsewhere
        tokenizer = models.load_tokenizer(str(folder), None)
        kind.prepare_tokenizer(tokenizer)
        models.write_tokenizer(tokenizer, Path(scratch))
        task = kind(args, models.run_tokenizer(Path(scratch)))
    if frozen := Frozen.read(folder) if (folder / FROZEN_FILE).exists() else None:
        own = args.model_name_or_path or (frozen.folder if frozen.folder and Path(frozen.folder).is_dir() else None)
        config = models.load_config(str(folder / BASE_CONFIG), None)
        model, _ = models.frozen_model(task, frozen.locate(own, cache), config, folder)
    elif args.model_name_or_path:
        raise UsageError(f"model_name_or_path is for the frozen weights under adapters, and {folder} holds none")
    else:
        model, new = models.pretrained_model(task, str(folder), models.config_for(task, str(folder), None), None)
        if new:
            raise UsageError(f"{folder} is not a whole model for the task {task.name}: it lacks {new[0]}")
    models.check_fit(model, task)
    if notes.holds_adapters(folder):
        with reading(f"the adapters in {folder}"):
            return task, lora.library().PeftModel.from_pretrained(model, folder)
    if hasattr(additions.extended(model, task, frozen), "addition") or (folder / additions.ADDITION).exists():
        additions.load_addition(model, str(folder))
    return task, model


class Exported:
    """An exported model with its task, under its run's settings and any that are stated. Use it in a `with` block."""

    def __init__(
        self,
        folder: str | Path,
        stated: dict[str, Any],
        cache: Path | None = None,
        *,
        data: bool = True,
        kind: Any = Task,
    ) -> None:
        """Without `data`, only `task` and `model` are of use, and the run's data need not be here. A model of
        another `kind` of task is refused."""
        self.folder = Path(folder).expanduser()
        args, self._scratch = notes.settings_of(self.folder, stated), tempfile.TemporaryDirectory()
        if not issubclass(find_task(args).kind, kind):
            ours = (self.folder / notes.NAME).exists()
            cause = f"is of the task {args.task}" if ours else "does not say which task it is of"
            raise UsageError(f"the model in {self.folder} {cause}, so this command cannot use it")
        self.hardware = Hardware(args)
        if self.hardware.warning:
            logger.warning("%s", self.hardware.warning)
        if self.hardware.may_change_precision and self.hardware.precision == torch.float16:
            self.hardware.precision = torch.float32  # nothing would notice an overflow in what a model writes
        if data:
            self.shelf: Shelf = shelf_of(notes.corpus_of(self.folder, args), args, cache or Path(self._scratch.name))
            args = surveyed(args, self.shelf)
        task, model = _open(self.folder, args, cache)
        self.task: Any = task
        try:
            self.model, task.step = model.to(self.hardware.device).eval(), notes.read(self.folder).step
        except torch.OutOfMemoryError:
            raise self._too_large() from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: object, __: object) -> None:
        self._scratch.cleanup()
        if isinstance(error, torch.OutOfMemoryError):
            raise self._too_large() from None

    def _too_large(self) -> UsageError:
        return UsageError(f"{self.hardware.device} has too little memory for this model: try --bf16 or --device cpu")

    @functools.cached_property
    def held_out(self) -> list[Sample]:
        return Samples(self.task, self.shelf, self.task.args.seed).held_out()

    def evaluate(self) -> Score:
        score = evaluate(self.task, self.model, self.held_out, self.hardware, self.task.step)
        if not math.isfinite(score.loss):
            raise UsageError(f"the model in {self.folder} gives a loss that is not finite")
        return score

    def sample_text(self) -> str:
        return _write_sample(self.task, self.model, self.held_out[0]) if isinstance(self.task, CausalLM) else ""


@torch.no_grad()
def _write_sample(task: Task, model: Any, start: Sample) -> str:
    """Continues a held-out passage, seeing no more at once than the model was trained on."""
    ids = task.collate([start])["input_ids"][:, : min(_PROMPT_TOKENS, len(start["input_ids"]))]
    generator, window = torch.Generator().manual_seed(0), min(task.args.seq_length, 128)
    for _ in range(_SAMPLE_TOKENS if model.num_parameters() < 10**7 else _SAMPLE_TOKENS // 5):
        logits = model.eval()(input_ids=ids[:, -window:].to(model.device), use_cache=False).logits
        chances = (logits[:, -1, : len(task.tokenizer)].float().cpu() / 0.7).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(chances, 1, generator=generator)], dim=1)
    return str(task.tokenizer.decode(ids[0], skip_special_tokens=True))


def merge(folder: Path, args: HFTrainerArguments, target: Path) -> None:
    _, model = _open(folder, args.changed(precision="float32"), None)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        new = Path(scratch) / target.name
        model.merge_and_unload().save_pretrained(new)
        models.copy_tokenizer(folder, new)
        shutil.copyfile(folder / notes.NAME, new / notes.NAME)
        new.replace(target)
