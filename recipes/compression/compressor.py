"""The trainable part."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from potluck import UsageError

_MEASURED_TOKENS = 4096
_FIRST_SCALE = 0.1  # of an embedding's size


class Compressor(nn.Module):
    """A copy of the decoder's first layers and last norm. It has no embeddings of its own."""

    def __init__(self, decoder: Any, layers: int) -> None:
        super().__init__()
        config = copy.deepcopy(decoder.config)
        if layers > (most := config.num_hidden_layers):
            raise UsageError(f"super_tokenizer_num_hidden_layers is {layers}, but the model has only {most}")
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
        self.body = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        self.body.set_input_embeddings(None)
        theirs = decoder.base_model.state_dict()
        self.body.load_state_dict({name: theirs[name] for name in self.body.state_dict()})
        # A last norm's output can be many times as long as an embedding, which is what the decoder expects.
        table = decoder.get_input_embeddings()
        with torch.no_grad():
            embeddings = table(torch.arange(min(len(table.weight), _MEASURED_TOKENS), device=table.weight.device))
            size = embeddings.float().square().mean().sqrt()
            self.scale = nn.Parameter((_FIRST_SCALE * size).repeat(embeddings.shape[1]))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Each input, plus what it and those before it add. Without the input, a short run only sets the tone."""
        outputs = self.body(inputs_embeds=embeddings.float(), use_cache=False).last_hidden_state.float()
        added: Tensor = nn.functional.rms_norm(outputs, outputs.shape[-1:]) * self.scale
        return (embeddings + added).to(embeddings.dtype)


def turn_off_dropout(model: nn.Module) -> None:
    """Not by `eval`, which would turn off gradient checkpointing too."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("drop" in name or isinstance(module, nn.Dropout)):
                setattr(module, name, 0.0)
