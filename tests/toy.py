"""A small model and endless data, the same in every process."""

import torch
from torch import nn

_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(4096, 3, 16, generator=_generator)
TARGETS = (INPUTS @ torch.randn(16, 1, generator=_generator)).tanh()


class Toy(nn.Module):
    def __init__(self, batch_norm=False, width=96):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.first = nn.Linear(16, width)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.hidden, self.tied = nn.Linear(width, width), nn.Linear(width, width)
        self.tied.weight = self.hidden.weight
        self.unused = nn.Parameter(torch.ones(5))
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        x = self.norm(self.first(x + self.frozen(x))).tanh()
        return self.head(self.tied(self.hidden(x).tanh()).tanh())


def loss_at(model, positions):
    """The mean loss over these samples' scored tokens, of which each has one to three, and how many those are."""
    rows = torch.tensor(positions) % len(INPUTS)
    scored = torch.arange(3) <= (rows % 3)[:, None]
    return (model(INPUTS[rows][scored]) - TARGETS[rows][scored]).square().mean(), int(scored.sum())
