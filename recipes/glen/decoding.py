"""From a text to one vector for each token of an identifier."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_LENGTH_GROUPS = 4


def padded(texts: Sequence[Any], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens, and their mask."""
    rows = [torch.as_tensor(text).long() for text in texts]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return ids.to(device), mask.long().to(device)


def encode(model: Any, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """For the decoder. Texts of like length go together, or most of the work would be on padding."""
    lengths, order = mask.sum(1).sort(stable=True)
    longest = int(lengths[-1])
    states = []
    for rows, group in zip(order.chunk(_LENGTH_GROUPS), lengths.chunk(_LENGTH_GROUPS), strict=True):
        width = int(group[-1])
        state = model.encoder(input_ids=ids[rows, :width], attention_mask=mask[rows, :width]).last_hidden_state
        states.append(nn.functional.pad(state, (0, 0, 0, longest - width)))
    return {"encoder_hidden_states": torch.cat(states)[order.argsort()], "encoder_attention_mask": mask[:, :longest]}


def _scaled(model: Any, states: Tensor) -> Tensor:
    scale: float = model.config.d_model**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else 1.0
    return states.float() * scale


def _start(model: Any, count: int) -> Tensor:
    return torch.full((count, 1), model.config.decoder_start_token_id, device=model.device)


def vectors(model: Any, ids: Tensor, mask: Tensor, steps: int) -> Tensor:
    """Each step reads the last one's hidden state, and no token, so none depends on what has been chosen."""
    encoded = encode(model, ids, mask)
    cache = None
    caches = not (model.training and model.is_activation_checkpointing)
    states = [model.decoder.embed_tokens(_start(model, len(ids)))]
    for _ in range(steps):
        inputs = states[-1] if caches else torch.cat(states, 1)
        output = model.decoder(inputs_embeds=inputs, cache=cache, use_cache=caches, **encoded)
        states.append(output.last_hidden_state[:, -1:].to(states[0].dtype))
        cache = output.cache
    return _scaled(model, torch.cat(states[1:], 1))


def forced_vectors(model: Any, encoded: dict[str, Tensor], prefixes: Tensor) -> Tensor:
    """Each step reads the last token. One vector more than a prefix has tokens."""
    inputs = torch.cat([_start(model, len(prefixes)), prefixes.clamp(min=0)], 1)
    return _scaled(model, model.decoder(input_ids=inputs, use_cache=False, **encoded).last_hidden_state)


def product(left: Tensor, right: Tensor) -> Tensor:
    """In float32 whatever the peer's precision, since a low temperature magnifies rounding."""
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.float()


def logits(model: Any, of_vectors: Tensor) -> Tensor:
    return product(of_vectors, model.lm_head.weight.T)
