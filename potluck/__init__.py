"""Train one Hugging Face model together, over ordinary internet links."""

import importlib
from typing import TYPE_CHECKING

from potluck.peer.config.arguments import (
    AuxiliaryPeerArguments,
    BasePeerArguments,
    CollaborativeArguments,
    HFTrainerArguments,
    TrainingPeerArguments,
    UpdateArguments,
)
from potluck.peer.errors import PotluckError, UsageError

if TYPE_CHECKING:
    from potluck.peer.optim.collaborative import CollaborativeOptimizer
    from potluck.peer.tasks.base import Task
    from potluck.peer.telemetry.step_log import StepReport
    from potluck.peer.training.hf_trainer import CollaborativeTrainer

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
    "CollaborativeOptimizer": "optim.collaborative",
    "CollaborativeTrainer": "training.hf_trainer",
    "StepReport": "telemetry.step_log",
    "Task": "tasks.base",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'potluck' has no attribute {name!r}")
    return getattr(importlib.import_module(f"potluck.peer.{_LAZY[name]}"), name)
