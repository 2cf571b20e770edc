"""The gradients of a batch on one device, in passes that fit."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from potluck.peer.devices.hardware import Hardware
from potluck.peer.devices.memory_budget import MemoryBudget
from potluck.peer.devices.precision import LossScale
from potluck.peer.errors import UsageError, is_out_of_memory
from potluck.peer.models import loading
from potluck.peer.optim.modes import OPTIMIZER_COPIES
from potluck.peer.optim.tensors import total_norm
from potluck.peer.tasks.base import Sample, Task
from potluck.peer.training import compiling
from potluck.peer.training.router_loss import training_loss

_PAUSE_SECONDS = 2
_GROWTH = 1.25  # of the allowance, after which larger passes are tried again
_MOST_OFFLOADS = 4  # in a batch
_MOST_SCALES = 40  # to try on a batch, each half the last
_MOST_OVERFLOWS = 3  # batches in a row that only float32 could compute, after which auto stays with it
SAVINGS = "try --bf16, --gradient_checkpointing or a higher --gpu_memory_threshold"


@dataclass(frozen=True)
class BatchResult:
    loss: float  # this and the gradients are means over the weight
    weight: int
    grad_norm: float | None = None  # of all the gradients together, if it has been measured

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm or 0.0)


class DeviceGroup(Protocol):
    """The devices of one peer."""

    devices: int

    def compute(self, samples: Sequence[Sample], step: int, version: object) -> BatchResult:
        """Leaves the gradients on the peer's model, whose weights have changed if `version` has."""


def prepare(model: Any, task: Task, hardware: Hardware) -> Any:
    if task.args.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UsageError(f"gradient_checkpointing: transformers has none for {model.config.model_type} models")
        model.activation_checkpointing_enable({"use_reentrant": False})
    model.to(hardware.device).train()
    if task.args.use_kernels:
        loading.take_hub_kernels(model, task)
    if task.args.torch_compile:
        compiling.compile_in_place(model, task)
    return model


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return True


