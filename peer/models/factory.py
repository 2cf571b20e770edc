"""A run's task and model, as any process can rebuild them from its settings and files."""

import functools
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import torch

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.data.cache import DatasetCache
from potluck.peer.models import loading, lora, quantised, task_modules
from potluck.peer.models.downloads import Files
from potluck.peer.models.frozen import BASE_CONFIG, Frozen, allocate_shared
from potluck.peer.models.sources import Sources
from potluck.peer.protocol.manifest import FROZEN_FILE
from potluck.peer.tasks.base import Task
from potluck.peer.tasks.datasets import surveyed
from potluck.peer.tasks.registry import find_task, refuse_idle_settings
from potluck.peer.tasks.settings import trainer_arguments


@dataclass(frozen=True)
class ModelFactory:
    """Builds a run's task and model, and exports the model.

    The founder writes the run's files with `begun` and `found`. From those and the settings, any other process builds a
    model with the same tensors, into which the run's weights can be loaded.
    """

    args: HFTrainerArguments
    run_files: Path
    cache: Path

    @classmethod
    def begun(
        cls, stated: HFTrainerArguments, sources: Sources, dataset: DatasetCache, run_files: Path, cache: Path
    ) -> Self:
        """A new run's settings and tokenizer, which are all that its samples need."""
        assert sources.tokenizer
        loading.quiet_transformers()
        refuse_idle_settings(stated)
        args = surveyed(stated, dataset)
        if sources.weights:
            quantised.declared(Files.at(sources.weights))  # so that a plan is refused too
            args = find_task(args).kind.follow_pretrained(args, stated, loading.load_config(sources.weights))
        tokenizer = loading.load_tokenizer(sources.tokenizer)
        find_task(args).kind.prepare_tokenizer(tokenizer)
        loading.write_tokenizer(tokenizer, run_files)
        return cls(args, run_files, cache)

    def found(self, sources: Sources) -> Any:
        """The model that a new run starts from. Writes the rest of the run's files."""
        assert sources.config
        task = self.task
        config = loading.config_for(task, sources.config)
        if not (files := Files.at(sources.weights) if sources.weights else None):
            model = loading.new_model(task, config)
        else:
            model, new, checkpoint = loading.pretrained_model(task, files, config, frozen=self.args.freezes_base)
            if self.args.freezes_base:
                frozen = Frozen.of(checkpoint, files.revision).with_new(new)
                (self.run_files / FROZEN_FILE).write_bytes(msgspec.json.encode(frozen))
            else:
                loading.freeze_as_built(model, task)
        loading.check_fit(model, task)
        task.check_model(model)
        loading.write_config(model, self.run_files)
        loading.write_untied(model, task, self.run_files)
        model = task_modules.extended(model, task, self.frozen)
        if files and task_modules.comes_with(model, files):
            task_modules.load_addition(model, files.source)
        task.initialise(model)
        if not self.frozen:
            task_modules.write_fixed(model, self.run_files)
        return model

    @functools.cached_property
    def task(self) -> Task:
        loading.quiet_transformers()
        return find_task(self.args).kind(self.args, loading.run_tokenizer(self.run_files))

    @property
    def frozen(self) -> Frozen | None:
        return Frozen.read(self.run_files) if self.args.freezes_base else None

    @property
    def frozen_name(self) -> str | None:
        return self.frozen.digest if self.frozen else None

    def config(self) -> Any:
        return loading.load_config(str(self.run_files / "config.json"))

    def model(self) -> Any:
        """One that computes. Its trainable weights are yet to be loaded."""
        if frozen := self.frozen:
            checkpoint = frozen.locate(self.args.model_name_or_path)
            model = loading.frozen_model(self.task, checkpoint, self.config(), self.run_files)
            return task_modules.extended(model, self.task, frozen)
        model = loading.new_model(self.task, self.config())
        loading.untie(model, self.run_files)
        task_modules.read_fixed(task_modules.extended(model, self.task), self.run_files)
        return model

    def holder(self) -> Any:
        """One that can take in steps and be exported. It lacks frozen pretrained weights, and then cannot compute."""
        if not (frozen := self.frozen):
            return self.model()
        task = self.task
        with torch.device("meta"):
            model = task_modules.extended(loading.new_model(task, self.config()), task, frozen)
        allocate_shared(model)
        return model

    def export(self, model: Any, target: Path, *, stays_here: bool) -> None:
        frozen = self.frozen
        own = Path(self.args.model_name_or_path or "").expanduser().absolute()
        folder = str(own) if stays_here and self.args.model_name_or_path and own.is_dir() else None
        if frozen and self.args.lora_r:
            lora.save(model, target, frozen.repo or folder or frozen.name, frozen.revision)
        else:
            task_modules.save_apart(model, target, with_base=not frozen)
        if frozen:
            (target / FROZEN_FILE).write_bytes(msgspec.json.encode(msgspec.structs.replace(frozen, folder=folder)))
            shutil.copyfile(self.run_files / "config.json", target / BASE_CONFIG)
        loading.copy_tokenizer(self.run_files, target)
        loading.add_stop_tokens(target, self.task.stop_tokens())

    def packed(self, **changes: object) -> "Packed":
        return Packed(self.args.stated() | changes, str(self.run_files), str(self.cache))


class Packed(msgspec.Struct):
    """A model factory on its way to another process."""

    settings: dict[str, Any]
    run_files: str
    cache: str

    def unpacked(self) -> ModelFactory:
        return ModelFactory(trainer_arguments(self.settings), Path(self.run_files), Path(self.cache))


def loaded(model: Any, values: Mapping[str, torch.Tensor]) -> Any:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    with torch.no_grad():
        for name, value in values.items():
            tensors[name].copy_(value)
    return model
