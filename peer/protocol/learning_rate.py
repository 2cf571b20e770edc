"""The learning rate's warm-up and decay, over a run's steps or over its samples."""

import math
from collections.abc import Callable

from potluck.peer.config.arguments import UpdateArguments
from potluck.peer.config.schedule import Extent, Past, length_of
from potluck.peer.errors import UsageError

_SHAPES: dict[str, Callable[[float], float]] = {  # from the share of a decay that is done to the share that is left
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "1-sqrt": lambda done: 1 - math.sqrt(done),
}


def check_has_end(update: UpdateArguments) -> None:
    if update.lr_scheduler_type != "constant" and not (update.total_steps or update.total_samples):
        raise UsageError(f"a {update.lr_scheduler_type} schedule needs total_steps or total_samples")


def lr_factor(update: UpdateArguments, step: int, past: Past | None = None) -> float:
    """The share of the full learning rate with which `step` is made. A length in samples needs the `past`.

    The warm-up goes by where the step will end, and the decay by where it begins, so that no step is wasted on 0.
    """
    kind, floor = update.lr_scheduler_type, update.min_lr_ratio
    length = length_of(update.total_steps, update.total_samples)
    warmup = Extent.of(update.warmup_steps, length)
    if warmup.count > warmup.position(max(step - 1, 0), past):
        start = floor if kind == "warmup_stable_decay" else 0.0  # as in transformers
        return start + (1 - start) * min(warmup.position(step, past), warmup.count) / warmup.count
    if kind == "constant" or length is None:
        return 1.0

    def in_unit(extent: Extent) -> int:
        return extent.count if extent.unit == length.unit else length.position(extent.count, past)

    shape, begins = kind.removesuffix("_with_min_lr"), in_unit(warmup)
    if kind == "warmup_stable_decay":
        shape, begins = (
            update.decay_type,
            max(length.count - in_unit(Extent.of(update.num_decay_steps, length)), begins),
        )
    done = min(1.0, max(length.position(max(step - 1, 0), past) - begins, 0) / max(1, length.count - begins))
    return floor + (1 - floor) * _SHAPES[shape](done)
