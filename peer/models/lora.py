"""LoRA adapters (Hu et al., 2021) on frozen weights, by way of peft."""

import contextlib
import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from potluck.peer.errors import UsageError, reading
from potluck.peer.models import loading
from potluck.peer.models.frozen import Frozen
from potluck.peer.models.pretrained import TOWER
from potluck.peer.optim.experts import routers_in, stacks_in
from potluck.peer.tasks.base import Task

_FUSED = "gate_up_proj"
# The layers that make up a stack of experts, each by the names that checkpoints and other trainers give it.
_EXPERTS_LAYERS: dict[str, list[tuple[str, ...]]] = {
    _FUSED: [("gate_proj", "w1", "input_linear"), ("up_proj", "w3", "input_linear")],
    "down_proj": [("w2", "output_linear")],
}


def library() -> Any:
    import peft  # slow to import, and few runs need it

    return peft


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    with reading(what), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merged` sees to that
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer, as in GPT-2's head
        yield


def adapted(model: Any, task: Task, frozen: Frozen | None) -> Any:
    args, peft = task.args, library()
    targets = {"target_modules": args.lora_target_modules or "all-linear"}
    if not (frozen and frozen.peft_picks_layers):
        targets = _targets(model, task)
    torch.manual_seed(args.seed)
    with _reading(f"LoRA adapters for this {model.config.model_type} model"):
        config = peft.LoraConfig(
            task_type=task.peft_type,
            r=args.lora_r,
            lora_alpha=_alpha(task),
            lora_dropout=args.lora_dropout,
            modules_to_save=list(frozen.new) if frozen and frozen.new else None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
            **targets,
        )
        return peft.get_peft_model(model, config)


def _alpha(task: Task) -> float:
    return task.args.lora_alpha or 2 * task.args.lora_r


def _matching(names: list[str], *layers: str) -> set[str]:
    return {name for name in names for layer in layers if f".{layer}".endswith(f".{name}")}


def _targets(model: Any, task: Task) -> dict[str, Any]:
    """peft's settings for what is adapted. It reaches experts and most routers only as parameters, not as modules."""
    names, stacks, routers = task.args.lora_target_modules, stacks_in(model), routers_in(model)
    layers = dict(model.named_modules())
    if names:
        plain = [name for name, layer in layers.items() if name not in routers and not stacks_in(layer)]
        modules: Any = _matching(names, *plain)
        parameters = {stack: _naming(names, stack) for stack in stacks}
        parameters |= {f"{name}.weight": _matching(names, name) for name in routers if hasattr(layers[name], "weight")}
        if unknown := set(names).difference(modules, *parameters.values()):  # peft is content if any one is found
            raise UsageError(f"lora_target_modules: this {model.config.model_type} model has no layer {min(unknown)}")
        chosen = [name for name, naming in parameters.items() if naming]
    else:
        reads_only_text = type(task).__module__.startswith("potluck.peer.")  # a user's own task may have images
        inside_routers = tuple(f"{name}." for name in routers)
        idle = [n for n in layers if f"{n}.".startswith(inside_routers) or (reads_only_text and TOWER.search(f"{n}."))]
        modules = _linear_layers(model, task).difference(idle) if idle else "all-linear"
        chosen = [stack for stack in stacks if stack.rpartition(".")[0] not in idle]
    if chosen and task.args.lora_dropout:
        remedy = "leave it out, or name other layers in lora_target_modules"
        raise UsageError(f"lora_dropout: peft has none for experts and routers, such as {chosen[0]}: {remedy}")
    targets = {"target_modules": modules, "target_parameters": chosen or None}
    if any(name.endswith(_FUSED) for name in chosen):  # two layers in one, with the pattern that peft itself gives them
        pattern = rf".*\.{_FUSED}"
        targets |= {"rank_pattern": {pattern: 2 * task.args.lora_r}, "alpha_pattern": {pattern: 2 * _alpha(task)}}
    return targets


def _linear_layers(model: Any, task: Task) -> set[str]:
    from peft.tuners.tuners_utils import _maybe_include_all_linear_layers

    config = library().LoraConfig(task_type=task.peft_type, target_modules="all-linear")
    _maybe_include_all_linear_layers(config, model)
    return set(config.target_modules)


def _naming(names: list[str], stack: str) -> set[str]:
    """Those of `names` that stand for this stack of experts."""
    owner, _, own = stack.rpartition(".")
    whole = _matching(names, stack, owner)
    parts = [_matching(names, *(f"{owner}.{name}" for name in layer)) for layer in _EXPERTS_LAYERS.get(own, [])]
    if any(parts) and not (all(parts) or whole):
        raise UsageError("lora_target_modules: the experts' gate_proj (w1) and up_proj (w3) are one matrix: name both")
    return whole.union(*parts)


def load(model: Any, folder: Path) -> Any:
    with _reading(f"the adapters in {folder}"):
        return library().PeftModel.from_pretrained(model, folder)


def merged(model: Any) -> Any:
    """The base model with the adapters in its weights. One on a tied weight would change its twin, so they part."""
    base, tuners = model.get_base_model(), library().tuners.tuners_utils.BaseTunerLayer
    uses = Counter(id(parameter) for _, parameter in base.named_parameters(remove_duplicate=False))
    layers = [layer.get_base_layer() for layer in base.modules() if isinstance(layer, tuners)]
    unties = any(uses[id(getattr(layer, "weight", None))] > 1 for layer in layers)
    for module in base.modules() if unties else ():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if uses[id(parameter)] > 1:
                setattr(module, name, nn.Parameter(parameter.detach().clone(), requires_grad=False))
    config = copy.deepcopy(base.config)
    with _reading("the adapters into their model"):
        whole = model.merge_and_unload()
    for before, part in zip(*([each, *loading.text_parts(each)] for each in (config, whole.config)), strict=True):
        if tied := getattr(before, "tie_word_embeddings", False):
            # T5's config insists, since there False means other arithmetic. Unlike weights are loaded apart anyway.
            insists = type(before).from_dict(before.to_dict() | {"tie_word_embeddings": False}).tie_word_embeddings
            part.tie_word_embeddings = insists if unties else tied
    return whole


def save(model: Any, target: Path, base: str, revision: str | None) -> None:
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = base, revision
    model.save_pretrained(target, save_embedding_layers=False)
    (target / "README.md").unlink(missing_ok=True)  # peft's blank model card would replace the user's
