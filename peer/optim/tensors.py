"""A model's tensors as a run sees them: trainable ones in one flat vector, buffers, and a hash of the frozen ones."""

import bisect
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from potluck.peer.compression.merging import Shares
from potluck.peer.compression.scheme import Extras, offsets_of
from potluck.peer.errors import UsageError
from potluck.peer.optim.device import HOST, on_device_or_host
from potluck.peer.optim.flat import bytes_of, spec_of
from potluck.peer.protocol.manifest import ModelSpec


def _raw(tensor: Tensor) -> memoryview:
    return bytes_of(tensor).cpu().numpy().data


def all_finite(tensors: Iterable[Tensor]) -> bool:
    listed = list(tensors)
    device = next((tensor.device for tensor in listed if not tensor.is_cpu), HOST)
    return on_device_or_host(device, lambda where: _all_finite(t.cpu() if where == HOST else t for t in listed))


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            by_device.setdefault(tensor.device, []).extend(values.aminmax())  # either is NaN if any value is
    return all(torch.stack([end.float() for end in ends]).isfinite().all() for ends in by_device.values())


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    """It is not finite if any gradient is not."""
    return torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients]).float()


def loss_and_norm(loss: Tensor | float | None, gradients: Sequence[Tensor]) -> tuple[float | None, float]:
    """Both as numbers, for one wait on the device."""
    norm = total_norm(gradients)
    if not isinstance(loss, Tensor) or loss.device != norm.device:
        return None if loss is None else float(loss), float(norm)
    both = torch.stack([loss.detach().reshape(()).float(), norm]).tolist()
    return both[0], both[1]


def trainable_in(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict().keys()  # the other buffers are caches, which each model derives for itself
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def shared_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**trainable_in(model), **_saved_buffers(model)}


class ModelTensors:
    """The parameters and buffers of a model that the run shares, in the order of its manifest."""

    def __init__(
        self, spec: ModelSpec, parameters: list[nn.Parameter], live_buffers: Callable[[], list[Tensor]]
    ) -> None:
        self.spec = spec
        self.parameters = parameters
        self.live_buffers = live_buffers
        self.shared_buffers = [buffer.detach().to("cpu", copy=True) for buffer in live_buffers()]
        self.offsets = offsets_of(spec)

    @classmethod
    def of(cls, model: nn.Module, frozen_name: str | None = None) -> Self:
        trainable = trainable_in(model)
        if not sum(parameter.numel() for parameter in trainable.values()):
            raise UsageError("the model has no trainable parameters")
        for name, parameter in trainable.items():
            if parameter.dtype != torch.float32:
                raise UsageError(f"{name} is {parameter.dtype}: keep trainable weights in float32, and use autocast")
        frozen = hashlib.sha256((frozen_name or "").encode())
        for name, parameter in model.named_parameters():
            if not (parameter.requires_grad or frozen_name):
                frozen.update(name.encode())
                frozen.update(_raw(parameter))
        spec = ModelSpec(
            tuple(spec_of(*item) for item in trainable.items()),
            tuple(spec_of(*item) for item in _saved_buffers(model).items()),
            frozen.hexdigest(),
        )
        # Looked up afresh each time, since a module may rebind its buffers.
        return cls(spec, list(trainable.values()), lambda: [model.get_buffer(buffer.name) for buffer in spec.buffers])

    def views(self, vector: Tensor, indices: range | None = None) -> Iterator[Tensor]:
        """The parameters' places in the flat vector, or in the stretch of it that holds those of `indices`."""
        indices = indices or range(len(self.parameters))
        for index in indices:
            start, parameter = self.offsets[index] - self.offsets[indices.start], self.parameters[index]
            yield vector[start : start + parameter.numel()].view(parameter.shape)

    def within(self, place: slice) -> range:
        """The parameters that reach into a stretch of the flat vector."""
        return range(bisect.bisect(self.offsets, place.start) - 1, bisect.bisect_left(self.offsets, place.stop))

    def reset_buffers(self, values: Sequence[Tensor] | None = None) -> None:
        for live, value in zip(self.live_buffers(), values or self.shared_buffers, strict=True):
            live.copy_(value)

    def changed_buffers(self, since: Sequence[Tensor]) -> dict[int, bytes]:
        changed = {}
        for index, (live, before) in enumerate(zip(self.live_buffers(), since, strict=True)):
            value = live.detach().to("cpu", copy=True)
            if value.shape != before.shape:
                raise UsageError(
                    f"the buffer {self.spec.buffers[index].name} changed its shape, so it cannot be shared"
                )
            if not torch.equal(value, before) and all_finite([value]):
                changed[index] = bytes(_raw(value.double() if value.is_floating_point() else value.long()))
        return changed

    def merge_buffers(self, extras: Sequence[Extras], shares: Shares) -> None:
        """Floats are averaged over the peers that changed them; a counter or a flag is the heaviest peer's."""
        merged = list(self.shared_buffers)
        for index, old in enumerate(merged):
            sent = [(w, e.buffers[index]) for e, w in zip(extras, shares, strict=True) if index in e.buffers and w]
            if not sent:
                continue
            if old.is_floating_point():
                total, weight = np.zeros(old.numel()), 0.0
                for share, data in sent:
                    total += np.frombuffer(data, "<f8") * share
                    weight += share
                value = torch.from_numpy(total / weight)
            else:
                value = torch.from_numpy(np.frombuffer(max(sent)[1], "<i8").copy())
            merged[index] = value.to(old.dtype).view(old.shape)
        self.shared_buffers = merged

    def named(self, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
        return {spec.name: tensor for spec, tensor in zip(self.spec.parameters, parameters, strict=True)}

    def named_buffers(self) -> dict[str, Tensor]:
        return {spec.name: tensor for spec, tensor in zip(self.spec.buffers, self.shared_buffers, strict=True)}


def check_same_model(mine: ModelSpec, runs: ModelSpec) -> None:
    for kind, ours, theirs in (("parameter", mine.parameters, runs.parameters), ("buffer", mine.buffers, runs.buffers)):
        for here, there in zip(ours, theirs, strict=False):
            if here != there:
                raise UsageError(
                    f"the model differs from the run's: its {kind} is {here.name} {list(here.shape)} "
                    f"where the run has {there.name} {list(there.shape)}"
                )
        if len(ours) != len(theirs):
            raise UsageError(
                f"the model differs from the run's: it shares {len(ours)} {kind}s, and the run {len(theirs)}"
            )
    if mine.frozen != runs.frozen:
        raise UsageError("the model's frozen weights differ from the run's: load the same ones as its founder")
