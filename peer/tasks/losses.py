"""Cross-entropy over a vocabulary, without a float32 copy of all the logits.

It starts from the model's own logits, so whatever a model does to them after its last layer still counts.
"""

from typing import Any

import torch
from torch import Tensor, nn

IGNORED = -100  # transformers' label for a token that is not scored
CHUNK_VALUES = 2**25  # 128 MB of float32, and rows enough to fill a large GPU


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """In float32, over the targets that are not IGNORED. `logits` has one more dimension than `targets`, the last."""
    logits, targets = logits.flatten(0, -2), targets.flatten()
    if torch.compiler.is_compiling() or logits.numel() <= CHUNK_VALUES:  # the compiler fuses the copy away
        return nn.functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")
    with torch.autocast(logits.device.type, enabled=False):
        loss: Tensor = _InChunks.apply(logits, targets)  # type: ignore[no-untyped-call]
    return loss


class _InChunks(torch.autograd.Function):
    """Keeps only the logits as they came, and takes their softmax again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.rows = rows = max(CHUNK_VALUES // logits.shape[1], 1)
        losses = torch.cat(
            [
                nn.functional.cross_entropy(some.float(), wanted, ignore_index=IGNORED, reduction="none")
                for some, wanted in zip(logits.split(rows), targets.split(rows), strict=True)
            ]
        )
        ctx.save_for_backward(logits, targets, losses)
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor, None]:
        logits, targets, losses = ctx.saved_tensors
        factors, gradient = ((targets != IGNORED) * of_loss)[:, None], torch.empty_like(logits)
        # Softmax sums in float32 whatever it returns. Small chances would vanish in float16 before they are scaled.
        dtype = torch.float32 if logits.dtype == torch.float16 else logits.dtype
        for some, factor, into in zip(*(each.split(ctx.rows) for each in (logits, factors, gradient)), strict=True):
            torch.mul(some.softmax(-1, dtype=dtype), factor, out=into)
        # A target's chance less one, from the float32 loss: a rounded chance near one would leave nothing of it.
        at_targets = torch.expm1(-losses)[:, None] * factors
        return gradient.scatter_(1, targets.clamp(min=0)[:, None], at_targets.to(gradient.dtype)), None
