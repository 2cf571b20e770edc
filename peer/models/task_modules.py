"""What a run adds to a transformers model, or freezes in it."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from potluck.peer.errors import UsageError, reading
from potluck.peer.models import lora
from potluck.peer.models.downloads import Files
from potluck.peer.models.frozen import Frozen
from potluck.peer.optim.tensors import shared_tensors
from potluck.peer.tasks.base import Task

ADDITION = "addition.safetensors"
_FIXED = "fixed.safetensors"


def extended(model: Any, task: Task, frozen: Frozen | None = None) -> Any:
    args = task.args
    if args.freezes_base and not args.lora_r:
        model.requires_grad_(False)
    fixed = _fixed_in(model).keys()
    if (addition := task.extend(model)) is not None:
        model.addition, model.addition_is_for = addition, frozen.digest if frozen else ""
    if args.lora_r:
        if addition is not None or _fixed_in(model).keys() != fixed:
            what = f"freezes {min(_fixed_in(model).keys() - fixed)}" if addition is None else "adds a module"
            raise UsageError(f"lora_r chooses what is trained, but with these settings {task.name} {what}")
        model = lora.adapted(model, task, frozen)
    if args.freezes_base:  # what is shared must not depend on this peer's precision
        for tensor in (*shared_tensors(model).values(), *model.buffers()):
            if tensor.is_floating_point():
                tensor.data = tensor.data.float()
    return model


def _fixed_in(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.data for name, parameter in model.named_parameters() if not parameter.requires_grad}


def write_fixed(model: nn.Module, run_files: Path) -> None:
    """Weights that a task has frozen among trained ones are sent once, with the run's files."""
    if fixed := _fixed_in(model):
        save_file(fixed, run_files / _FIXED)


def read_fixed(model: nn.Module, run_files: Path) -> None:
    if fixed := _fixed_in(model):
        _fill(fixed, run_files / _FIXED)


def _tensors_of(addition: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.data for name, tensor in (shared_tensors(addition) | _fixed_in(addition)).items()}


def save_apart(model: Any, target: Path, *, with_base: bool) -> None:
    """So that `from_pretrained` finds only what it knows."""
    target.mkdir(parents=True, exist_ok=True)
    if with_base:
        base = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("addition.")}
        model.save_pretrained(target, state_dict=base)
    if hasattr(model, "addition"):
        tensors = {name: tensor.cpu() for name, tensor in _tensors_of(model.addition).items()}
        save_file(tensors, target / ADDITION, {"frozen": model.addition_is_for})


def comes_with(model: Any, files: Files) -> bool:
    """Whether these pretrained weights have a task module. One on the Hub counts only if the model has one too."""
    return ADDITION in files.names and (hasattr(model, "addition") or not files.revision)


def load_addition(model: Any, source: str) -> None:
    """From an exported model: a folder or a Hub id."""
    if not hasattr(model, "addition"):
        raise UsageError(f"{source} holds {ADDITION}, which these settings have no use for: give those of its run")
    path = Files.at(str(Path(source).expanduser()), ADDITION).fetch([ADDITION]) / ADDITION
    with reading(str(path)), safe_open(path, "pt") as file:
        theirs = (file.metadata() or {}).get("frozen")
    if theirs and model.addition_is_for and theirs != model.addition_is_for:
        raise UsageError(f"{source} was trained with other frozen weights than model_name_or_path's")
    _fill(_tensors_of(model.addition), path)


@torch.no_grad()
def _fill(tensors: dict[str, Tensor], path: Path) -> None:
    with reading(str(path)):
        saved = load_file(path)
    for name in sorted(tensors.keys() | saved.keys()):
        if name not in tensors or name not in saved or saved[name].shape != tensors[name].shape:
            raise UsageError(f"{path} was made for another model, or with other settings: they differ in {name}")
        tensors[name].copy_(saved[name])
