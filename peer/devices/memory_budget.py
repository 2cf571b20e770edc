"""How much of a device's memory this peer may use, and how much a pass takes."""

import contextlib
from collections.abc import Callable, Iterator

import psutil
import torch
from torch import Tensor

_TEMPORARIES = 2  # a pass's peak, over what it keeps for the backward pass, where the device does not say


class MemoryBudget:
    """Says how much memory this peer may use, and measures how much a pass takes.

    This class is for a CPU, and for MPS, which shares its memory. `of` chooses the one for a device.
    """

    is_own_memory = False

    def __init__(self, device: torch.device, threshold: float) -> None:
        self._device, self._threshold = device, threshold
        self._module = torch.get_device_module(device)
        self.allowance = 0  # bytes, for all that this process holds
        self.crowded = False  # other programs take much of what would be ours

    @staticmethod
    def of(device: torch.device, threshold: float) -> "MemoryBudget":
        module = torch.get_device_module(device)
        is_card = hasattr(module, "mem_get_info") and hasattr(module, "set_per_process_memory_fraction")
        budget = (_CudaBudget if is_card else MemoryBudget)(device, threshold)
        budget.look()
        return budget

    def look(self) -> None:
        """Takes in what other programs use now."""

    def release(self) -> None:
        if hasattr(self._module, "empty_cache"):
            self._module.empty_cache()

    def forget_peak(self) -> None:
        """So that the device's peak is that of training, and not of a trial."""

    def limited(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def spare(self) -> int:
        memory = psutil.virtual_memory()
        return int(memory.available - (1 - self._threshold) * memory.total)

    def used_by(self, work: Callable[[], object]) -> int:
        kept = 0

        def count(tensor: Tensor) -> Tensor:
            nonlocal kept
            kept += tensor.nbytes if tensor.grad_fn and not tensor._is_view() else 0
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            work()
        return _TEMPORARIES * kept


class _CudaBudget(MemoryBudget):
    """For a device with memory of its own, which torch's caching allocator hands out."""

    is_own_memory = True
    _CONTEXT_BYTES = 2**30  # this process's own use outside torch's allocator stays under this

    def look(self) -> None:
        free, self._total = self._module.mem_get_info(self._device)
        reserved = self._module.memory_reserved(self._device)
        others = self._total - free - reserved
        self.allowance = max(int(self._threshold * self._total) - others, 0)
        self.crowded = others > self._CONTEXT_BYTES
        if reserved > self.allowance:
            self.release()

    def forget_peak(self) -> None:
        self._module.reset_peak_memory_stats(self._device)

    @contextlib.contextmanager
    def limited(self) -> Iterator[None]:
        """Only passes are held to the allowance. A step of the run could not be made smaller."""
        self._module.set_per_process_memory_fraction(min(self.allowance / self._total, 1.0), self._device)
        try:
            yield
        finally:
            self._module.set_per_process_memory_fraction(1.0, self._device)

    def spare(self) -> int:
        return int(self.allowance - self._module.memory_allocated(self._device))

    def used_by(self, work: Callable[[], object]) -> int:
        self.forget_peak()
        work()
        return int(self._module.max_memory_allocated(self._device) - self._module.memory_allocated(self._device))
