"""The tensors of a run that a script founded, whose model class the auxiliary peer does not have."""

import torch
from torch import nn

from potluck.peer.optim.packing import type_of
from potluck.peer.optim.tensors import ModelTensors
from potluck.peer.protocol.manifest import ModelSpec, TensorSpec


def skeleton_of(spec: ModelSpec) -> ModelTensors:
    buffers = [_zeros(buffer) for buffer in spec.buffers]
    parameters = [nn.Parameter(_zeros(parameter)) for parameter in spec.parameters]
    return ModelTensors(spec, parameters, lambda: buffers)


def _zeros(spec: TensorSpec) -> torch.Tensor:
    return torch.zeros(spec.shape, dtype=type_of(spec))
