"""The one place where a run's length and its intervals are worked out, and whether in steps or in samples."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Protocol, Self

from potluck.peer.config.arguments import (
    MAX_COUNT,
    NEVER,
    USUAL_BATCH,
    AuxiliaryPeerArguments,
    BasePeerArguments,
    CollaborativeArguments,
    HFTrainerArguments,
    Steps,
    TrainingPeerArguments,
    UpdateArguments,
)
from potluck.peer.config.fields import Settings
from potluck.peer.errors import UsageError

LENGTHS = ("total_steps", "total_samples", "num_train_epochs")
_IN_STEPS = ("total_steps", "warmup_steps", "num_decay_steps", "max_steps")
_OF_A_STEP = ("sync", "target_batch_size", "compression", "sparse_top_k", "overlap")
_USUAL_WARMUP = 0.1
_USUAL_EVALUATIONS, _FEWEST_EVAL_STEPS = 10, 5
# With target_batch_size: auto a step can take under a second or many minutes, so unstated intervals go by the clock.
_USUAL_SECONDS = {"logging_steps": 60, "eval_steps": 900, "save_checkpoint_step_interval": 300}


class Past(Protocol):
    """As much of a history as says how far its run was at a step."""

    @property
    def step(self) -> int: ...

    def samples_by(self, step: int) -> int: ...

    def time_at(self, step: int) -> float: ...


@dataclass(frozen=True)
class Extent:
    """So much of a run: its length, its warm-up or an interval."""

    count: int
    unit: Literal["steps", "samples", "seconds"] = "steps"

    def __str__(self) -> str:
        return f"{self.count:,} {self.unit}"

    @classmethod
    def of(cls, value: Steps, length: "Extent | None") -> Self:
        """A whole number counts steps. A ratio is a share of the run's length, in the unit of that."""
        unit = length.unit if length and isinstance(value, float) else "steps"
        return cls(in_steps(value, length.count if length else None), unit)

    @property
    def setting(self) -> str:
        """Which one gives a length in this unit."""
        return f"total_{self.unit}"

    def position(self, step: int, past: Past | None) -> int:
        """How far the run is after `step`, in this unit."""
        if self.unit == "steps":
            return step
        assert past is not None
        if self.unit == "seconds":  # the founding has no date
            return int(past.time_at(min(max(step, 1), past.step)))
        return past.samples_by(step)

    def is_crossed(self, before: int, after: int, past: Past) -> bool:
        """Whether this interval ends between two steps. A peer that catches up passes several at once."""
        return self.position(after, past) // self.count > self.position(before, past) // self.count

    def ends_with(self, step: int, past: Past) -> bool:
        return self.is_crossed(step - 1, step, past)


def _as_typed(number: float) -> Fraction:
    return Fraction(str(number))  # in floats, 0.07 of 100 steps would round up to 8


def in_steps(value: Steps, total_steps: int | None) -> int:
    if isinstance(value, int):
        return value
    if total_steps is None:
        raise UsageError(f"an interval is the ratio {value}, but this run has no total_steps: give it in steps")
    return math.ceil(_as_typed(value) * total_steps)


def length_of(total_steps: int | None, total_samples: int | None) -> Extent | None:
    """Samples that the founder has turned into steps stay in the manifest, so the steps come first."""
    return Extent(total_steps) if total_steps else Extent(total_samples, "samples") if total_samples else None


def progress(step: int, samples: int, length: Extent | None) -> str:
    if length and length.unit == "samples":
        return f"{step} ({min(100 * samples // length.count, 100)}% of {length})"
    return f"{step} of {length.count} ({100 * step // length.count}%)" if length else str(step)


def kept_warmup(value: Steps, length: Extent | None) -> Steps:
    """As a manifest holds it: in steps, where those are known ahead."""
    return value if length and length.unit == "samples" else Extent.of(value, length).count


def default_warmup(length: Extent, most: int | None = None) -> Steps:
    """`most` is the setting's default, if a task declares its own."""
    most = int(HFTrainerArguments().warmup_steps) if most is None else most
    if length.unit == "samples":
        return min(most * USUAL_BATCH / length.count, _USUAL_WARMUP) or 0
    return min(most, in_steps(_USUAL_WARMUP, length.count))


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
    by_samples = update.total_samples and not update.total_steps
    if by_samples and kind == "warmup_stable_decay" and isinstance(update.num_decay_steps, int):
        raise UsageError("num_decay_steps counts back from a last step, but this run ends by samples: give a ratio")


