"""The device and the precision that a peer computes with."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.devices.precision import NAMES, precision_of
from potluck.peer.devices.selection import CPU, idle_gpu, pick_device, trying
from potluck.peer.errors import UsageError
from potluck.peer.optim.device import moved
from potluck.peer.tasks.base import Batch
from potluck.peer.telemetry.events import Events

_TRIAL_SIZE = 64


class Hardware:
    """A device that has multiplied two matrices rightly in its precision. Raises UsageError for one that cannot."""

    def __init__(self, args: HFTrainerArguments, device: torch.device | None = None) -> None:
        self.device = device or pick_device("cpu" if args.num_tpus else args.device)
        self.name = self.device.type
        self.may_change_precision = args.asked_precision == "auto"
        self.warning = idle_gpu() if self.device == CPU and args.device == "auto" and not args.num_tpus else None
        with trying(self.device):
            if self.device.type not in ("cpu", "mps", "xla"):
                self._take_card()
            self.precision = precision_of(args, self.device)
            self._try()

    def _take_card(self) -> None:
        module = torch.get_device_module(self.device)
        self.device = torch.device(self.device.type, self.device.index or 0)
        module.set_device(self.device)
        self.name = module.get_device_name(self.device)

    def _try(self) -> None:
        with self.computing({"ones": torch.ones(_TRIAL_SIZE, _TRIAL_SIZE)}) as batch:
            product = batch["ones"] @ batch["ones"]
        if not bool((product.cpu() == _TRIAL_SIZE).all()):
            raise UsageError(f"device: {self} computes wrongly: try --precision float32, or pass --device cpu")

    def __str__(self) -> str:
        card = "" if self.name == self.device.type else f" ({self.name})"
        return f"{self.device}{card} in {NAMES[self.precision]}"

    def announce(self, events: Events) -> None:
        if self.warning:
            events.say(self.warning, warning=True)
        events.emit("device", f"Computing on {self}", **self.facts)

    @property
    def facts(self) -> dict[str, Any]:
        return {"device": str(self.device), "name": self.name, "precision": NAMES[self.precision]}

    @contextlib.contextmanager
    def computing(self, batch: Batch, precision: torch.dtype | None = None) -> Iterator[Batch]:
        """Gives the batch on the device, and does not wait for it to arrive."""
        precision = precision or self.precision
        with contextlib.nullcontext() if precision == torch.float32 else torch.autocast(self.device.type, precision):
            yield {key: moved(value.contiguous(), self.device) for key, value in batch.items()}
