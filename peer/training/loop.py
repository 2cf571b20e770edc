"""The training peer."""

import time
import zlib

import torch

from potluck.peer.errors import PotluckError
from potluck.peer.optimizer import algorithms
from potluck.peer.optimizer.collaborative import CollaborativeOptimizer
from potluck.peer.optimizer.membership import Membership
from potluck.peer.optimizer.reports import StepReport
from potluck.peer.storage.events import Events
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.lifecycle import Lifecycle
from potluck.peer.training.plan import Plan
from potluck.peer.training.stopping import Stop
from potluck.peer.training.task import Task


def train(plan: Plan, membership: Membership, stop: Stop) -> None:
    hardware = Hardware(plan.trainer_args)
    task = Task.prepare(plan, membership)
    args, model = task.args, task.model.to(hardware.device).train()
    if args.do_train:
        task.samples(0, held_out=False)  # tokenized before there is a swarm to keep waiting
    lifecycle = Lifecycle(task, hardware)
    lifecycle.before_founding()
    optimizer = CollaborativeOptimizer(
        model,
        algorithms.from_settings(args, model),
        update_args=task.update_args,
        on_step=Summary(membership.events, args.logging_steps).add,
        membership=membership,
    )
    torch.manual_seed(zlib.crc32(f"{membership.key.peer_id} {optimizer.global_step}".encode()))  # its own dropout
    try:
        lifecycle.arrive(optimizer.participation)
        while (
            args.do_train and not optimizer.finished and optimizer.global_step < args.max_steps and not stop.requested
        ):
            _train_on_batch(task, optimizer, hardware)
            lifecycle.export_if_due(optimizer.participation)
    except torch.OutOfMemoryError:
        size = args.per_device_train_batch_size
        raise PotluckError(
            f"{hardware.device} is out of memory: set per_device_train_batch_size below {size}"
        ) from None
    finally:
        stop.hold_off()
        lifecycle.leave(optimizer.participation)


def _train_on_batch(task: Task, optimizer: CollaborativeOptimizer, hardware: Hardware) -> None:
    args, size = task.args, task.args.per_device_train_batch_size
    samples = task.samples(optimizer.global_step + 1, held_out=False)
    indices = samples.at(optimizer.take_samples(size * args.gradient_accumulation_steps), args.seed)
    batches = [
        samples.batch(indices[start : start + size], args.pad_to_multiple_of) for start in range(0, len(indices), size)
    ]
    tokens = sum(batch.scored_tokens for batch in batches)
    mean_loss = torch.zeros((), device=hardware.device)
    for batch in batches:
        loss = hardware.loss(task.model, batch) * (batch.scored_tokens / tokens)
        hardware.backward(loss)
        mean_loss += loss.detach()
    hardware.unscale(task.model)
    optimizer.step(batch_size=len(indices), weight=tokens, loss=mean_loss)


class Summary:
    """Loss and speed over each `logging_steps` steps, which are steadier than one step's."""

    def __init__(self, events: Events, every: int) -> None:
        self._events, self._every = events, every
        self._begin()

    def _begin(self) -> None:
        self._began, self._samples, self._own_samples, self._loss_sum = time.monotonic(), 0, 0, 0.0

    def add(self, report: StepReport) -> None:
        self._samples += report.samples
        self._own_samples += report.own_samples
        self._loss_sum += (report.loss or 0.0) * report.samples
        if report.step % self._every == 0:
            loss, speed = self._loss_sum / self._samples, self._samples / (time.monotonic() - self._began)
            own = self._own_samples / self._samples
            text = f"Up to step {report.step}: mean loss {loss:.4f}, {speed:.1f} samples/s, {own:.0%} of them here"
            self._events.emit("summary", text, step=report.step, loss=loss, samples_per_second=speed, own_share=own)
            self._begin()
