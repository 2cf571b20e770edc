"""The device and the precision that a peer computes with."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from potluck.peer.errors import UsageError
from potluck.peer.optimizer.tensors import all_finite
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.training.samples import IGNORED, Batch

_GROWTH_INTERVAL = 2000


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.ones(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError):  # torch raises each of these for some absent device
        raise UsageError(f"device: {name} is not available here") from None
    return torch.device(name)


class Hardware:
    def __init__(self, args: HFTrainerArguments) -> None:
        self.device = pick_device(args.device)
        self._dtype = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None
        self._scale = 2.0**16 if args.fp16 else 1.0
        self._good_batches = 0

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The mean over the scored tokens. Computed here, since some models' own losses do not shift the labels."""
        with torch.autocast(self.device.type, self._dtype) if self._dtype else contextlib.nullcontext():
            output = model(input_ids=batch.input_ids.to(self.device), use_cache=False)
        targets = nn.functional.pad(batch.labels[:, 1:], (0, 1), value=IGNORED).to(self.device)
        loss = nn.functional.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED)
        if model.training and isinstance(balance := output.get("aux_loss"), Tensor):  # a mixture of experts' routing
            loss = loss + getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0) * balance
        return loss

    def backward(self, loss: Tensor) -> None:
        (loss * self._scale).backward()

    def unscale(self, model: nn.Module) -> None:
        """torch's GradScaler would skip step() on an overflow, but the optimizer must hear of every batch."""
        if self._dtype is not torch.float16:
            return
        gradients = [parameter.grad.div_(self._scale) for parameter in model.parameters() if parameter.grad is not None]
        self._good_batches = self._good_batches + 1 if all_finite(gradients) else 0
        if not self._good_batches:
            self._scale = max(self._scale / 2, 1.0)
        elif self._good_batches % _GROWTH_INTERVAL == 0:
            self._scale *= 2
