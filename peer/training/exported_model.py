"""Opening an exported model: for `potluck eval`, the end of `potluck local`, and recipes' commands."""

import functools
import math
import tempfile
from pathlib import Path
from typing import Any, Self

import torch

from potluck.peer.data.cache import DatasetCache
from potluck.peer.devices.hardware import Hardware
from potluck.peer.errors import UsageError
from potluck.peer.models import export_metadata
from potluck.peer.models.from_export import load_exported
from potluck.peer.tasks.base import Sample, Task
from potluck.peer.tasks.causal import CausalLM
from potluck.peer.tasks.datasets import open_dataset, surveyed
from potluck.peer.tasks.registry import find_task
from potluck.peer.telemetry.console import logger
from potluck.peer.training.evaluation import Score, evaluate
from potluck.peer.training.samples import HeldOut, Samples

_PROMPT_TOKENS, _SAMPLE_TOKENS = 24, 200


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
        args = export_metadata.settings_of(self.folder, stated)
        self._scratch = tempfile.TemporaryDirectory()
        if not issubclass(find_task(args).kind, kind):
            ours = (self.folder / export_metadata.NAME).exists()
            cause = f"is of the task {args.task}" if ours else "does not say which task it is of"
            raise UsageError(f"the model in {self.folder} {cause}, so this command cannot use it")
        self.hardware = Hardware(args)
        if self.hardware.warning:
            logger.warning("%s", self.hardware.warning)
        if self.hardware.may_change_precision and self.hardware.precision == torch.float16:
            self.hardware.precision = torch.float32  # nothing would notice an overflow in what a model writes
        if data:
            self.dataset: DatasetCache = open_dataset(
                export_metadata.corpus_of(self.folder, args), args, cache or Path(self._scratch.name)
            )
            args = surveyed(args, self.dataset)
        task, model = load_exported(self.folder, args)
        self.task: Any = task
        try:
            self.model = model.to(self.hardware.device).eval()
            task.step = export_metadata.read(self.folder).step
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
    def samples(self) -> Samples:
        return Samples(self.task, self.dataset, self.task.args.seed)

    @property
    def held_out(self) -> list[Sample]:
        return self.samples.held_out()

    def evaluate(self, samples: HeldOut | None = None) -> Score:
        score = evaluate(self.task, self.model, samples or HeldOut(self.samples), self.hardware, self.task.step)
        if not math.isfinite(score.loss):
            raise UsageError(f"the model in {self.folder} gives a loss that is not finite")
        return score

    def sample_text(self) -> str:
        return _write_sample(self.task, self.model, self.held_out[0]) if isinstance(self.task, CausalLM) else ""


@torch.no_grad()
def _write_sample(task: Task, model: Any, start: Sample) -> str:
    """Continues a held-out passage, seeing no more at once than the model was trained on."""
    ids = task.collate([start])["input_ids"][:, : min(_PROMPT_TOKENS, len(start["input_ids"]))]
    generator = torch.Generator().manual_seed(0)
    window = min(task.args.seq_length, 128)
    for _ in range(_SAMPLE_TOKENS if model.num_parameters() < 10**7 else _SAMPLE_TOKENS // 5):
        logits = model.eval()(input_ids=ids[:, -window:].to(model.device), use_cache=False).logits
        chances = (logits[:, -1, : len(task.tokenizer)].float().cpu() / 0.7).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(chances, 1, generator=generator)], dim=1)
    return str(task.tokenizer.decode(ids[0], skip_special_tokens=True))
