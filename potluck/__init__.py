"""Train one Hugging Face model together, over ordinary internet links."""

import importlib
from typing import TYPE_CHECKING

from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.settings.arguments import (
    AuxiliaryPeerArguments,
    BasePeerArguments,
    CollaborativeArguments,
    HFTrainerArguments,
    TrainingPeerArguments,
    UpdateArguments,
)

if TYPE_CHECKING:
    from potluck.peer.optimizer.collaborative import CollaborativeOptimizer
    from potluck.peer.optimizer.reports import StepReport
    from potluck.peer.tasks.base import Task
    from potluck.peer.training.trainer import CollaborativeTrainer

__all__ = [
    "AuxiliaryPeerArguments",
    "BasePeerArguments",
    "CollaborativeArguments",
    "CollaborativeOptimizer",
    "CollaborativeTrainer",
    "HFTrainerArguments",
    "PotluckError",
    "StepReport",
    "Task",
    "TrainingPeerArguments",
    "UpdateArguments",
    "UsageError",
]

# Imported on first use, so that --help does not wait for torch.
_LAZY = {
    "CollaborativeOptimizer": "optimizer.collaborative",
    "CollaborativeTrainer": "training.trainer",
    "StepReport": "optimizer.reports",
    "Task": "tasks.base",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'potluck' has no attribute {name!r}")
    return getattr(importlib.import_module(f"potluck.peer.{_LAZY[name]}"), name)
