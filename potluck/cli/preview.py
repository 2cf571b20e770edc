"""What `potluck plan` learns from a config's model and data, as a founder would read them, without loading weights."""

import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from potluck.peer.config.arguments import BasePeerArguments, CollaborativeArguments
from potluck.peer.config.schedule import LENGTHS, automatic_mode
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import UsageError
from potluck.peer.models.sources import BYTES, Sources
from potluck.peer.startup import slow_imports
from potluck.peer.tasks.settings import trainer_arguments
from potluck.peer.telemetry.events import printable

if TYPE_CHECKING:
    from potluck.peer.training.new_run import NewRun

_BATCHES, _MOST_SHOWN = 2, 4


class Preview:
    """Reads a config's model and data as a founder would, and only when asked. Leaving it deletes what it wrote."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._args = trainer_arguments(values | {"dataloader_num_workers": 0})
        self._scratch = tempfile.TemporaryDirectory()
        self._cache = Path(self._scratch.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def _sources(self, **more: str) -> Sources:
        return Sources.of(self._args, BasePeerArguments.pick(self._values | more), founding=True)

    @functools.cached_property
    def _new_run(self) -> "NewRun":
        if not (corpus := Corpus.named_by(self._args)):
            raise UsageError("dataset is not set, and epochs and batches are made of it")
        sources = self._sources()
        with slow_imports():
            from potluck.peer.training.new_run import NewRun

        return NewRun(self._args, sources, corpus, self._cache / "run-files", self._cache)

    def count(self) -> int:
        return self._new_run.samples.count()

    def derived(self, rules: CollaborativeArguments) -> dict[str, Any]:
        """What a founder would choose for its mode and, with pretrained weights, for its batch and length."""
        lengths = self._values.keys() & set(LENGTHS)
        if not (self._args.model_name_or_path and self._args.dataset) or (
            lengths and "target_batch_size" in self._values
        ):
            return automatic_mode(self._args, rules)
        return self._new_run.derived(rules)

    def model_size(self) -> tuple[int, int]:
        """The trainable parameters, and the bytes of the frozen ones."""
        source = str(self._sources(tokenizer_path=BYTES).config)  # the tokenizer need not be at hand
        with slow_imports():
            import torch

            from potluck.peer.devices.precision import frozen_precision
            from potluck.peer.models import loading, task_modules
            from potluck.peer.tasks.registry import find_task

        loading.quiet_transformers()
        task = find_task(self._args).kind(self._args, tokenizer=None)
        config = loading.load_config(source)
        with torch.device("meta"):
            model = loading.new_model(task, config)
            loading.check_length(model, task)
            model = task_modules.extended(model, task)
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
        return trained, frozen * frozen_precision(self._args).itemsize

    def print_batches(self, size: int | str) -> None:
        samples = self._new_run.samples
        task = samples.task
        size = task.group_size or (size if isinstance(size, int) else _MOST_SHOWN)
        print("", *(printable(finding.text) for finding in self._new_run.findings), sep="\n")
        first = samples.first(_BATCHES * size)
        for number in range(_BATCHES):
            batch = task.collate(first[number * size : (number + 1) * size])
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in batch.items())
            print(f"\nBatch {number + 1}: {shapes}; {task.weight(batch)} scored")
            for row in range(min(size, _MOST_SHOWN)):
                print("", *(f"  {name:<7}{text!r}" for name, text in task.show(batch, row).items()), sep="\n")
