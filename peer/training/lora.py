"""LoRA adapters on frozen weights."""

from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from potluck.peer.errors import UsageError, reading
from potluck.peer.tasks.base import Task


def library() -> Any:
    import peft  # slow to import, and few runs need it

    return peft


def adapted(model: Any, task: Task, new: list[str]) -> Any:
    args, peft = task.args, library()
    torch.manual_seed(args.seed)
    with reading(f"LoRA adapters for this {model.config.model_type} model"):
        config = peft.LoraConfig(
            task_type=task.peft_type,
            r=args.lora_r,
            lora_alpha=args.lora_alpha or 2 * args.lora_r,
            lora_dropout=args.lora_dropout,
            target_modules=args.lora_target_modules or "all-linear",
            modules_to_save=list(new) or None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        model = peft.get_peft_model(model, config)
    adapted_layers = model.base_model.targeted_module_names
    for name in args.lora_target_modules:  # peft is content if any one of them is found
        if not any(layer == name or layer.endswith(f".{name}") for layer in adapted_layers):
            raise UsageError(f"lora_target_modules: this {model.config.model_type} model has no layer {name}")
    return model


def save(model: Any, target: Path, base: str, revision: str | None) -> None:
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = base, revision
    model.save_pretrained(target, save_embedding_layers=False)
    (target / "README.md").unlink(missing_ok=True)  # peft's blank model card would replace the user's
