"""How many passes make a batch when Muon takes a step after each, as it does with `sync: local`.

Muon's cost does not fall with the batch: at a billion parameters it is that of some 6,000 tokens. The choice is made
from a count of operations and not from a clock, so that the same command makes the same steps.
"""

import math
from collections.abc import Sequence
from typing import Any

from potluck.peer.optim import algorithms
from potluck.peer.optim.experts import stacks_in
from potluck.peer.optim.muon import ITERATIONS
from potluck.peer.optim.tensors import trainable_in
from potluck.peer.tasks.base import Sample, Task

_MUON_SHARE = 0.05  # of a batch's operations


def muon_flops(task: Task, model: Any) -> int:
    """Of one step. An iteration on a matrix X is X X^T, the square of that, and a product with X."""
    if task.args.optim != "muon":
        return 0
    optimizer = algorithms.from_settings(task.args, model)(list(trainable_in(model).values()))
    taken = [matrix for group in optimizer.param_groups if group["muon"] for matrix in group["params"]]
    shapes = [(math.prod(matrix.shape[:-2]), *sorted(matrix.shape[-2:])) for matrix in taken]
    return ITERATIONS * sum(count * (4 * short**2 * long + 2 * short**3) for count, short, long in shapes)


def passes_for_muon(task: Task, model: Any, samples: Sequence[Sample], size: int) -> int:
    """The fewest passes of `size` samples like these beside which Muon's step is small."""
    lengths = [len(sample["input_ids"]) if "input_ids" in sample else task.args.seq_length for sample in samples]
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    idle = sum(stack[chosen:].numel() for stack in stacks_in(model).values()) if chosen else 0
    active = sum(parameter.numel() for parameter in model.parameters()) - idle
    pass_flops = 6 * active * size * sum(lengths) / len(lengths)
    return max(math.ceil(muon_flops(task, model) / (_MUON_SHARE * pass_flops)), 1)
