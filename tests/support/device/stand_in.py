"""An accelerator for machines that have none. It computes on the CPU, refuses what CUDA refuses, and logs its use.

A test starts a peer on it with ON_DEVICE or on_device(), and reads the log with Peer.device_log (see swarm.py).
Work is done at once and in order, so a missing wait for a stream or for a non-blocking copy goes unnoticed. Memory has
no cache, rounding or fragmentation. Random numbers are the CPU's, and there is no torch.compile, NCCL or second card.
"""

import contextlib
import functools
import importlib
import os
import types

import stand_in_kernels as kernels
import torch
from stand_in_state import NAME, OPTIONS, current, memory, record, threads
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils import _device, backend_registration

_FACTORIES = "empty empty_strided zeros ones full tensor arange rand randn empty_like zeros_like ones_like full_like"
_TorchStream = torch.Stream


def _nothing(*args, **kwargs):
    pass


class Stream:
    def __new__(cls, device=None, **kwargs):
        on_cpu = isinstance(device, str | torch.device) and torch.device(device).type == "cpu"
        return _TorchStream(device, **kwargs) if on_cpu else super().__new__(cls)

    def __init__(self, device=None, *, priority=0):
        self.device, self.priority, self._before = torch.device(NAME, 0), priority, []

    def __enter__(self):
        self._before.append(_current_stream())
        _set_stream(self)
        return self

    def __exit__(self, *_):
        _set_stream(self._before.pop())

    def synchronize(self):
        record("sync", why="stream")

    def query(self):
        return True

    def record_event(self, event=None):
        return event or Event()

    wait_stream = wait_event = _nothing


class Event:
    def synchronize(self):
        record("sync", why="event")

    def query(self):
        return True

    __init__ = record = wait = _nothing


@functools.cache
def _default_stream():
    return Stream()


def _current_stream(device=None):
    return current.stream or _default_stream()


def _set_stream(stream):
    current.stream = None if stream is _default_stream() else stream


def _set_device(device):
    if (device if isinstance(device, int) else torch.device(device).index) != 0:
        raise ValueError(f"Expected the index of the one {NAME} device, but got {device}")


def _memory_info(device=None):
    return memory.total - memory.used, memory.total


_SHARED = {  # by torch.accelerator and the device's own module
    "current_stream": _current_stream,
    "set_stream": _set_stream,
    "synchronize": lambda device=None: record("sync", why="device"),
    "empty_cache": _nothing,
    "memory_allocated": lambda device=None: memory.used,
    "memory_reserved": lambda device=None: memory.used,
    "max_memory_allocated": lambda device=None: memory.peak,
    "max_memory_reserved": lambda device=None: memory.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(memory, "peak", memory.used),
}


def _device_module():
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        _SHARED,
        is_available=lambda: not kernels.forked,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: bool(kernels.forked),
        device_count=lambda: 0 if kernels.forked else 1,
        current_device=lambda: 0,
        set_device=_set_device,
        device=lambda device: contextlib.nullcontext(),
        get_device_name=lambda device=None: "Stand-in",
        is_bf16_supported=lambda including_emulation=True: including_emulation or OPTIONS.get("bf16", True),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        set_per_process_memory_fraction=lambda fraction, device=None: setattr(memory, "fraction", fraction),
        manual_seed=_nothing,
        manual_seed_all=_nothing,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        Event=Event,
    )
    if not OPTIONS.get("one_thread"):
        vars(module).update(Stream=Stream, mem_get_info=_memory_info)
    return module


def _pinning(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return _pin(tensor) if pin_memory else tensor

    return make


def _pin(tensor):
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
    return memory.pin(tensor)


def _new_storage(cls, *args, **kwargs):
    """torch has no allocator for the device, and deepcopy and torch.load would call it."""
    if torch.device(kwargs.get("device") or "cpu").type == NAME:
        return kernels.label(torch._C.StorageBase.__new__(cls, *args))
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def _mark(kind, optimizer, *_):
    if any(base.__name__ == "CollaborativeOptimizer" for base in type(optimizer).__mro__):
        record(kind)


def _log_hub_kernels():
    """On CUDA, transformers would fetch kernels from the Hub here. It would refuse a device that it does not know."""
    with contextlib.suppress(ImportError):
        layers = importlib.import_module("kernels._internals.layer.kernelize")
        validate = layers._validate_device_type
        layers._validate_device_type = lambda kind: record("hub_kernels") if kind == NAME else validate(kind)


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    kernels.register()
    vars(torch.accelerator).update(_SHARED, get_memory_info=_memory_info, set_device_index=_set_device)
    torch.Stream, torch.Event, torch.Tensor.record_stream = Stream, Event, _nothing
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)

    _device._device_constructors()  # `with torch.device(...)` caches the factories that it knows: the unwrapped ones
    for name in _FACTORIES.split():
        setattr(torch, name, _pinning(getattr(torch, name)))
    torch.Tensor.is_pinned = lambda self: memory.is_pinned(self)
    torch.Tensor.pin_memory = lambda self: self if self.is_pinned() else _pin(self.clone())

    torch.autograd.set_multithreading_enabled(False)  # so that a backward pass is logged under its caller's thread
    register_optimizer_step_pre_hook(functools.partial(_mark, "step_called"))
    register_optimizer_step_post_hook(functools.partial(_mark, "step_returned"))
    if OPTIONS.get("one_thread"):
        torch.nn.modules.module.register_module_forward_pre_hook(threads.begin_batch)
        register_optimizer_step_pre_hook(threads.end_batch)
    _log_hub_kernels()
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"  # Trainer looks only for the devices that it knows by name
