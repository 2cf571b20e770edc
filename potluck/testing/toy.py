"""A small model and endless data, the same in every process."""

import os
from collections.abc import Sequence

import torch
from torch import nn

DEVICE = torch.accelerator.current_accelerator() if "POTLUCK_TEST_DEVICE" in os.environ else torch.device("cpu")
_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(4096, 3, 16, generator=_generator)
TARGETS = (INPUTS @ torch.randn(16, 1, generator=_generator)).tanh()


class Toy(nn.Module):
    """Has a frozen layer, tied weights, an unused parameter and, if asked, buffers."""

    def __init__(self, batch_norm: bool = False, width: int = 96) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.first = nn.Linear(16, width)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.hidden = nn.Linear(width, width)
        self.tied = nn.Linear(width, width)
        self.tied.weight = self.hidden.weight
        self.unused = nn.Parameter(torch.ones(5))
        self.head = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.first(x + self.frozen(x))).tanh()
        outputs: torch.Tensor = self.head(self.tied(self.hidden(x).tanh()).tanh())
        return outputs


def loss_at(model: nn.Module, positions: Sequence[int]) -> tuple[torch.Tensor, int]:
    """The mean loss over these samples' scored tokens, of which each has one to three, and how many those are."""
    rows = torch.tensor(positions) % len(INPUTS)
    scored = torch.arange(3) <= (rows % 3)[:, None]
    inputs, targets = (_beside(model, data[rows][scored]) for data in (INPUTS, TARGETS))
    return (model(inputs) - targets).square().mean(), int(scored.sum())


def _beside(model: nn.Module, data: torch.Tensor) -> torch.Tensor:
    """Without a host sync, so that those that a test counts are Potluck's."""
    device = next(model.parameters()).device
    return data if device.type == "cpu" else data.pin_memory().to(device, non_blocking=True)
