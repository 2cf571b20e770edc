"""From an exported folder to a model that computes, and from its adapters to a whole model."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.errors import UsageError
from potluck.peer.models import export_metadata, loading, lora, task_modules
from potluck.peer.models.downloads import Files
from potluck.peer.models.frozen import BASE_CONFIG, Frozen
from potluck.peer.protocol.manifest import FROZEN_FILE
from potluck.peer.tasks.base import Task
from potluck.peer.tasks.registry import find_task


def load_exported(folder: Path, args: HFTrainerArguments) -> tuple[Task, Any]:
    loading.quiet_transformers()
    kind = find_task(args).kind
    with tempfile.TemporaryDirectory() as scratch:  # as a run would have it, also if it comes from elsewhere
        tokenizer = loading.load_tokenizer(str(folder))
        kind.prepare_tokenizer(tokenizer)
        loading.write_tokenizer(tokenizer, Path(scratch))
        task = kind(args, loading.run_tokenizer(Path(scratch)))
    if frozen := Frozen.read(folder) if (folder / FROZEN_FILE).exists() else None:
        own = args.model_name_or_path or (frozen.folder if frozen.folder and Path(frozen.folder).is_dir() else None)
        config = loading.load_config(str(folder / BASE_CONFIG))
        model = loading.frozen_model(task, frozen.locate(own), config, folder)
    elif args.model_name_or_path:
        raise UsageError(f"model_name_or_path is for the frozen weights under adapters, and {folder} holds none")
    else:
        model, new, _ = loading.pretrained_model(task, Files.at(str(folder)), loading.config_for(task, str(folder)))
        if new:
            raise UsageError(f"{folder} is not a whole model for the task {task.name}: it lacks {new[0]}")
    loading.check_fit(model, task)
    if export_metadata.holds_adapters(folder):
        return task, lora.load(model, folder)
    if hasattr(task_modules.extended(model, task, frozen), "addition") or (folder / task_modules.ADDITION).exists():
        task_modules.load_addition(model, str(folder))
    return task, model


def merge(folder: Path, args: HFTrainerArguments, target: Path) -> None:
    _, model = load_exported(folder, args.changed(precision="float32"))
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        new = Path(scratch) / target.name
        lora.merged(model).save_pretrained(new)
        loading.copy_tokenizer(folder, new)
        shutil.copyfile(folder / export_metadata.NAME, new / export_metadata.NAME)
        new.replace(target)
