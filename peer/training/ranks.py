"""Several processes under torchrun or accelerate launch, as one peer. The first is the peer; the others compute."""

import contextlib
import datetime
import os
import signal
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.data.corpus import Corpus
from potluck.peer.devices.hardware import Hardware
from potluck.peer.devices.selection import pick_device
from potluck.peer.errors import PotluckError, UsageError, one_line
from potluck.peer.models.factory import ModelFactory
from potluck.peer.optim.tensors import shared_tensors, trainable_in
from potluck.peer.runtime.launcher import Place
from potluck.peer.tasks.base import Sample
from potluck.peer.tasks.datasets import open_dataset
from potluck.peer.telemetry.console import logger
from potluck.peer.training.forward_backward import BatchResult, ForwardBackward, prepare
from potluck.peer.training.samples import study

_TIMEOUT = datetime.timedelta(days=365)  # the peer may wait for its swarm for any time


def hardware_of(args: HFTrainerArguments, place: Place) -> Hardware:
    device = pick_device(args.device)
    if device.type == "cuda" and device.index is None:
        if place.size > (count := torch.cuda.device_count()):
            raise UsageError(f"there are {place.size} processes but {count} GPUs: start one for each")
        device = torch.device("cuda", place.rank)
    return Hardware(args, device)


class _Group:
    """Objects go by gloo. So do tensors, unless each process has a GPU of its own."""

    def __init__(self, args: HFTrainerArguments, hardware: Hardware) -> None:
        dist.init_process_group("gloo", timeout=_TIMEOUT)
        own_gpus = hardware.device.type == "cuda" and ":" not in args.device
        self._tensors = dist.new_group(backend="nccl") if own_gpus else None

    def tell(self, order: Any = None) -> Any:
        """From the peer to all."""
        box = [order]
        dist.broadcast_object_list(box)
        return box[0]

    def hear_all(self, own: Any) -> list[Any]:
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        return everyone

    def compute(
        self, forward_backward: ForwardBackward, model: Any, samples: Sequence[Sample], step: int, refresh: bool
    ) -> BatchResult:
        """Every process calls this at once."""
        trained = trainable_in(model).values()
        if refresh:
            shared = [tensor.data for tensor in shared_tensors(model).values()]
            for work in [dist.broadcast(tensor, 0, self._tensors, async_op=True) for tensor in shared]:
                work.wait()
        try:
            own = forward_backward.compute(samples[dist.get_rank() :: dist.get_world_size()], step)
            reports = self.hear_all((own, [parameter.grad is not None for parameter in trained]))
        except PotluckError as error:
            reports = self.hear_all(error)
        if failure := next((report for report in reports if isinstance(report, PotluckError)), None):
            raise failure
        weight = sum(result.weight for result, _ in reports)
        works = []
        for parameter, *touched in zip(trained, *(touched for _, touched in reports), strict=True):
            if any(touched):
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                parameter.grad = gradient.mul_(own.weight / weight)
                works.append(dist.all_reduce(parameter.grad, group=self._tensors, async_op=True))
        for work in works:
            work.wait()
        return BatchResult(sum(result.loss * result.weight for result, _ in reports) / max(weight, 1), weight)


class Ranks:
    """Splits each batch among the processes of one launcher, and leaves their mean gradients on the peer's model."""

    def __init__(
        self,
        factory: ModelFactory,
        corpus: Corpus | None,
        model: Any,
        hardware: Hardware,
        forward_backward: ForwardBackward,
    ) -> None:
        self._model, self._forward_backward = model, forward_backward
        self._version = object()
        with _noticing_loss():
            self._group = _Group(factory.args, hardware)
            self.devices = dist.get_world_size()
            self._group.tell((factory.packed(per_device_train_batch_size=forward_backward.size), corpus))
            self._group.hear_all(None)  # they have their models

    def compute(self, samples: Sequence[Sample], step: int, version: object) -> BatchResult:
        refresh = version != self._version
        self._version = version
        with _noticing_loss():
            self._group.tell((samples, step, refresh))
            return self._group.compute(self._forward_backward, self._model, samples, step, refresh)


def _is_loss(error: RuntimeError) -> bool:
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()


@contextlib.contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _is_loss(error):
            raise
        raise PotluckError(f"another process of this peer has ended: {one_line(error)}") from error


def assist(args: HFTrainerArguments, place: Place) -> None:
    """The life of a process other than the first. It ends when that one does, however it does."""
    hardware = hardware_of(args, place)
    group = _Group(args, hardware)
    for number in (signal.SIGINT, signal.SIGTERM):  # the peer gets them too, and must not find us gone
        signal.signal(number, signal.SIG_IGN)

    def tell(_: str, text: str, **__: object) -> None:
        logger.warning("%s", text)

    try:
        packed, corpus = group.tell()
        factory: ModelFactory = packed.unpacked()
        if corpus and factory.task.reads_whole_corpus:
            study(factory.task, open_dataset(corpus, factory.args, factory.cache))
        model = prepare(factory.model(), factory.task, hardware)
        forward_backward = ForwardBackward(factory.task, model, hardware, tell)
        torch.manual_seed(int.from_bytes(os.urandom(4)))  # its own dropout
        group.hear_all(None)
        while True:
            samples, step, refresh = group.tell()
            with contextlib.suppress(PotluckError):  # the peer reports it
                group.compute(forward_backward, model, samples, step, refresh)
    except RuntimeError as error:
        if not _is_loss(error):
            raise
