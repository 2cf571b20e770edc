"""The gradients of a batch on one device, in passes that fit."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from potluck.peer.errors import UsageError
from potluck.peer.optimizer.tensors import all_finite
from potluck.peer.tasks.base import Sample, Task
from potluck.peer.training.hardware import Hardware, is_out_of_memory
from potluck.peer.training.room import Room

_PAUSE_SECONDS = 2
_STATE_COPIES = 3  # of the trainable weights, which the optimizer and the sum of gradients are yet to take
_GROWTH = 1.25  # of the allowance, after which larger passes are tried again
SAVINGS = "try --bf16, --gradient_checkpointing or a higher --gpu_memory_threshold"


@dataclass(frozen=True)
class Learnt:
    loss: float  # this and the gradients are means over the weight
    weight: int


class Crew(Protocol):
    """The devices of one peer."""

    devices: int

    def learn(self, samples: Sequence[Sample], step: int, version: object) -> Learnt:
        """Leaves the gradients on the peer's model, whose weights have changed if `version` has."""


def prepare(model: Any, task: Task, hardware: Hardware) -> Any:
    if task.args.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UsageError(f"gradient_checkpointing: transformers has none for {model.config.model_type} models")
        model.activation_checkpointing_enable({"use_reentrant": False})
    return model.to(hardware.device).train()


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return True


class Learner:
    devices = 1

    def __init__(self, task: Task, model: Any, hardware: Hardware, tell: Callable[..., None]) -> None:
        self._task, self._model, self._hardware, self._tell = task, model, hardware, tell
        self._room = Room.of(hardware.device, task.args.gpu_memory_threshold)
        size = task.group_size or task.args.per_device_train_batch_size
        self.size = self._pass_size = 1 if size == "auto" else size
        self._batches, self._shrunk_under = 0, math.inf
        self.pause: Callable[[float], bool] = _sleep  # for so many seconds. False if the batch is no longer wanted

    def find_size(self, samples: Sequence[Sample], most: int) -> None:
        """The largest that fits, of 1, 2, 4 and so on up to `most`, were all samples as long as the longest here."""
        longest = max(samples, key=lambda sample: sum(v.numel() for v in self._task.collate([sample]).values()))
        reserve = _STATE_COPIES * sum(p.nbytes for p in self._model.parameters() if p.requires_grad)
        buffers, size = [buffer.clone() for buffer in self._model.buffers()], 1
        while size <= most:
            self._pass_size = size
            try:
                used = self._room.used_by(lambda: self._passes([longest] * self._pass_size))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                break
            self.size, size = size, 2 * size
            if 2 * used > self._room.spare() - reserve:
                break
        self._pass_size = self.size
        self._model.zero_grad()
        self._room.release()
        for buffer, before in zip(self._model.buffers(), buffers, strict=True):
            buffer.copy_(before)

    def learn(self, samples: Sequence[Sample], step: int = 0, version: object = None) -> Learnt:
        self._task.step, self._batches = step, self._batches + 1
        if self._batches % self._task.args.gpu_check_interval == 0:
            self._room.look()
            if self._room.allowance > _GROWTH * self._shrunk_under:
                self._resize(self.size, "has room again")
        waiting = False
        while True:
            try:
                learnt = self._passes(samples)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            else:
                if self._settle_scale(learnt):
                    return learnt
                continue
            waiting = self._make_room(min(self._pass_size, len(samples)), waiting)  # once the error has let go of it
            if waiting and not self.pause(_PAUSE_SECONDS):
                return Learnt(0.0, 0)
            self._room.look()

    def _passes(self, samples: Sequence[Sample]) -> Learnt:
        task, hardware, size = self._task, self._hardware, self._pass_size
        self._model.zero_grad()
        batches = [task.collate(samples[start : start + size]) for start in range(0, len(samples), size)]
        weights = [task.weight(batch) for batch in batches]
        with self._room.limited():
            mean = torch.zeros((), device=hardware.device)
            for batch, weight in zip(batches, weights, strict=True):
                if weight:
                    with hardware.computing(batch) as on_device:
                        loss = task.loss(self._model, on_device).float() * (weight / sum(weights))
                    (loss * hardware.loss_scale).backward()
                    mean += loss.detach()
        return Learnt(float(mean), sum(weights))

    def _settle_scale(self, learnt: Learnt) -> bool:
        """Undoes the loss scale. False if the batch is to be computed again, with a lower one."""
        hardware = self._hardware
        if hardware.scales_loss and math.isfinite(learnt.loss):
            gradients = [p.grad.div_(hardware.loss_scale) for p in self._model.parameters() if p.grad is not None]
            if not all_finite(gradients):
                return not hardware.lower_scale()
            hardware.count_good_batch()
        return True

    def _make_room(self, failed_size: int, waiting: bool) -> bool:
        """Whether it can only wait."""
        self._model.zero_grad()
        self._room.release()
        self._room.look()
        if failed_size > 1 and not self._task.group_size:
            self._resize((failed_size + 1) // 2, "is out of memory")
            return False
        if not self._room.crowded:
            least = f"a pass of {failed_size} samples, which cannot be split" if failed_size > 1 else "one sample"
            raise UsageError(f"{self._hardware.device} has too little memory for {least}: {SAVINGS}")
        if not waiting:
            text = f"Waiting for other programs to leave room on {self._hardware.device}; or {SAVINGS}"
            self._tell("paused", text, warning=True)
        self._shrunk_under = min(self._shrunk_under, self._room.allowance)
        return True

    def _resize(self, size: int, cause: str) -> None:
        self._pass_size, self._shrunk_under = size, self._room.allowance if size < self.size else math.inf
        text = f"{self._hardware.device} {cause}, so a pass now takes {size} of a batch's samples"
        self._tell("batch_resized", text, warning=size < self.size, size=size)