class ForwardBackward:
    """Computes the loss and the gradients of a batch on one device, in as many passes as its memory needs.

    Each pass is weighted by what it scores, so the gradients are those of the whole batch's mean loss. In float16 it
    scales the loss (Micikevicius et al., 2018), and computes a batch that overflows again instead of dropping it.
    Otherwise it waits for the device once in each batch.
    """

    devices = 1

    def __init__(self, task: Task, model: Any, hardware: Hardware, tell: Callable[..., None]) -> None:
        self._task, self._model, self._hardware, self._tell = task, model, hardware, tell
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._budget = MemoryBudget.of(hardware.device, task.args.gpu_memory_threshold)
        self.scale = LossScale(hardware.device, self._trained) if hardware.precision == torch.float16 else None
        size = task.group_size or task.args.per_device_train_batch_size
        self.size = self._pass_size = 1 if size == "auto" else size
        self._batches = 0
        self._shrunk_under = math.inf
        self._overflows, self._has_overflowed = 0, False
        self.pause: Callable[[float], bool] = _sleep  # for so many seconds. False if the batch is no longer wanted
        self.offload: Callable[[], bool] = lambda: False  # moves something off the device. False if nothing is left

    def find_size(self, samples: Sequence[Sample], most: int, copies: float) -> None:
        """The largest that fits, of 1, 2, 4 and so on up to `most`, were all samples as long as the longest here.

        It leaves room for the optimizer's state, and if they can fit at all for `copies` more of the trainable weights.
        """
        longest = max(samples, key=lambda sample: sum(v.numel() for v in self._task.collate([sample]).values()))
        weights = sum(parameter.nbytes for parameter in self._trained)
        size = 1
        with self._rehearsing(), compiling.eagerly(self._task):
            while size <= most:
                self._pass_size = size
                try:  # on top of the last one's gradients, as all but the first pass of a batch are
                    used = self._budget.used_by(lambda: self._passes([longest] * self._pass_size))
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    break
                spare = self._budget.spare() - OPTIMIZER_COPIES * weights
                if size == 1 and self._budget.is_own_memory and used > spare - copies * weights:
                    copies = 0  # they will be kept on the host
                self.size, size = size, 2 * size
                if 2 * used > spare - copies * weights:
                    break
        self._pass_size = self.size

    def warm_up(self, samples: Sequence[Sample]) -> None:
        """Computes one pass and forgets it, so that compiling is over before there is a swarm to keep waiting."""
        with self._rehearsing():
            self.compute([samples[number % len(samples)] for number in range(self.size)])

    @contextlib.contextmanager
    def _rehearsing(self) -> Iterator[None]:
        buffers = [buffer.clone() for buffer in self._model.buffers()]
        yield
        self._clear_gradients()
        for buffer, before in zip(self._model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        self._budget.release()
        self._budget.forget_peak()

    def compute(self, samples: Sequence[Sample], step: int = 0, version: object = None) -> BatchResult:
        self._task.step = step
        self._batches = self._batches + 1
        if self._batches % self._task.args.gpu_check_interval == 0:
            self._budget.look()
            if self._budget.allowance > _GROWTH * self._shrunk_under:
                self._resize(self.size, "has room again")
        waiting, offloads = False, 0
        while True:
            try:
                return self._scaled(samples, self.scale) if self.scale else self._unscaled(samples)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            failed_size = min(self._pass_size, len(samples))
            self._clear_gradients()  # here, once the error has let go of the pass
            self._budget.release()
            self._budget.look()
            if failed_size > 1 and not self._task.group_size:
                self._resize((failed_size + 1) // 2, "is out of memory")
            elif offloads < _MOST_OFFLOADS and self.offload():
                offloads += 1
                self._budget.release()
                if self._pass_size < self.size:
                    self._resize(self.size, "has room again")
            else:
                self._check_worth_waiting(failed_size, told=waiting)
                waiting = True
                if not self.pause(_PAUSE_SECONDS):
                    return BatchResult(0.0, 0, 0.0)
                self._budget.look()

    def _unscaled(self, samples: Sequence[Sample], precision: torch.dtype | None = None) -> BatchResult:
        self._clear_gradients()
        mean, weight = self._passes(samples, precision)
        loss, norm = torch.stack([mean, self._norm()]).tolist()
        return BatchResult(loss, weight, norm)

    def _scaled(self, samples: Sequence[Sample], scale: LossScale) -> BatchResult:
        """In float16, at the highest scale that holds the gradients."""
        values = []
        for _ in range(_MOST_SCALES):
            self._clear_gradients()
            mean, weight = self._passes(samples, scale=scale)
            loss, norm, value = torch.stack([mean, self._norm(), scale.value]).tolist()
            values.append(value)
            if not scale.unscale(loss, norm, value):
                break
        if (result := BatchResult(loss, weight, norm / value)).finite:
            self._overflows = 0
        elif (result := self._unscaled(samples, torch.float32)).finite:
            self._count_overflow()
        else:  # float16 was not at fault, and a scale takes thousands of batches to climb back
            scale.scaler.update(values[0])
        return result

    def _count_overflow(self) -> None:
        """Models that were trained in bfloat16 can have activations beyond float16's range, which no scale mends."""
        hardware = self._hardware
        self._overflows = self._overflows + 1
        if self._overflows >= _MOST_OVERFLOWS and hardware.may_change_precision:
            hardware.precision, self.scale = torch.float32, None
            text = f"This model's values are too large for fp16. Now computing on {hardware}"
            self._tell("device", text, warning=True, **hardware.facts)
        elif not self._has_overflowed:
            text = "A batch was too large for fp16, so it was computed again in float32, as any other such will be"
            self._tell("overflow", text, warning=True)
        self._has_overflowed = True

    def _passes(
        self, samples: Sequence[Sample], precision: torch.dtype | None = None, scale: LossScale | None = None
    ) -> tuple[Tensor, int]:
        """Adds to the gradients, and gives the mean loss and its weight. Nothing here waits for the device."""
        task, hardware, size = self._task, self._hardware, self._pass_size
        batches = [task.collate(samples[start : start + size]) for start in range(0, len(samples), size)]
        weights = [task.weight(batch) for batch in batches]
        total = sum(weights)
        with self._budget.limited(), compiling.explaining_failures():
            mean = torch.zeros((), device=hardware.device)
            for batch, weight in zip(batches, weights, strict=True):
                if weight:
                    with hardware.computing(batch, precision) as on_device:
                        loss = training_loss(task, self._model, on_device) * (weight / total)
                    (scale.scaler.scale(loss) if scale else loss).backward()
                    mean += loss.detach()
        return mean, total

    def _norm(self) -> Tensor:
        gradients = [parameter.grad for parameter in self._trained if parameter.grad is not None]
        return total_norm(gradients) if gradients else torch.zeros((), device=self._hardware.device)

    def _clear_gradients(self) -> None:
        for parameter in self._trained:  # the device is idle meanwhile, and zero_grad walks every module
            parameter.grad = None

    def _check_worth_waiting(self, failed_size: int, *, told: bool) -> None:
        if not self._budget.crowded:
            least = f"a pass of {failed_size} samples, which cannot be split" if failed_size > 1 else "one sample"
            raise UsageError(f"{self._hardware.device} has too little memory for {least}: {SAVINGS}")
        if not told:
            text = f"Waiting for other programs to leave room on {self._hardware.device}; or {SAVINGS}"
            self._tell("paused", text, warning=True)
        self._shrunk_under = min(self._shrunk_under, self._budget.allowance)

    def _resize(self, size: int, cause: str) -> None:
        self._pass_size = size
        self._shrunk_under = self._budget.allowance if size < self.size else math.inf
        text = f"{self._hardware.device} {cause}, so a pass now takes {size} of a batch's samples"
        self._tell("batch_resized", text, warning=size < self.size, size=size)
