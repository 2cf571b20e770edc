"""The one place where a run's length and its intervals become global steps."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from potluck.peer.config.arguments import (
    MAX_COUNT,
    NEVER,
    AuxiliaryPeerArguments,
    BasePeerArguments,
    HFTrainerArguments,
    Steps,
    TrainingPeerArguments,
    UpdateArguments,
)
from potluck.peer.errors import UsageError

LENGTHS = ("total_steps", "total_samples", "num_train_epochs")
_USUAL_WARMUP = 0.1
_USUAL_EVALUATIONS, _FEWEST_EVAL_STEPS = 10, 5


def _as_typed(number: float) -> Fraction:
    return Fraction(str(number))  # in floats, 0.07 of 100 steps would round up to 8


def in_steps(value: Steps, total_steps: int | None) -> int:
    if isinstance(value, int):
        return value
    if total_steps is None:
        raise UsageError(f"an interval is the ratio {value}, but this run has no total_steps: give it in steps")
    return math.ceil(_as_typed(value) * total_steps)


def default_warmup(total_steps: int, most: int | None = None) -> int:
    """`most` is the setting's default, if a task declares its own."""
    most = int(HFTrainerArguments().warmup_steps) if most is None else most
    return min(most, in_steps(_USUAL_WARMUP, total_steps))


def check_decay(update: HFTrainerArguments | UpdateArguments, amended: Collection[str] | None = None) -> None:
    """Refuses a founder's settings, or the `amended` ones, if the schedule would ignore them."""
    kind, usual = update.lr_scheduler_type, UpdateArguments()
    idle = ["num_decay_steps", "decay_type"] * (kind != "warmup_stable_decay") + ["min_lr_ratio"] * (kind == "constant")
    for name in idle:
        if getattr(update, name) != getattr(usual, name) and (amended is None or name in amended):
            remedy = "choose one that falls" if name == "min_lr_ratio" else "choose warmup_stable_decay"
            raise UsageError(f"{name} has no effect, since lr_scheduler_type is {kind}: {remedy}, or leave it out")
    if kind == "cosine_with_min_lr" and not update.min_lr_ratio:
        raise UsageError("lr_scheduler_type is cosine_with_min_lr: give its floor as min_lr_ratio, or choose cosine")


def backup_steps(args: BasePeerArguments, total_steps: int | None) -> int | None:
    if isinstance(args, AuxiliaryPeerArguments) and args.store_checkpoints:
        return in_steps(args.save_checkpoint_step_interval, total_steps)
    if isinstance(args, TrainingPeerArguments) and args.backup_every_steps:
        return in_steps(args.backup_every_steps, total_steps)
    return None


def check_one_length(args: HFTrainerArguments) -> None:
    if len(given := [name for name in LENGTHS if args.stated().get(name)]) > 1:
        raise UsageError(f"{' and '.join(given)} each give the run's length: keep one")


def run_length(args: HFTrainerArguments, target_batch_size: int, samples_in_a_pass: Callable[[], int]) -> int:
    """In steps. It does not depend on the peers, their devices or their batches, all of which change."""
    check_one_length(args)
    samples = _as_typed(args.num_train_epochs) * samples_in_a_pass() if args.num_train_epochs else args.total_samples
    steps = math.ceil(Fraction(samples) / target_batch_size) if samples else args.total_steps
    if steps > MAX_COUNT:
        raise UsageError(f"the run would take {steps} steps, and {MAX_COUNT} is the most")
    return steps


@dataclass(frozen=True)
class Schedule:
    total_steps: int
    warmup_steps: int
    eval_steps: int
    logging_steps: int
    save_steps: int | None

    @classmethod
    def of(cls, args: HFTrainerArguments, total_steps: int) -> Self:
        check_decay(args)
        warmup = in_steps(args.warmup_steps, total_steps)
        return cls(
            total_steps,
            warmup if "warmup_steps" in args.stated() else default_warmup(total_steps, warmup),
            in_steps(args.eval_steps, total_steps),
            in_steps(args.logging_steps, total_steps),
            None if args.save_steps == NEVER else in_steps(args.save_steps, total_steps),
        )


def usual_eval_steps(schedule: Schedule) -> int:
    """Between measurements that nobody has asked for: often enough to find the best step of a short run."""
    return min(schedule.eval_steps, max(schedule.total_steps // _USUAL_EVALUATIONS, _FEWEST_EVAL_STEPS))


def crosses(before: int, after: int, every: int | None) -> bool:
    """A peer that catches up passes several steps at once."""
    return every is not None and after // every > before // every
