"""Encodes a tensor where it lies, so that of a sparse contribution only the chosen values leave an accelerator."""

import torch
from torch import Tensor

from potluck.peer.codecs.base import Codec, finite
from potluck.peer.codecs.sparse import BLOCK, MAGNITUDE_BITS, Selection, Sparse


def select_with_torch(values: Tensor, top_k: int) -> Selection:
    """The same choice as `sparse.select`, which is the faster on a CPU."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    keys = blocks.view(torch.int32) & MAGNITUDE_BITS | torch.arange(BLOCK, dtype=torch.int32, device=values.device)
    columns = keys.topk(top_k, sorted=False).indices.sort().values
    return columns.int().cpu().numpy(), blocks.gather(1, columns).cpu().numpy()


def encode(codec: Codec, values: Tensor) -> bytes:
    """Raises DamagedError if a value is not finite."""
    if not isinstance(codec, Sparse):
        return codec.encode(finite(values.cpu().numpy()))
    return codec.encode(values.numpy()) if values.is_cpu else codec.pack(select_with_torch(values, codec.top_k))
