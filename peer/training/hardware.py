"""The device and the precision that a peer computes with."""

import contextlib
from collections.abc import Iterator

import torch

from potluck.peer.errors import UsageError
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.tasks.base import Batch

_GROWTH_INTERVAL = 2000


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.ones(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError):  # torch raises each of these for some absent device
        raise UsageError(f"device: {name} is not available here") from None
    return torch.device(name)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a class for it. The words are those of MPS, the CPU and cuBLAS."""
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))


class Hardware:
    def __init__(self, args: HFTrainerArguments, device: torch.device | None = None) -> None:
        self.device = device or pick_device("cpu" if args.num_tpus else args.device)
        if self.device.type == "cuda":
            self.device = torch.device("cuda", self.device.index or 0)
            torch.cuda.set_device(self.device)
        self._dtype = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None
        self.loss_scale = 2.0**16 if args.fp16 else 1.0
        self._good_batches = 0

    @contextlib.contextmanager
    def computing(self, batch: Batch) -> Iterator[Batch]:
        with torch.autocast(self.device.type, self._dtype) if self._dtype else contextlib.nullcontext():
            yield {key: value.to(self.device) for key, value in batch.items()}

    def lower_scale(self) -> bool:
        """After an overflow. Whether another try may do better."""
        before, self.loss_scale, self._good_batches = self.loss_scale, max(self.loss_scale / 2, 1.0), 0
        return self.loss_scale < before

    def count_good_batch(self) -> None:
        self._good_batches += 1
        if self._good_batches % _GROWTH_INTERVAL == 0:
            self.loss_scale *= 2

    @property
    def scales_loss(self) -> bool:
        return self._dtype is torch.float16
