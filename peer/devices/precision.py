"""The precision that a peer computes in, and the loss scale that float16 needs."""

import importlib.util
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.devices.selection import named_device

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "float32": torch.float32}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_VOLTA = 7  # before it, NVIDIA's cards multiply float16 no faster than float32, and most of them far slower
_AMD_WITHOUT_BF16 = ("gfx8", "gfx900", "gfx902", "gfx906", "gfx909", "gfx90c", "gfx10")


def precision_of(args: HFTrainerArguments, device: torch.device | None = None) -> torch.dtype:
    """With auto resolved, for `device` or else for the one that `args` names."""
    if args.asked_precision != "auto":
        return DTYPES[args.asked_precision]
    if args.num_tpus:
        return torch.bfloat16 if _has_tpu() else torch.float32
    return _fastest_on(device or named_device(args.device))


def frozen_precision(args: HFTrainerArguments) -> torch.dtype:
    """Of frozen pretrained weights. Not float16, which cannot hold all that they may."""
    return torch.bfloat16 if precision_of(args) == torch.bfloat16 else torch.float32


def _has_tpu() -> bool:
    return bool(importlib.util.find_spec("torch_xla")) and (
        importlib.import_module("torch_xla.runtime").device_type() == "TPU"
    )


def _fastest_on(device: torch.device) -> torch.dtype:
    module = torch.get_device_module(device)
    if device.type in ("cpu", "mps") or not hasattr(module, "is_bf16_supported"):
        return torch.float32
    if device.type == "cuda":
        card = module.get_device_properties(device)
        if torch.version.hip:  # where torch claims bfloat16 for every card
            return torch.float16 if card.gcnArchName.startswith(_AMD_WITHOUT_BF16) else torch.bfloat16
        return torch.bfloat16 if card.major > _VOLTA else torch.float16 if card.major == _VOLTA else torch.float32
    return torch.bfloat16 if module.is_bf16_supported(including_emulation=False) else torch.float16


class LossScale:
    """torch's GradScaler, driven without the host sync of its `step`: the caller reads `value` with the loss."""

    def __init__(self, device: torch.device, parameters: Sequence[nn.Parameter]) -> None:
        self.scaler = torch.amp.GradScaler(device.type)
        self._holder = torch.optim.Optimizer(parameters, {})  # the scaler finds gradients only through one
        self._one = torch.ones((), device=device)

    @property
    def value(self) -> Tensor:
        return self.scaler.scale(self._one)

    def unscale(self, loss: float, norm: float, value: float) -> bool:
        """Unscales the gradients, which have this norm. Whether they overflowed and a lower scale may mend that."""
        overflowed = not math.isfinite(norm)
        if not math.isfinite(loss) or not norm or (overflowed and value <= 1):
            return False
        self.scaler.unscale_(self._holder)
        self.scaler.update()
        return overflowed
