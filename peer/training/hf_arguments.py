"""What `TrainingArguments` mean for a run, and which of them it refuses."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from transformers import TrainingArguments
from transformers.trainer_utils import SchedulerType

from potluck.peer.config.arguments import Decay, UpdateArguments
from potluck.peer.errors import UsageError
from potluck.peer.protocol.manifest import Run

_DECAYS: dict[str, Decay] = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine_with_min_lr",
    "warmup_stable_decay": "warmup_stable_decay",
}
_SCHEDULER_KWARGS = {
    "cosine_with_min_lr": ("min_lr", "min_lr_rate"),
    "warmup_stable_decay": ("num_decay_steps", "decay_type", "min_lr_ratio"),
}
ONE_DEVICE = "a peer is one process on one device, so start a peer for each device"
RESUMES = "running the script again resumes from the peer's own folder"
SCHEDULE = f"the run keeps the schedule, which is one of {', '.join(_DECAYS)}"
DEALT = "the run deals out the samples of train_dataset, in random or sequential order"
PLAIN_STEP = "the run needs an optimizer that changes the weights only in step()"
_REFUSED_IF_SET = {
    "deepspeed": ONE_DEVICE,
    "fsdp": ONE_DEVICE,
    "parallelism_config": ONE_DEVICE,
    "resume_from_checkpoint": RESUMES,
    "ignore_data_skip": RESUMES,
    "restore_callback_states_from_checkpoint": RESUMES,
    "enable_jit_checkpoint": "a peer writes its own backup on SIGTERM",
    "load_best_model_at_end": "the model ends with the shared weights; load state.best_model_checkpoint afterwards",
    "auto_find_batch_size": "set per_device_train_batch_size, which may differ between peers",
    "dataloader_num_workers": "batches are read in the training process",
}


def _scheduler_kwargs(args: TrainingArguments) -> dict[str, Any]:
    kwargs = args.lr_scheduler_kwargs or {}
    assert isinstance(kwargs, dict)  # TrainingArguments has parsed a string
    return dict(kwargs)


def update_arguments(
    args: TrainingArguments, samples: int, target: int | Literal["auto"], run: Run | None, defaults: Mapping[str, Any]
) -> UpdateArguments:
    """`defaults` are the optimizer's, whose rate a min_lr is a share of."""
    kind, decay = _DECAYS[SchedulerType(args.lr_scheduler_type).value], _scheduler_kwargs(args)
    if kind == "cosine_with_min_lr":
        floor = decay["min_lr_rate"] if "min_lr_rate" in decay else decay["min_lr"] / defaults["lr"]
        kind, decay = kind if floor else "cosine", {"min_lr_ratio": floor}
    samples_in_all, warmup = samples * args.num_train_epochs, args.warmup_steps
    if args.max_steps <= 0 and target == "auto":
        length = {"total_samples": math.ceil(samples_in_all), "warmup_steps": warmup if warmup < 1 else int(warmup)}
    else:
        total = args.max_steps if args.max_steps > 0 else math.ceil(samples_in_all / int(target))
        founded_with = UpdateArguments.pick(run.manifest.settings).total_steps if run else None
        # Lengthening a run does not lengthen its warm-up.
        length = {"total_steps": total, "warmup_steps": args.get_warmup_steps(founded_with or total)}
    return UpdateArguments.pick(
        {"lr_scheduler_type": kind, "max_grad_norm": args.max_grad_norm or 0.0, **length, **decay}
    )


def check_arguments(args: TrainingArguments) -> None:
    for name, reason in _REFUSED_IF_SET.items():
        refuse_if(getattr(args, name), name, reason)
    refuse_if(args.world_size > 1, "world_size above 1", ONE_DEVICE)
    schedule, order = SchedulerType(args.lr_scheduler_type).value, args.train_sampling_strategy
    refuse_if(schedule not in _DECAYS, f"lr_scheduler_type={schedule}", SCHEDULE)
    kwargs, known = _scheduler_kwargs(args), _SCHEDULER_KWARGS.get(schedule, ())
    for name in kwargs:
        refuse_if(
            name not in known, f"lr_scheduler_kwargs with {name}", f"{schedule} takes {', '.join(known) or 'none'}"
        )
    if schedule == "cosine_with_min_lr" and len(kwargs) != 1:
        raise UsageError("cosine_with_min_lr needs one of min_lr and min_lr_rate in lr_scheduler_kwargs")
    refuse_if(
        schedule == "constant" and args.warmup_steps, "warmup_steps with a constant rate", "use constant_with_warmup"
    )
    refuse_if(order not in ("random", "sequential"), f"train_sampling_strategy={order}", DEALT)
    optim = getattr(args.optim, "value", str(args.optim))
    refuse_if(optim.endswith(("lomo", "layerwise")) or "schedule_free" in optim, f"optim={optim}", PLAIN_STEP)
    refuse_if(not args.logging_nan_inf_filter, "logging_nan_inf_filter=False", "the run drops such batches")


def refuse_if(condition: object, what: str, reason: str) -> None:
    if condition:
        raise UsageError(f"CollaborativeTrainer does not support {what}: {reason}")
