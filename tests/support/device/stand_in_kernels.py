"""The stand-in accelerator's operations.

A tensor on it is a plain torch.Tensor. Its storage is labelled with the device, and points into a CPU storage that it
keeps alive as its attribute `host`. A kernel checks its arguments as CUDA would, runs the CPU's kernel on views of
those CPU storages, and labels the results. With no tensor subclass, libraries take the paths that they take on a GPU.
"""

import functools
import os

import torch
from stand_in_state import NAME, OPTIONS, memory, record, threads

aten, Tensor, CPU = torch.ops.aten, torch.Tensor, torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_empty = torch.empty  # before it is wrapped for pin_memory
_libraries = []  # a library's kernels go when it does
forked = []  # not empty in a forked child, where a GPU cannot be used either

_METADATA_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_NEED_NO_KERNEL = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}  # these work on an unsupported card
_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"}
_SYNCING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
_INDEXING = {"index", "_index_put_impl_"}
_LOW_PRECISION = "linear matmul mm bmm mv addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention"
_FLOAT32 = "layer_norm group_norm rms_norm exp log rsqrt pow.Tensor_Scalar logsumexp nll_loss mse_loss kl_div"
_FLOAT32 += (
    " softmax.int log_softmax.int sum sum.dim_IntList cumsum linalg_vector_norm binary_cross_entropy_with_logits"
)


def is_here(tensor):
    return not (tensor.is_cpu or tensor.is_meta)


def label(host):
    """The device's storage for this CPU storage."""
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host
    memory.claim(storage)
    return storage


def _point(tensor, storage, offset, size, stride):
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, offset, size, stride)
    return tensor


def _on_host(tensor):
    host = _empty(0, dtype=tensor.dtype, device=CPU)
    return host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(host):
    if host.dtype is torch.float64 and OPTIONS.get("one_thread"):
        raise TypeError(f"Cannot convert a {NAME} Tensor to float64 dtype as the framework doesn't support float64.")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, label(host.untyped_storage()), host.storage_offset(), host.shape, host.stride())


def _each(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_each(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _count_transfer(direction, size, pinned, non_blocking):
    if size:
        record("transfer", direction=direction, bytes=size, pinned=pinned)
        if not (pinned and non_blocking):
            record("sync", why=direction)


def _count_indexing(indices, values=None):
    indices = [index for index in indices if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8) and is_here(index)]
    fills = len(indices) == 1 and values is not None and values.numel() == 1  # torch makes a masked_fill of this
    if masks and not fills:
        record("sync", why="mask")
    for index in indices:
        if index.is_cpu:
            _count_transfer("to_device", index.nbytes, memory.is_pinned(index), False)


@functools.cache
def _describe(op):
    arguments = op._schema.arguments
    written = {argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write}
    name = op._schema.name.removeprefix("aten::")
    tensors = {argument.name for argument in arguments if isinstance(argument.type, torch.TensorType)}
    no_numbers = set() if torch._C._should_allow_numbers_as_tensors(name) else tensors
    return name, [argument.name for argument in arguments], written, no_numbers


def _compute(op, *args, **kwargs):
    name, parameters, written, no_numbers = _describe(op)
    if OPTIONS.get("broken") and name not in _NEED_NO_KERNEL:
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
    changed = {}

    def lower(parameter, value):
        if isinstance(value, Tensor):
            if is_here(value):
                host = _on_host(value)
                if parameter in written:
                    changed[id(host)] = value, host
                return host
            is_scalar = not value.dim() and parameter not in written and (parameter == "lr" or "_fused_" not in name)
            if not is_scalar and not (name in _INDEXING and parameter == "indices"):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but got {parameter} is on {value.device}, "
                    f"different from other tensors on {NAME}:0 (in {op})"
                )
        elif parameter in no_numbers and value is not None:  # the 1 of `x & 1` reaches Python as a number again
            like = next(tensor for tensor in args if isinstance(tensor, Tensor))
            return torch.scalar_tensor(value, dtype=torch.result_type(like, value), device=CPU)
        elif isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found '{value.device.type}'")
        return CPU if isinstance(value, torch.device) else value

    def lower_all(parameter, value):  # apart, since a closure that calls itself keeps its tensors until a collection
        return (
            [lower(parameter, item) for item in value] if isinstance(value, list | tuple) else lower(parameter, value)
        )

    result = op(*map(lower_all, parameters, args), **{key: lower_all(key, value) for key, value in kwargs.items()})
    if name in _INDEXING:
        _count_indexing(*args[1:3])
    elif name in _SYNCING and kwargs.get("output_size") is None:
        record("sync", why="item" if name == "_local_scalar_dense" else name)
    for tensor, host in changed.values():
        if host.shape != tensor.shape or host.stride() != tensor.stride():  # `out` was resized
            storage = tensor.untyped_storage()
            storage = storage if storage.nbytes() == storage.host.nbytes() else label(storage.host)
            _point(tensor, storage, host.storage_offset(), host.shape, host.stride())
    return _each(lambda host: changed[id(host)][0] if id(host) in changed else _on_device(host), result)


def _copy(target, source, non_blocking=False):
    hosts = [_on_host(tensor) if is_here(tensor) else tensor for tensor in (target, source)]
    hosts[0].copy_(hosts[1])
    if source.is_cpu:
        _count_transfer("to_device", target.nbytes, memory.is_pinned(source), non_blocking)
    elif target.is_cpu:
        _count_transfer("to_host", target.nbytes, memory.is_pinned(target), non_blocking)
    return target


def _to_copy(source, *, device=None, non_blocking=False, pin_memory=None, **like):
    target = aten.empty_like.default(source, device=device or source.device, **like)
    if target.is_cpu and non_blocking:
        memory.pin(target)
    return target if target.is_meta else _copy(target, source, non_blocking)


def _set_storage(tensor, storage):
    return _point(tensor, storage, 0, [storage.nbytes() // tensor.element_size()], [1])


def _guarded(function):
    def kernel(*args, **kwargs):
        if forked:
            raise RuntimeError(f"Cannot re-initialize {NAME} in forked subprocess")
        if not OPTIONS.get("one_thread"):
            return function(*args, **kwargs)
        with threads.operating():
            return function(*args, **kwargs)

    return kernel


def _find(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _by_name(name, *args, **kwargs):
    return _compute(_find(name), *args, **kwargs)


def _autocast(name, low, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if low else torch.float32

    def cast(tensor):
        eligible = is_here(tensor) and tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return _find(name)(*_each(cast, args), **{key: _each(cast, value) for key, value in kwargs.items()})


def register():
    """Operations that torch composes of others, such as the foreach ones, need no kernel here."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name.removeprefix("aten::") for name in names if name.startswith("aten::")]
    kernels = {}
    for name in [*names, "convolution", "convolution_backward"]:
        if name.partition(".")[0] in {*_METADATA_ONLY, "set_"}:
            kernels[name] = functools.partial(_find(name).redispatch, _CPU_KERNEL)
        else:
            kernels[name] = _guarded(functools.partial(_by_name, name))
    kernels |= {"copy_": _guarded(_copy), "_to_copy": _guarded(_to_copy), "set_.source_Storage": _set_storage}
    kernels["_has_compatible_shallow_copy_type"] = lambda *_: True  # lets `parameter.data = ...` change the device
    _libraries[:] = operations, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in kernels.items():
        operations.impl(name, kernel, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for low, listed in (True, _LOW_PRECISION), (False, _FLOAT32):
        for name in listed.split():
            operations.impl(name, functools.partial(_autocast, name, low), "AutocastPrivateUse1")
    os.register_at_fork(after_in_child=lambda: forked.append(True))