def interval(args: Settings, name: str, length: Extent | None, rules: CollaborativeArguments) -> Extent:
    if rules.target_batch_size == "auto" and name in _USUAL_SECONDS and name not in args.stated():
        return Extent(_USUAL_SECONDS[name], "seconds")
    return Extent.of(getattr(args, name), length)


def backup_interval(args: BasePeerArguments, length: Extent | None, rules: CollaborativeArguments) -> Extent | None:
    if isinstance(args, AuxiliaryPeerArguments) and args.store_checkpoints:
        return interval(args, "save_checkpoint_step_interval", length, rules)
    if isinstance(args, TrainingPeerArguments) and args.backup_every_steps:
        return interval(args, "backup_every_steps", length, rules)
    return None


def check_one_length(args: HFTrainerArguments | UpdateArguments) -> None:
    if len(given := [name for name in LENGTHS if args.stated().get(name)]) > 1:
        raise UsageError(f"{' and '.join(given)} each give the run's length: keep one")


def counts_steps(args: HFTrainerArguments) -> bool:
    """Whether the founder or its task has chosen the length in steps."""
    chosen = "total_steps" in {*args.stated(), *(field.name for field in args.own())}
    return bool(chosen and args.total_steps) and not (args.total_samples or args.num_train_epochs)


def automatic_mode(args: HFTrainerArguments, rules: CollaborativeArguments) -> dict[str, str]:
    """For a founder of the command who has said nothing that depends on what a step is. LAMB needs large batches."""
    chosen = args.chosen()
    in_steps = any(name in chosen and isinstance(getattr(args, name), int) for name in _IN_STEPS)
    if in_steps or args.optim == "lamb" or any(rules.stated().get(name) is not None for name in _OF_A_STEP):
        return {}
    open_batch = not ("per_device_train_batch_size" in chosen or args.num_tpus or args.model_name_or_path)
    mode = {"sync": "local", "target_batch_size": "auto", "sparse_top_k": "auto"}
    return mode | ({"per_device_train_batch_size": "auto"} if open_batch else {})


def with_length(
    args: HFTrainerArguments, rules: CollaborativeArguments, samples_in_a_pass: Callable[[], int]
) -> HFTrainerArguments:
    """A founder's settings, with the length and the warm-up that the manifest holds. Neither depends on the peers."""
    check_one_length(args)
    samples = _as_typed(args.num_train_epochs) * samples_in_a_pass() if args.num_train_epochs else args.total_samples
    steps = args.total_steps or HFTrainerArguments().total_steps or 0
    if rules.target_batch_size == "auto" and not counts_steps(args):
        length = Extent(math.ceil(samples or steps * USUAL_BATCH), "samples")
    else:
        length = Extent(math.ceil(Fraction(samples) / rules.batch_or(1)) if samples else steps)
        if length.count > MAX_COUNT:
            raise UsageError(f"the run would take {length.count} steps, and {MAX_COUNT} is the most")
    warmup = kept_warmup(args.warmup_steps, length)
    if "warmup_steps" not in args.stated() and isinstance(warmup, int):
        warmup = default_warmup(length, warmup)
    args = args.changed(**{"total_steps": None, length.setting: length.count}, warmup_steps=warmup)
    check_decay(args)
    return args


@dataclass(frozen=True)
class Schedule:
    """When the command's peers measure, log and export."""

    length: Extent
    eval_steps: Extent
    logging_steps: Extent
    save_steps: Extent | None

    @classmethod
    def of(cls, args: HFTrainerArguments, rules: CollaborativeArguments, amended: Extent | None = None) -> Self:
        """`args` are `with_length`."""
        length = amended or length_of(args.total_steps, args.total_samples)
        assert length is not None
        return cls(
            length,
            interval(args, "eval_steps", length, rules),
            interval(args, "logging_steps", length, rules),
            None if args.save_steps == NEVER else interval(args, "save_steps", length, rules),
        )

    def suggests_eval(self, before: int, after: int, past: Past) -> bool:
        """Whether to measure although nobody has asked: often enough to find the best step of a short run."""
        share = Extent(max(self.length.count // _USUAL_EVALUATIONS, _FEWEST_EVAL_STEPS), self.length.unit)
        both = [share, self.eval_steps]
        intervals = [min(both, key=lambda each: each.count)] if share.unit == self.eval_steps.unit else both
        return any(each.is_crossed(before, after, past) for each in intervals)
