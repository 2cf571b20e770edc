"""The training peer."""

import functools
import time
import zlib
from typing import Any

import torch

from potluck.peer.config.arguments import NEVER, USUAL_BATCH
from potluck.peer.devices.hardware import Hardware
from potluck.peer.errors import UsageError
from potluck.peer.optim import algorithms
from potluck.peer.optim.collaborative import CollaborativeOptimizer
from potluck.peer.optim.modes import book_count
from potluck.peer.optim.replica import Replica
from potluck.peer.optim.session import Session
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.launcher import Place
from potluck.peer.runtime.signals import Stop
from potluck.peer.telemetry.events import Events
from potluck.peer.telemetry.step_log import StepReport
from potluck.peer.training import defaults, ranks
from potluck.peer.training.accumulation import passes_for_muon
from potluck.peer.training.forward_backward import SAVINGS, DeviceGroup, ForwardBackward, prepare
from potluck.peer.training.lifecycle import Lifecycle
from potluck.peer.training.loader import Loader
from potluck.peer.training.peer_config import PeerConfig
from potluck.peer.training.workload import LATEST, Workload
from potluck.peer.training.xla import XlaDevices

# With auto, a step holds at least this many batches from each trainer: few would overshoot it, or make few local steps.
_FEWEST_BATCHES = {"gradients": 4, "local": 60}
_SMALLEST_LOCAL_BATCH = 2  # with single samples, a classifier was worse after fine-tuning than before
_PROBED_SAMPLES = 256


def train(peer_config: PeerConfig, bootstrap: Bootstrap, place: Place, stop: Stop) -> None:
    hardware = (
        ranks.hardware_of(peer_config.trainer_args, place) if place.size > 1 else Hardware(peer_config.trainer_args)
    )
    hardware.announce(bootstrap.events)
    try:
        _train(Workload.prepare(peer_config, bootstrap), hardware, place, stop)
    except torch.OutOfMemoryError:
        raise UsageError(f"{hardware.device} has too little memory for this model: {SAVINGS}") from None


def _train(workload: Workload, hardware: Hardware, place: Place, stop: Stop) -> None:
    args, bootstrap = workload.args, workload.bootstrap
    model = prepare(workload.take_model(), workload.factory.task, hardware)
    forward_backward = ForwardBackward(workload.factory.task, model, hardware, bootstrap.events.emit)
    device_group, batch_size = _device_group(workload, model, forward_backward, hardware, place)
    lifecycle = Lifecycle(workload, model, hardware, runnable=lambda: model)
    lifecycle.before_founding()
    summary = Summary(workload)
    optimizer = CollaborativeOptimizer(
        model,
        algorithms.from_settings(args, model, workload.factory.task.learning_rate, bootstrap.run),
        update_args=workload.update_args,
        on_step=summary.add,
        frozen=workload.factory.frozen_name,
        bootstrap=bootstrap,
    )
    torch.manual_seed(zlib.crc32(f"{bootstrap.key.peer_id} {optimizer.global_step}".encode()))  # its own dropout
    loader, session = Loader(workload, optimizer), optimizer.session
    if device_group is forward_backward:
        forward_backward.pause = functools.partial(_follow_run, session)
    summary.replica = session.replica
    forward_backward.offload = optimizer.offload
    session.replica.mode.lane.memory_share = args.gpu_memory_threshold
    try:
        lifecycle.arrive(session)
        while args.do_train and not (optimizer.finished or optimizer.global_step >= args.max_steps or stop.requested):
            samples = loader.take(batch_size)
            result = device_group.compute(samples, optimizer.global_step, _version_of_weights(optimizer))
            optimizer.step(batch_size=len(samples), weight=result.weight, loss=result.loss, grad_norm=result.grad_norm)
            lifecycle.after_step(session)
    finally:
        stop.hold_off()
        lifecycle.leave(session)


def _device_group(
    workload: Workload, model: Any, forward_backward: ForwardBackward, hardware: Hardware, place: Place
) -> tuple[DeviceGroup, int]:
    """With the samples in one batch of all its devices."""
    args, events, rules = workload.args, workload.bootstrap.events, workload.bootstrap.collab_args
    task, asked = workload.factory.task, args.gradient_accumulation_steps
    passes = 1 if asked == "auto" else asked
    device_group: DeviceGroup = forward_backward
    if args.do_train:
        first = workload.samples(LATEST).first(_PROBED_SAMPLES)  # tokenized before there is a swarm to keep waiting
        devices = args.num_tpus or place.size
        # Steps that the leader sizes hold several batches whatever their size, so the run's length sets the limit.
        usual = min(defaults.usual_batch(args.total_samples, rules), USUAL_BATCH) if args.total_samples else USUAL_BATCH
        most = rules.batch_or(usual) // (_FEWEST_BATCHES[rules.sync] * rules.min_trainers * devices)
        most = max(most, _SMALLEST_LOCAL_BATCH) if rules.target_batch_size == "auto" else most
        if args.num_tpus:
            device_group = XlaDevices(task, model)
        elif args.per_device_train_batch_size == "auto" and not task.group_size:
            forward_backward.find_size(first, max(most // passes, 1), book_count(rules))
            events.emit(
                "batch_size", f"per_device_train_batch_size is {forward_backward.size} here", size=forward_backward.size
            )
        if asked == "auto" and rules.sync == "local" and args.optim == "muon":
            wanted = passes_for_muon(task, model, first, forward_backward.size * devices)
            passes = _accumulation(wanted, max(most // forward_backward.size, 1), events)
        if args.torch_compile:
            events.say("Compiling the model")
            forward_backward.warm_up(first)
    if place.size > 1:
        device_group = ranks.Ranks(workload.factory, workload.corpus(LATEST), model, hardware, forward_backward)
    return device_group, forward_backward.size * passes * device_group.devices


def _accumulation(wanted: int, most: int, events: Events) -> int:
    passes = min(wanted, most)
    why = "so that Muon's step costs little beside a batch"
    if passes < wanted:
        why = f"to leave enough local steps in a round; Muon's step would cost little beside {wanted}"
    if wanted > 1:
        events.emit("accumulation", f"gradient_accumulation_steps is {passes} here, {why}", passes=passes)
    return passes


def _follow_run(session: Session, seconds: float) -> bool:
    session.wait_for_step(NEVER, seconds)
    return not session.engine.ended


def _version_of_weights(optimizer: CollaborativeOptimizer) -> object:
    replica = optimizer.session.replica
    return replica.weights if replica.mode.changes_model else object()  # a local step follows every batch


class Summary:
    """Loss and speed over each `logging_steps` steps, which are steadier than one step's."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._events = workload.bootstrap.events
        self.replica: Replica | None = None  # once the peer has caught up
        self._begin()

    def _begin(self) -> None:
        self._began = time.monotonic()
        self._samples = 0
        self._own_samples = 0
        self._loss_sum = 0.0

    def add(self, report: StepReport) -> None:
        self._samples += report.samples
        self._own_samples += report.own_samples
        self._loss_sum += (report.loss or 0.0) * report.samples
        if self.replica and self._workload.schedule.logging_steps.ends_with(report.step, self.replica.history):
            loss, speed = self._loss_sum / self._samples, self._samples / (time.monotonic() - self._began)
            own = self._own_samples / self._samples
            text = f"Up to step {report.step}: mean loss {loss:.4f}, {speed:.1f} samples/s, {own:.0%} of them here"
            self._events.emit("summary", text, step=report.step, loss=loss, samples_per_second=speed, own_share=own)
            self._begin()
