"""A model's tensors as a run sees them: trainable ones in one flat vector, buffers, and a hash of the frozen ones."""

import bisect
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from potluck.peer.codecs.base import Vector
from potluck.peer.codecs.scheme import Extras, offsets_of
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.manifest import ModelSpec, TensorSpec
from potluck.peer.protocol.messages import SKETCH_SIZE, Fingerprint


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().view(-1)


def _raw(tensor: Tensor) -> memoryview:
    return _flat(tensor).view(torch.uint8).numpy().data


def all_finite(tensors: Iterable[Tensor]) -> bool:
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            by_device.setdefault(tensor.device, []).extend(values.aminmax())  # either is NaN if any value is
    return all(torch.stack([end.float() for end in ends]).isfinite().all() for ends in by_device.values())


def fingerprint(parameters: Iterable[Tensor], buffers: Iterable[Tensor]) -> Fingerprint | None:
    """None if a parameter is not finite."""
    sha, sketch, squares = hashlib.sha256(), np.zeros(SKETCH_SIZE), 0.0
    with np.errstate(all="ignore"):
        for parameter in parameters:
            flat = _flat(parameter)
            values = flat.numpy()
            sha.update(values.data)
            even = len(values) - len(values) % SKETCH_SIZE
            sketch += values[:even].reshape(SKETCH_SIZE, -1).sum(axis=1, dtype=np.float64)
            sketch[: len(values) - even] += values[even:]
            squares += float(torch.linalg.vector_norm(flat)) ** 2
    for buffer in buffers:
        sha.update(_raw(buffer))
    return Fingerprint(sha.hexdigest(), tuple(sketch.tolist()), math.sqrt(squares)) if math.isfinite(squares) else None


def trainable_in(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict().keys()  # the other buffers are caches, which each model derives for itself
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def shared_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**trainable_in(model), **_saved_buffers(model)}


class ModelTensors:
    def __init__(
        self, spec: ModelSpec, parameters: list[nn.Parameter], live_buffers: Callable[[], list[Tensor]]
    ) -> None:
        self.spec, self.parameters, self.live_buffers = spec, parameters, live_buffers
        self.shared_buffers = [buffer.detach().to("cpu", copy=True) for buffer in live_buffers()]
        self._offsets = offsets_of(spec)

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
            tuple(_spec(*item) for item in trainable.items()),
            tuple(_spec(*item) for item in _saved_buffers(model).items()),
            frozen.hexdigest(),
        )
        # Looked up afresh each time, since a module may rebind its buffers.
        return cls(spec, list(trainable.values()), lambda: [model.get_buffer(buffer.name) for buffer in spec.buffers])

    def new_vector(self, device: torch.device | str = "cpu") -> Tensor:
        # NumPy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros(self._offsets[-1], np.float32)).to(device)

    def views(self, vector: Tensor) -> Iterator[Tensor]:
        for start, parameter in zip(self._offsets, self.parameters, strict=False):
            yield vector[start : start + parameter.numel()].view(parameter.shape)

    def within(self, piece: slice) -> Iterator[tuple[Tensor, slice]]:
        """The runs of parameters' values that lie in a piece of the flat vector, each with its place in the vector."""
        first, last = bisect.bisect(self._offsets, piece.start) - 1, bisect.bisect_left(self._offsets, piece.stop)
        for offset, parameter in zip(self._offsets[first:last], self.parameters[first:last], strict=True):
            start, stop = max(piece.start, offset), min(piece.stop, offset + parameter.numel())
            yield parameter.detach().reshape(-1)[start - offset : stop - offset], slice(start, stop)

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

    def merge_buffers(self, extras: Sequence[Extras], shares: Vector) -> None:
        """Floats are averaged over the peers that changed them; a counter or a flag is the heaviest peer's."""
        merged = list(self.shared_buffers)
        for index, old in enumerate(merged):
            sent = [
                (float(w), e.buffers[index]) for e, w in zip(extras, shares, strict=True) if index in e.buffers and w
            ]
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
        specs = self.spec.parameters + self.spec.buffers
        return {spec.name: tensor for spec, tensor in zip(specs, [*parameters, *self.shared_buffers], strict=True)}

    def in_order(self, named: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters and the buffers among stored tensors."""
        for spec in self.spec.parameters + self.spec.buffers:
            if spec.name not in named or _spec(spec.name, named[spec.name]) != spec:
                raise DamagedError(f"{spec.name} is missing, or has the wrong shape")
        return [named[spec.name] for spec in self.spec.parameters], [named[spec.name] for spec in self.spec.buffers]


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
