"""The loss that spreads tokens over a mixture's experts. It is added here, so that it counts in training alone.

transformers has it only in some heads, only if the config asks for router logits, and for Switch with the padding.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from potluck.peer.tasks.base import IGNORED, Batch, Task


def training_loss(task: Task, model: Any, batch: Batch) -> Tensor:
    """Has the value of the task's loss, which held-out losses compare with, and the gradients of both."""
    if not (balance := _setting(model, "router_aux_loss_coef", "aux_loss_coef")):
        return task.loss(model, batch).float()

    chosen = _setting(model, "num_experts_per_tok") or 1
    damping = _setting(model, "router_z_loss_coef")
    terms = []

    def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"output_router_logits": True}

    def take(stack: Any, _: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if not output.get("router_logits"):
            return output
        real = _real_tokens(batch, kwargs, output[0])
        uneven, large = _router_losses(output.router_logits, real, chosen)
        terms.append(balance * uneven + damping * large)
        return dataclasses.replace(output, router_logits=None)  # or a head might count them again

    with contextlib.ExitStack() as hooks:
        for stack in _routed_stacks(model):
            hooks.enter_context(stack.register_forward_pre_hook(ask, with_kwargs=True))
            hooks.enter_context(stack.register_forward_hook(take, with_kwargs=True))
        loss = task.loss(model, batch).float()
    return sum((term - term.detach() for term in terms), loss)


def _setting(model: Any, *names: str) -> Any:
    """0 if there is none. DBRX's config has other names than its head gives them."""
    places = (model.config.get_text_config(), model)
    return next((value for place in places for name in names if (value := getattr(place, name, None))), 0)


def _routed_stacks(model: Any) -> list[Any]:
    """The decoder, and any encoder, without the heads around them."""
    found = [m for m in model.modules() if isinstance(m, PreTrainedModel) and "router_logits" in m.can_record_outputs]
    return [stack for stack in found if not any(part is not stack and part in found for part in stack.modules())]


def _real_tokens(batch: Batch, kwargs: dict[str, Any], hidden: Tensor) -> Tensor:
    """Ones, and zeros for padding. A decoder is often given no mask, since it cannot see what comes last."""
    masks = [kwargs.get("attention_mask"), batch.get("attention_mask")]
    if kwargs.get("encoder_hidden_states") is not None:
        masks[1] = batch["labels"] != IGNORED if "labels" in batch else None
    fitting = (mask for mask in masks if isinstance(mask, Tensor) and mask.shape == hidden.shape[:2])
    return next(fitting, hidden.new_ones(hidden.shape[:2])).flatten().float()


def _router_losses(layers: Sequence[Tensor], real: Tensor, chosen: int) -> tuple[Tensor, Tensor]:
    """Switch Transformer's load-balancing loss and ST-MoE's z-loss, over the tokens of all layers together."""
    shares = real[:, None] / (real.sum() * len(layers))
    load: Any = 0
    chance: Any = 0
    large: Any = 0
    for layer in layers:
        logits = layer.float().reshape(-1, len(real), layer.shape[-1])
        chances = logits.softmax(-1)
        sent = torch.zeros_like(chances).scatter_(-1, chances.topk(chosen).indices, 1.0)
        load, chance = load + (sent * shares).sum((0, 1)), chance + (chances * shares).sum((0, 1))
        large = large + (logits.logsumexp(-1, keepdim=True).square() * shares).sum()
    return len(load) * (load * chance).sum(), large
