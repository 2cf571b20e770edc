"""Held-out loss."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from potluck.peer.devices.hardware import Hardware
from potluck.peer.errors import is_out_of_memory
from potluck.peer.tasks.base import Sample, Task
from potluck.peer.telemetry.events import Events
from potluck.peer.training.compiling import eagerly


@dataclass(frozen=True)
class Score:
    loss: float
    weight: int
    of_tokens: bool
    others: dict[str, float]

    @property
    def figures(self) -> dict[str, float]:
        return ({"perplexity": math.exp(min(self.loss, 700))} if self.of_tokens else {}) | self.others

    @property
    def details(self) -> str:
        return ", ".join(f"{name} {value:.{2 if name == 'perplexity' else 4}f}" for name, value in self.figures.items())

    def __str__(self) -> str:
        unit = "tokens" if self.of_tokens else "samples"
        return ", ".join(filter(None, [f"held-out loss {self.loss:.4f}", self.details, f"on {self.weight} {unit}"]))


def report(events: Events, step: int, score: Score) -> None:
    details: dict[str, Any] = score.figures | {"step": step, "loss": score.loss}
    events.emit("eval", f"At step {step}: {score}", **details)


def evaluate(task: Task, model: Any, samples: Iterable[Sample], hardware: Hardware, step: int = 0) -> Score:
    """`samples` may be gone through more than once."""
    task.step = step
    with torch.no_grad(), eagerly(task):
        score = _scored(task, model, samples, hardware, hardware.precision)
        if hardware.precision == torch.float16 and not math.isfinite(score.loss):  # its range may be too small
            return _scored(task, model, samples, hardware, torch.float32)
    return score


def _scored(task: Task, model: Any, samples: Iterable[Sample], hardware: Hardware, precision: torch.dtype) -> Score:
    sums: dict[str, float] = defaultdict(float)
    training = model.training
    total, of_tokens = 0, False
    stream = iter(samples)
    waiting = list[Sample]()
    size = task.group_size or task.args.per_device_eval_batch_size
    model.eval()
    try:
        while waiting := waiting + list(itertools.islice(stream, max(size - len(waiting), 0))):
            batch = task.collate(waiting[:size])
            try:
                with hardware.computing(batch, precision) as on_device:
                    means = task.measure(model, on_device) if (weight := task.weight(batch)) else {}
            except (RuntimeError, MemoryError) as error:
                if size == 1 or task.group_size or not is_out_of_memory(error):
                    raise
                size //= 2
                continue
            for name, mean in means.items():
                sums[name] += float(mean) * weight
            waiting, total = waiting[size:], total + weight
            of_tokens = (labels := batch.get("labels")) is not None and labels.ndim > 1 and labels.dtype == torch.long
        with hardware.computing({}, precision):
            assessed = task.assess(model, list(samples)) if type(task).assess is not Task.assess else {}
    finally:
        model.train(training)
    loss = sums.pop("loss") / total if total else math.nan
    return Score(loss, total, of_tokens, {name: value / total for name, value in sums.items()} | assessed)
