"""Quantised checkpoints. Those that transformers dequantises by itself are trained as that, and the rest refused."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import Tensor

from potluck.peer.errors import UsageError, reading
from potluck.peer.models.downloads import Files
from potluck.peer.models.pretrained import Checkpoint

_FP8, _MXFP4 = "fp8", "mxfp4"
_CONFIG_KEYS = ("quantization_config", "quantization", "compression_config")
_FP8_SCALES = ("{name}_scale_inv", "{layer}.scale", "{layer}.qscale_weight")
_WEIGHT = re.compile(r"(weight|_proj|_packed)$")  # and not a mask or a counter


def declared(files: Files) -> dict[str, Any]:
    """The quantisation that the config gives, if it can be undone. This is known before any weights are downloaded."""
    with reading(f"the model config {files.source}"):
        found = list(_schemes_in(json.loads((files.fetch(["config.json"]) / "config.json").read_text("utf-8-sig"))))
    for scheme in found:
        if (method := scheme.get("quant_method")) not in (_FP8, _MXFP4):
            _refuse(files.source, f"is quantised with {method}" if method else "is quantised")
    return found[0] if found else {}


def _schemes_in(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for key, value in settings.items():
        if value and isinstance(value, dict):
            yield from [value] if key in _CONFIG_KEYS else _schemes_in(value)


def dequantising(checkpoint: Checkpoint, scheme: dict[str, Any] | None) -> dict[str, Any] | None:
    """The `quantization_config` to load with. It follows from the tensors, so no one's config chooses a quantizer.

    `scheme` is the declared one, or None for files that a run's founder has checked.
    """
    tensors = checkpoint.tensors()
    source = checkpoint.source
    method = None
    for name, tensor in tensors.items():
        if name.endswith("_blocks") and f"{name.removesuffix('_blocks')}_scales" in tensors:
            method = _MXFP4
        elif _WEIGHT.search(name) and (not tensor.is_floating_point() or tensor.element_size() == 1):
            scales = [form.format(name=name, layer=name.removesuffix(".weight")) for form in _FP8_SCALES]
            scale = next((tensors[each] for each in scales if each in tensors), None)
            if scale is None or not tensor.is_floating_point():
                _refuse(source, f"holds {name} as {str(tensor.dtype).removeprefix('torch.')}")
            if scheme and not _whole_blocks(tensor, scale, scheme.get("weight_block_size") or (128, 128)):
                _refuse(source, f"has FP8 blocks that do not tile {name}")
            method = _FP8
    if method and scheme is not None and scheme.get("quant_method") != method:
        _refuse(source, f"holds {method} weights that its config does not describe")
    return {"quant_method": method, "dequantize": True} if method else None


def _whole_blocks(weight: Tensor, scale: Tensor, block: Any) -> bool:
    """transformers takes a block's size from the number of scales, and so misplaces them if the last is partial."""
    sides = zip(weight.shape[-2:], scale.shape[-2:], block, strict=False)
    tiles = all(count in (1, size) or count * side == size for size, count, side in sides)
    return scale.numel() == 1 or (scale.ndim == weight.ndim and tiles)


def _refuse(source: str, cause: str) -> NoReturn:
    raise UsageError(f"{source} {cause}, which cannot be dequantised for training: use the model that it was made from")
