"""Choosing the device to compute on, and telling a user plainly why theirs cannot be used."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from potluck.peer.errors import UsageError, is_out_of_memory, one_line

CPU = torch.device("cpu")
_INSTALL = "from https://pytorch.org/get-started/locally"
_OR_CPU = "or pass --device cpu"
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# What a GPU build of torch says on a machine that may well have no GPU. Anything else is a fault.
_NOTHING_THERE = ("no NVIDIA driver", "No CUDA GPUs", "No HIP GPUs", "stub library")
_NO_CODE = ("no kernel image", "invalid device function", "ARCH_MISMATCH", "unsupported toolchain")
_PCI = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY = "0x10de", "0x03"  # a PCI vendor, and the start of a PCI class


def named_device(name: str) -> torch.device:
    """What the setting `device` stands for here, whether or not it works."""
    if name == "auto":
        with warnings.catch_warnings(action="ignore"):
            return torch.accelerator.current_accelerator(check_available=True) or CPU
    try:
        return torch.device(name)
    except RuntimeError:
        raise UsageError(f"device: {name} is not available here: name auto, cpu, cuda, cuda:1 or mps") from None


def pick_device(name: str) -> torch.device:
    """Refuses a device that is not there, and with auto a GPU whose driver torch cannot work with."""
    device = named_device(name)
    if name == "auto" and device == CPU and not _gpus_hidden():
        if (fault := _driver_fault()) and not any(words in fault for words in _NOTHING_THERE):
            raise UsageError(f"device: torch {torch.__version__} cannot use the GPU: {_with_remedy(fault)}")
    elif device.type != "cpu":
        built = torch.accelerator.current_accelerator()
        if built is None or built.type != device.type:
            cause = f"torch {torch.__version__} is not built for it. Install one that is, {_INSTALL}, {_OR_CPU}"
            raise UsageError(f"device: {name} is not available here: {cause}")
        if fault := _driver_fault():
            raise UsageError(f"device: {name} is not available here: {_with_remedy(fault)}")
        module = torch.get_device_module(device)
        if (device.index or 0) >= (count := module.device_count() if module.is_available() else 0):
            raise UsageError(f"device: {name} is not available here: torch sees {count} of that kind")
    return device


def _driver_fault() -> str | None:
    """torch warns of it only once, perhaps while another library was imported. Starting raises each time."""
    built = torch.accelerator.current_accelerator()
    if built is None:
        return None
    module = torch.get_device_module(built)
    try:
        with warnings.catch_warnings(action="ignore"):
            if hasattr(module, "init"):
                module.init()
    except Exception as error:  # noqa: BLE001 - torch raises several kinds, one of them a bare Exception
        return _first_line(error)
    return None


def _first_line(error: Exception) -> str:
    """The rest is advice for torch's developers."""
    return one_line(RuntimeError(str(error).strip().partition("\n")[0] or type(error).__name__)).rstrip(".")


def _with_remedy(fault: str) -> str:
    if "too old" in fault:
        remedy = f"Update the driver, or install a torch for the CUDA version that nvidia-smi shows, {_INSTALL}"
        return f"{fault.partition('. ')[0]}. {remedy}, {_OR_CPU}"
    if any(words in fault for words in _NO_CODE):
        return f"this torch has no code for that card ({fault}). Install a build that has, {_INSTALL}, {_OR_CPU}"
    if is_out_of_memory(RuntimeError(fault)):
        return f"its memory is full. End the programs that use it, {_OR_CPU}"
    return f"{fault}. Check its driver, which needs a reboot after an update, {_OR_CPU}"


@contextlib.contextmanager
def trying(device: torch.device) -> Iterator[None]:
    """For the first work on a device. A card that the build has no code for counts as available until then."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 - as above
        fault = "out of memory" if is_out_of_memory(error) else _first_line(error)
        raise UsageError(f"device: torch {torch.__version__} cannot use {device}: {_with_remedy(fault)}") from None


def idle_gpu() -> str | None:
    """For a peer that auto has put on the CPU: a warning, if the machine has a GPU that the user has not hidden."""
    if _gpus_hidden() or not _has_gpu():
        return None
    if torch.accelerator.current_accelerator() is None:
        cause = f"torch {torch.__version__} is built for CPUs only. Install a build for the GPU, {_INSTALL}"
    else:
        cause = f"torch {torch.__version__} does not see it. Install its driver, and give a container --gpus all"
    return f"This machine has a GPU, but the CPU will compute: {cause}, {_OR_CPU}"


def _gpus_hidden() -> bool:
    return any(os.environ.get(name) in ("", "-1") for name in _HIDING)


def _has_gpu() -> bool:
    if any(map(shutil.which, ("nvidia-smi", "rocm-smi", "amd-smi"))):
        return True
    for card in _PCI.glob("*"):
        with contextlib.suppress(OSError):
            if (card / "vendor").read_text().startswith(_NVIDIA) and (card / "class").read_text().startswith(_DISPLAY):
                return True
    return False
