"""Using the model's device beside the training loop: a side stream, pinned transfers, and the memory to spare."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from potluck.peer.errors import is_out_of_memory
from potluck.peer.optim.memory import available_memory

T = TypeVar("T")
HOST = torch.device("cpu")
_CHUNK_VALUES = 2**22
_HOST_CHUNK_VALUES = 2**20  # stays in a CPU's cache, and in malloc's hands, from one operation to the next
_LARGE_UPLOAD_BYTES, _UPLOADS_IN_FLIGHT = 2**21, 32
_large_uploads = itertools.count(1)


def _has_streams(device: torch.device) -> bool:
    return device != HOST and hasattr(getattr(torch, device.type, None), "Stream")


def device_name(device: torch.device) -> str:
    name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return str(name(device)) if name else device.type


def has_native_bfloat16(device: torch.device) -> bool:
    supported = getattr(getattr(torch, device.type, None), "is_bf16_supported", None)
    return bool(supported and supported(including_emulation=False))


def fastest_adamw(groups: list[dict[str, Any]]) -> torch.optim.AdamW:
    kinds = {parameter.device.type for group in groups for parameter in group["params"]}
    return torch.optim.AdamW(groups, fused=kinds <= {*_get_fused_kernels_supported_devices()} or None)


def chunk_values(device: torch.device) -> int:
    """How many values to work on at once."""
    return _HOST_CHUNK_VALUES if device == HOST else _CHUNK_VALUES


def zeros(size: int, device: torch.device) -> Tensor:
    """NumPy's take no memory until they are written, and then huge pages."""
    return torch.from_numpy(np.zeros(size, np.float32)) if device == HOST else torch.zeros(size, device=device)


def staging(size: int, source: torch.device) -> Tensor:
    """Bytes of host memory for what comes from `source`."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=_has_streams(source))


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, so that an upload does not wait for the device. torch keeps that: move a chunk at most."""
    if tensor.is_cpu and _has_streams(device) and not tensor.is_sparse:
        if tensor.nbytes >= _LARGE_UPLOAD_BYTES and next(_large_uploads) % _UPLOADS_IN_FLIGHT == 0:
            torch.accelerator.current_stream(device).synchronize()  # or on a slow bus the pinned copies would pile up
        return tensor.pin_memory().to(device, non_blocking=True)
    if device == HOST and _has_streams(tensor.device):
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return tensor.to(device)


@contextlib.contextmanager
def visiting(tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    """The tensor, to be changed on `device`."""
    there = moved(tensor, device)
    yield there
    if there.device != tensor.device:
        tensor.copy_(there if there.is_cpu else moved(there, HOST))


def in_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of tensors of one shape, some rows at a time."""
    first = tensors[0]
    if first.numel() <= (most := chunk_values(first.device)):
        return iter([tensors])
    return zip(*(tensor.split(max(most * len(first) // first.numel(), 1)) for tensor in tensors), strict=True)


def on_device_or_host(device: torch.device, work: Callable[[torch.device], T]) -> T:
    """A batch that is under way may have filled the device. `work` must change nothing before its last allocation."""
    try:
        return work(device)
    except RuntimeError as error:
        if device == HOST or not is_out_of_memory(error):
            raise
    return work(HOST)


class Lane:
    """How threads other than the training loop's use its device.

    A device with streams runs their work on a side stream, after all that the loop has queued so far. One without,
    such as MPS, is not `concurrent`: it may be touched only while the loop waits.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.concurrent = device == HOST or _has_streams(device)
        self.memory_share = 0.85  # of the device's, which all programs together may fill
        self.tick: Callable[[], None] = lambda: None  # after each chunk of long work
        self._side = torch.Stream(device, priority=-1) if _has_streams(device) else None
        self._peak_before_lending = self._most_lent = 0
        self.follow_loop()

    def follow_loop(self) -> None:
        """On the loop's thread."""
        self._main = torch.accelerator.current_stream(self.device) if self._side is not None else None

    @contextlib.contextmanager
    def working(self, *, beside_loop: bool = True) -> Iterator[None]:
        """Ends when the device has. While the loop waits, its stream is used, and so the memory that it has freed."""
        if self._side is None or self._main is None:
            yield
            return
        stream = self._side if beside_loop else self._main
        # Not `with stream`, which keeps what it replaces in the stream, where two threads would mix that up.
        with torch.accelerator.device_index(self.device.index):
            if beside_loop:
                self._side.wait_stream(self._main)
            before = torch.accelerator.current_stream(self.device)
            torch.accelerator.set_stream(stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(before)
                stream.synchronize()

    def spare(self) -> int:
        """Bytes of the device that the largest batch so far has left unused."""
        module = getattr(torch, self.device.type, None)
        if self._side is None or not hasattr(module, "mem_get_info"):
            return 0
        assert module is not None
        free, total = module.mem_get_info(self.device)
        others = total - free - torch.accelerator.memory_reserved(self.device)
        # The allocator's peak includes our own copies from the first that has lain beside a batch.
        peak = max(torch.accelerator.max_memory_allocated(self.device) - self._most_lent, self._peak_before_lending)
        return int(self.memory_share * total - others - peak)

    def room_for(self, size: int, lent: int) -> torch.device | None:
        """Where a passing copy of so many bytes can lie, beside the `lent` bytes of others."""
        if size + lent > self.spare():
            return HOST if 2 * size <= available_memory() else None
        if not self._most_lent:
            self._peak_before_lending = torch.accelerator.max_memory_allocated(self.device)
        self._most_lent = max(self._most_lent, size + lent)
        return self.device
