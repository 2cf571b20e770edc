"""Muon for hidden matrices, and AdamW for the rest. A 3-D parameter is a stack of matrices, one for each expert.

torch's own Muon takes one matrix at a time in bfloat16, which most processors only emulate: on tiny-lm that took
longer than the forward and backward passes together. That rounding also sets unlike machines apart, so it is used
here only for steps that no other peer repeats.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from potluck.peer.optim.device import fastest_adamw, has_native_bfloat16

_QUINTIC, ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # takes singular values from 0.003 up to about 1
_STACK_VALUES = 2**22


def orthogonalized(stack: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Each matrix with its singular values brought near 1, by Newton-Schulz iteration."""
    if stack.shape[1] > stack.shape[2]:
        return orthogonalized(stack.mT, dtype).mT
    linear, cubic, fifth = _QUINTIC
    stack = (stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(ITERATIONS):
        gram = stack @ stack.mT
        stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=fifth), stack, beta=linear)
    return stack


class MuonWithAdamW(torch.optim.Optimizer):
    """Each group says by `muon` which of the two it takes. Muon is scaled so that one learning rate serves both."""

    in_bfloat16 = False  # where that is native

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        others = [group for group in groups if not group["muon"]]
        self._adamw = fastest_adamw(others) if others else None  # fills its defaults into the groups
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for matrix in group["params"] if group["muon"] else ():
                if matrix.grad is not None:
                    alike[matrix.shape, matrix.device].append(matrix)
            for matrices in alike.values():
                count = max(_STACK_VALUES // max(matrices[0].numel(), 1), 1)
                for start in range(0, len(matrices), count):
                    self._step_together(matrices[start : start + count], group)
        if self._adamw:
            self._adamw.param_groups = [group for group in self.param_groups if not group["muon"]]
            self._adamw.state = self.state
            self._adamw.step()

    def _step_together(self, matrices: list[Any], group: dict[str, Any]) -> None:
        momentum, ahead = group["momentum"], []
        for matrix in matrices:
            state = self.state[matrix]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(matrix)
            ahead.append(matrix.grad.lerp(state["momentum_buffer"].lerp_(matrix.grad, 1 - momentum), momentum))
        sides = matrices[0].shape[-2:]
        length = 0.2 * math.sqrt(max(sides))  # an AdamW update has a root mean square of about 0.2
        dtype = torch.bfloat16 if self.in_bfloat16 and has_native_bfloat16(matrices[0].device) else torch.float32
        updates = orthogonalized(torch.stack(ahead).flatten(0, -3), dtype).unflatten(0, (-1, *matrices[0].shape[:-2]))
        for matrix, update in zip(matrices, updates, strict=True):
            matrix.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * length)
