"""Nested optimizer state as JSON beside tensors, and reading an archive's tensors a shard at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.errors import DamagedError, UsageError, one_line
from potluck.peer.optim.device import HOST
from potluck.peer.optim.flat import Flat, Stored, spec_of
from potluck.peer.protocol.manifest import TensorSpec


def split(value: Any, tensors: dict[str, Stored], path: str) -> Any:
    """JSON for `value`. Its tensors go into `tensors`, under their paths."""
    if isinstance(value, Stored):
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, Mapping):
        return {"dict": [[key, split(item, tensors, f"{path}.{key}")] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [split(item, tensors, f"{path}.{index}") for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": str(value)}
    if value is None or isinstance(value, int | str):
        return value
    raise UsageError(f"the optimizer's {path} is a {type(value).__name__}, which cannot be stored without pickle")


def join(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": str(path)} if path in tensors:
            return tensors[path]
        case {"dict": list(items)} if all(
            isinstance(i, list) and len(i) == 2 and isinstance(i[0], int | str) for i in items
        ):
            return {key: join(item, tensors) for key, item in items}
        case {"tuple": list(items)}:
            return tuple(join(item, tensors) for item in items)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case dict():
            raise DamagedError("its description of the state is malformed")
        case list():
            return [join(item, tensors) for item in value]
    return value


def read_into(archive: Archive, section: str, targets: Mapping[str, Tensor]) -> None:
    """Fills the tensors, which must be the section's own, in its order. If it is damaged, some may have changed."""
    wanted = tuple(spec_of(*item) for item in targets.items())
    if archive.index.format_version == 1:
        missing = set(wanted)
        for name, tensor in _of_format_1(archive, "weights"):  # the buffers are there too
            if (spec := spec_of(name, tensor)) in missing:
                missing.remove(spec)
                targets[name].detach().copy_(tensor)
        if missing:
            raise DamagedError(f"{missing.pop().name} is missing, or has the wrong shape")
        return
    flat, shards = Flat(targets.values()), archive.read_all(f"{section}/")
    if archive.index.tensors.get(section, ()) != wanted:
        raise DamagedError(f"its {section} are not those of this model")
    for place in flat.shards:
        if len(data := next(shards, b"")) != place.stop - place.start:
            raise DamagedError(f"a shard of its {section} is missing, or has the wrong length")
        flat.write(place, torch.frombuffer(bytearray(data), dtype=torch.uint8))


def read_section(archive: Archive, section: str, device: torch.device = HOST) -> dict[str, Tensor]:
    """New tensors. Scalars stay on the host, where most optimizers keep theirs."""
    if archive.index.format_version == 1:
        return {name: t.to(device if t.ndim else HOST) for name, t in _of_format_1(archive, section)}
    specs = archive.index.tensors.get(section, ())
    if sum(type_of(spec).itemsize * spec.size for spec in specs) > archive.path.stat().st_size or any(
        math.prod(filter(None, spec.shape)) > 2**40 for spec in specs
    ):
        raise DamagedError(f"its {section} tensors are larger than the file")
    tensors = {s.name: torch.empty(s.shape, dtype=type_of(s), device=device if s.shape else HOST) for s in specs}
    read_into(archive, section, tensors)
    return tensors


def read_weights(archive: Archive, named: Mapping[str, Tensor]) -> None:
    """Into those of a model's tensors that the run shares."""
    model = archive.run.manifest.model
    for section, specs in (("weights", model.parameters), ("buffers", model.buffers)):
        read_into(archive, section, {spec.name: named[spec.name] for spec in specs})


def read_state(archive: Archive, section: str, device: torch.device) -> Any:
    return join(archive.index.state.get(section), read_section(archive, section, device))


def type_of(spec: TensorSpec) -> torch.dtype:
    dtype = vars(torch).get(spec.dtype)
    if not isinstance(dtype, torch.dtype) or spec.dtype.startswith(("q", "bits")):  # those cannot be viewed as bytes
        raise DamagedError(f"{spec.name} has the type {spec.dtype}, which this torch does not know")
    return dtype


def _of_format_1(archive: Archive, section: str) -> Iterator[tuple[str, Tensor]]:
    try:
        for data in archive.read_all(f"{section}/"):
            yield from safetensors.torch.load(data).items()
    except safetensors.SafetensorError as error:
        raise DamagedError(f"its tensors cannot be read: {one_line(error)}") from None
