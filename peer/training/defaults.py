"""The rate, batch and length of a fine-tuning run, where its founder states none.

The settings' own defaults are for training from scratch on a large corpus. docs/settings.md gives these rules.
"""

import math
import statistics
from typing import Any

from torch import nn

from potluck.peer.config.arguments import CollaborativeArguments, HFTrainerArguments
from potluck.peer.config.schedule import LENGTHS
from potluck.peer.training.samples import Samples

_PASSES, _MANY_SAMPLES, _MOST_SAMPLES = 3, 2**16, 2**20
_SMALLEST_BATCH = 4
_BATCHES_IN_A_ROUND, _FEWEST_ROUNDS = 32, 20  # with sync: local
_RELATIVE_STEP = 1e-3  # of a weight's size. That gives 4.4e-5 for DistilBERT and 1.3e-4 for distilgpt2
_LORA_FACTOR, _LARGEST_RATE = 10, 1e-3
_VALUES_READ = 2**16  # of each matrix


def is_open(args: HFTrainerArguments, *names: str) -> bool:
    """Whether neither the user nor the task has chosen any of these."""
    return bool(args.model_name_or_path) and not args.chosen().intersection(names)


def batch_and_length(args: HFTrainerArguments, rules: CollaborativeArguments, samples: Samples) -> dict[str, Any]:
    open_batch = is_open(args) and "target_batch_size" not in rules.stated()
    derived: dict[str, Any] = {}
    may_fit = is_open(args, "per_device_train_batch_size") and not (args.num_tpus or samples.task.group_size)
    fits = may_fit and (open_batch or rules.target_batch_size == "auto")
    device_batch = {"per_device_train_batch_size": "auto"} if fits else {}
    if not (open_batch or is_open(args, *LENGTHS)):
        return device_batch
    if args.total_samples or args.num_train_epochs:
        total = args.total_samples or (args.num_train_epochs or 0) * samples.count()
    else:
        count = samples.count() if samples.dataset.knows_its_size else _MOST_SAMPLES
        total = min(max(min(_PASSES * count, _MANY_SAMPLES), count), _MOST_SAMPLES)
    if open_batch:
        derived["target_batch_size"] = usual_batch(total, rules)
    if is_open(args, *LENGTHS):
        batch = derived.get("target_batch_size", rules.target_batch_size)
        derived |= {"total_samples": total} if batch == "auto" else {"total_steps": math.ceil(total / batch)}
    return derived | device_batch


def usual_batch(total_samples: float, rules: CollaborativeArguments) -> int:
    batch: int = max(2 ** round(math.log2(math.sqrt(total_samples) / 4)), _SMALLEST_BATCH, rules.min_trainers)
    if rules.sync == "local":
        return max(min(_BATCHES_IN_A_ROUND * batch, int(total_samples / _FEWEST_ROUNDS)), batch)
    return batch


def learning_rate(args: HFTrainerArguments, model: nn.Module) -> dict[str, float]:
    """Adam moves each weight by about the rate, so the rate follows the size of the pretrained weights."""
    if not is_open(args, "learning_rate") or (args.freezes_base and not args.lora_r):
        return {}
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = [p for p in model.parameters() if p.ndim >= 2 and id(p) not in tables]
    matrices = [p for p in matrices if not p.requires_grad] if args.lora_r else matrices
    some = (p.detach().flatten()[:: p.numel() // _VALUES_READ | 1].float() for p in matrices)
    sizes = [size for values in some if (size := float(values.square().mean().sqrt())) > 0]
    relative = _RELATIVE_STEP * (_LORA_FACTOR if args.lora_r else 1)
    if args.optim == "lamb" or not sizes:  # LAMB's rate is relative already
        return {"learning_rate": relative}
    rate = relative * statistics.median(sizes)
    return {"learning_rate": float(f"{min(rate, _LARGEST_RATE):.1e}")}
