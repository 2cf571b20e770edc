"""Nested optimizer state as JSON beside safetensors."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from potluck.peer.errors import DamagedError, UsageError, one_line

_SHARD_BYTES = 2**24  # saving holds a few times this in memory, or the largest tensor

Stored = Tensor | partial[Tensor]  # one that has to be computed is made only while it is saved


def made(stored: Stored) -> Tensor:
    return stored if isinstance(stored, Tensor) else stored()


def split(value: Any, tensors: dict[str, Stored], path: str) -> Any:
    """JSON for `value`. Its tensors go into `tensors`, under their paths."""
    if isinstance(value, Tensor | partial):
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


def shards(section: str, tensors: Mapping[str, Stored]) -> Iterator[tuple[str, bytes]]:
    shard: dict[str, Tensor] = {}
    number = size = 0
    for count, (name, stored) in enumerate(tensors.items(), start=1):
        tensor = made(stored).detach()
        # safetensors refuses tensors that share memory, but a large one ends its shard, and so has no twin in it.
        shard[name] = tensor.to("cpu", copy=tensor.nbytes < _SHARD_BYTES).contiguous()
        size += tensor.nbytes
        if size >= _SHARD_BYTES or count == len(tensors):
            yield f"{section}/{number:05d}.safetensors", safetensors.torch.save(shard)
            shard, number, size = {}, number + 1, 0


def unshard(files: Iterable[bytes]) -> dict[str, Tensor]:
    try:
        return {name: tensor for data in files for name, tensor in safetensors.torch.load(data).items()}
    except safetensors.SafetensorError as error:
        raise DamagedError(f"its tensors cannot be read: {one_line(error)}") from None
