"""Damps a weight change in the directions in which the loss is steep.

There a trainer's own steps have already gone as far as they should, and a merge's gain would overshoot. Elsewhere they
are mostly noise around a slow drift, which a swarm can follow much faster. As in Shampoo, the steep directions of a
matrix are taken to be those in which its gradients are large, by rows and by columns. No other peer repeats this, so
it may round as it likes.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_SIDE = 128  # the most that the shorter side of a block has, so a value costs 1,000 operations whatever the model
_BY_INPUTS, _BY_OUTPUTS = 0.5, 0.25  # a direction of the usual steepness is divided by one more than these
_MOST_DAMPED = 0.75
_VECTOR_FACTOR = 0.5  # gains and biases are steep in every direction


def columns_of(shape: torch.Size) -> int:
    """When it is taken as a matrix. Three dimensions are a stack of experts, and more are a convolution."""
    return 1 if len(shape) < 2 else max(shape[-1] if len(shape) == 3 else math.prod(shape[1:]), 1)


def _block_rows(columns: int) -> int:
    return _SIDE if columns > _SIDE else 2 * _SIDE


def stretches(first: int, stop: int, columns: int, most_values: int) -> Iterator[slice]:
    """The rows that hold these values, as many at a time as can be damped together."""
    row, end, block = first // columns, -(-stop // columns), _block_rows(columns)
    while row < end:
        count = min(max(most_values // columns, block), end - row)
        count -= count % block if count > block and columns > 1 else 0
        yield slice(row, row := row + count)


def damped(change: Tensor, gradients: Tensor, strength: float) -> Tensor:
    """Of one of the `stretches`. `gradients` is any recent mean of them. With a `strength` of 0 nothing changes."""
    rows, columns = change.shape
    if columns == 1:
        return change * (1 - strength * (1 - _VECTOR_FACTOR))
    blocks, steep = (each.reshape(-1, min(rows, _block_rows(columns)), columns) for each in (change, gradients))
    if is_tall := blocks.shape[1] > columns:
        blocks, steep = blocks.mT, steep.mT
    near, far = (_BY_INPUTS, _BY_OUTPUTS) if is_tall else (_BY_OUTPUTS, _BY_INPUTS)
    side = blocks.shape[1]
    steep = steep / steep.abs().amax((1, 2), keepdim=True).clamp_(min=1e-30)  # or its squares could be subnormal
    steep *= math.sqrt(side) / torch.linalg.matrix_norm(steep, keepdim=True).clamp_(min=1)
    gram, identity = steep @ steep.mT, torch.eye(side, device=change.device)  # its eigenvalues have a mean of 1
    # Not by LU, which MKL can get wrong for a batch on several threads.
    factors = torch.linalg.cholesky_ex(torch.stack([identity + near * gram, identity + far * gram])).L
    roots = torch.linalg.solve_triangular(factors, identity.expand_as(factors), upper=False)
    by_near, by_far = roots.mT @ roots
    # Woodbury's identity spares the inverse of the longer side.
    flat = by_near @ torch.baddbmm(blocks, blocks @ steep.mT @ by_far, steep, alpha=-far)
    return change.lerp((flat.mT if is_tall else flat).reshape(rows, columns), strength * _MOST_DAMPED)
