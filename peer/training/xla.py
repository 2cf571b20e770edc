"""Computing on XLA devices, such as TPUs. The peer's own model stays on the host, and each device has a copy."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from potluck.peer.devices.hardware import Hardware
from potluck.peer.errors import UsageError
from potluck.peer.optim.tensors import trainable_in
from potluck.peer.tasks.base import Sample, Task
from potluck.peer.training.forward_backward import BatchResult
from potluck.peer.training.router_loss import training_loss


def _copy_on(device: torch.device, model: nn.Module) -> nn.Module:
    """Moving a model to XLA would untie its tied weights."""
    moved: dict[int, Any] = {id(p): nn.Parameter(p.detach().to(device), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, moved | {id(buffer): buffer.to(device) for buffer in model.buffers()})


class XlaDevices:
    """Splits each batch among XLA devices, and leaves their mean gradients on the peer's model, on the host."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        args = task.args
        try:
            import torch_xla
        except ImportError as error:
            raise UsageError(f"num_tpus needs torch_xla ({error}): install Potluck with its extra, tpu") from None
        if args.per_device_train_batch_size == "auto" or args.gradient_checkpointing:
            raise UsageError("num_tpus needs a number as per_device_train_batch_size, and gradient_checkpointing false")
        if len(devices := torch_xla.devices()) < args.num_tpus:
            raise UsageError(f"num_tpus is {args.num_tpus}, but XLA has {len(devices)} devices here")
        self.devices = args.num_tpus
        self._xla, self._model = torch_xla, model
        self._version = object()
        self._size: int = task.group_size or args.per_device_train_batch_size
        self._task = copy.copy(task)
        self._task.args = args.changed(pad_to_multiple_of=args.seq_length)  # XLA compiles anew for each shape
        self._copies = [(Hardware(args, device), _copy_on(device, model)) for device in devices[: args.num_tpus]]

    def compute(self, samples: Sequence[Sample], step: int, version: object) -> BatchResult:
        task = self._task
        size = self._size
        self._task.step = step
        if version != self._version:
            self._version = version
            self._refresh()
        batches = [task.collate(samples[start : start + size]) for start in range(0, len(samples), size)]
        weights = [task.weight(batch) for batch in batches]
        losses = []
        for number, (batch, weight) in enumerate(zip(batches, weights, strict=True)):
            hardware, model = self._copies[number % self.devices]
            if weight:
                with hardware.computing(batch) as on_device:
                    loss = training_loss(task, model, on_device)
                share = torch.tensor(weight / sum(weights)).to(hardware.device)  # data, and no constant to compile
                loss = loss * share
                loss.backward()
                losses.append(loss.detach())
                with self._xla.device(hardware.device.index):
                    self._xla.sync()  # starts the work, and returns
        self._collect()
        return BatchResult(sum(float(loss) for loss in losses), sum(weights))

    @torch.no_grad()
    def _refresh(self) -> None:
        for _, model in self._copies:
            ours, theirs = ([*trainable_in(each).values(), *each.buffers()] for each in (self._model, model))
            for own, copied in zip(ours, theirs, strict=True):
                copied.copy_(own)

    @torch.no_grad()
    def _collect(self) -> None:
        everyone = (self._model, *(model for _, model in self._copies))
        for own, *copies in zip(*(trainable_in(model).values() for model in everyone), strict=True):
            gradients = [copied.grad.cpu() for copied in copies if copied.grad is not None]
            own.grad = torch.stack(gradients).sum(0) if gradients else None
            for copied in copies:
                copied.grad = None
        for own_buffer, first in zip(self._model.buffers(), self._copies[0][1].buffers(), strict=True):
            own_buffer.copy_(first)
