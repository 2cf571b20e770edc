"""Many trainers' models in one, with a leading dimension for the trainer, so that two cores can train 64 at once."""

import functools
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from potluck.peer.optim import muon

LENGTH, HELD_OUT = 64, 1024  # tokens in a sample, and samples
BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
muon.has_native_bfloat16 = lambda _: BFLOAT16  # as on a GPU
torch._dynamo.config.recompile_limit = 64
_CORPORA = {
    "python": (Path(sysconfig.get_path("stdlib")), "*.py", {"site-packages", "encodings"}),
    "c++": (Path(torch.__file__).parent / "include", "*.h", {"ops"}),
}


@functools.cache
def _text(corpus):
    root, pattern, left_out = _CORPORA[corpus]
    paths = [path for path in sorted(root.rglob(pattern)) if not left_out & set(path.relative_to(root).parts)]
    return b"".join(path.read_bytes() for path in paths)


def _shuffled(tokens):
    samples = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].view(-1, LENGTH + 1)
    return samples[torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))]


class Llama:
    """A byte-level Llama that learns from scratch, with Muon on its hidden matrices."""

    held_out = HELD_OUT

    def __init__(self, width, inner, layers):
        layer = [(width, width)] * 4 + [(inner, width), (inner, width), (width, inner), (width,), (width,)]
        self._shapes = [(256, width), *layer * layers, (width,), (256, width)]
        self.hidden = [len(shape) == 2 and 0 < i < len(self._shapes) - 1 for i, shape in enumerate(self._shapes)]
        angles = torch.arange(LENGTH)[:, None] * 10_000 ** (-torch.arange(16) / 16)
        self._cos, self._sin, self._mask = angles.cos(), angles.sin(), torch.full((LENGTH, LENGTH), -1e4).triu(1)
        self.fast_logits = torch.compile(self.logits, dynamic=False)

    @functools.cache  # noqa: B019
    def samples(self, corpus):
        return _shuffled(torch.frombuffer(bytearray(_text(corpus)), dtype=torch.uint8))

    def initial(self):
        return [0.02 * torch.randn(shape) if len(shape) == 2 else torch.ones(shape) for shape in self._shapes]

    def logits(self, weights, tokens):
        table, *body, last, head = weights
        count, width = len(table), table.shape[-1]

        def norm(values, gains):
            return functional.rms_norm(values, (width,), eps=1e-6) * gains[:, None]

        def heads(values):
            return values.view(-1, LENGTH, width // 32, 32).transpose(1, 2)

        def rotated(values):
            first, second = heads(values).chunk(2, -1)
            return torch.cat([first * self._cos - second * self._sin, second * self._cos + first * self._sin], -1)

        stream = functional.embedding(tokens.flatten(1) + 256 * torch.arange(count)[:, None], table.flatten(0, 1))
        for query, key, value, out, gate, up, down, first, second in zip(*[iter(body)] * 9, strict=True):
            seen = norm(stream, first)
            attention = (rotated(seen @ query.mT) @ rotated(seen @ key.mT).mT / 32**0.5 + self._mask).softmax(-1)
            stream = stream + (attention @ heads(seen @ value.mT)).transpose(1, 2).reshape(count, -1, width) @ out.mT
            seen = norm(stream, second)
            stream = stream + (functional.silu(seen @ gate.mT) * (seen @ up.mT)) @ down.mT
        return norm(stream, last) @ head.mT


class Lora:
    """Adapters of rank 8 on every linear layer in the blocks of a pretrained model, with AdamW."""

    held_out = HELD_OUT // 4

    def __init__(self, name):
        from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
        self._model.eval().requires_grad_(False)
        self._tokenizer, self._shapes = AutoTokenizer.from_pretrained(name), []
        for layer in self._model.base_model.modules():
            if isinstance(layer, nn.Linear | Conv1D):
                outputs, inputs = layer.weight.shape[:: 1 if isinstance(layer, nn.Linear) else -1]
                layer.register_forward_hook(functools.partial(self._adapt, len(self._shapes)))
                self._shapes += [(8, inputs), (outputs, 8)]
        self.hidden, self.fast_logits = [False] * len(self._shapes), self.logits

    @functools.cache  # noqa: B019
    def samples(self, corpus):
        pieces = (_text(corpus)[start : start + 2**12].decode(errors="ignore") for start in range(0, 2**24, 2**13))
        return _shuffled(torch.tensor([t for piece in self._tokenizer(list(pieces)).input_ids for t in piece]))

    def initial(self):
        return [(2 * torch.rand(shape) - 1) / shape[1] ** 0.5 * (shape[0] == 8) for shape in self._shapes]

    def _adapt(self, index, _, inputs, output):
        down, up = self._weights[index : index + 2]
        return output + (inputs[0].reshape(len(down), -1, down.shape[-1]) @ down.mT @ up.mT).view_as(output)

    def logits(self, weights, tokens):
        self._weights = weights
        with torch.autocast("cpu", enabled=False):  # the smallest Pythias' activations are too large for bfloat16
            return self._model(tokens.flatten(0, 1), use_cache=False).logits


@functools.cache
def model_named(name):
    sizes = {"small": (64, 80, 2), "large": (256, 640, 4)}
    return Llama(*sizes[name]) if name in sizes else Lora(name)


def _losses(logits, samples):
    each = functional.cross_entropy(logits.flatten(0, 1).float(), samples[..., 1:].flatten(), reduction="none")
    return each.view(len(samples), -1).mean(1)


def held_out_loss(model, weights, corpus):
    batches = model.samples(corpus)[: model.held_out].long().view(-1, 1, 32, LENGTH + 1)
    with torch.no_grad():
        losses = [_losses(model.logits([each[None] for each in weights], batch[..., :-1]), batch) for batch in batches]
    return float(sum(losses) / len(losses))


class Stack:
    """Trainers of one speed and one corpus. Each has weights and optimizer state of its own."""

    def __init__(self, model, initial, count, corpus, *, adamw=False, momentum=0.8):
        self._model, self._samples, self.count = model, model.samples(corpus)[HELD_OUT:], count
        self.weights = [nn.Parameter(each.expand(count, *each.shape).clone()) for each in initial]
        hidden = [each for each, is_hidden in zip(self.weights, model.hidden, strict=True) if is_hidden and not adamw]
        others = [each for each in self.weights if not any(each is matrix for matrix in hidden)]
        groups = [{"params": hidden, "muon": True, "momentum": momentum}] * bool(hidden)
        groups.append({"params": others, "muon": False, "betas": (0.9, 0.98)})
        self.optimizer = muon.MuonWithAdamW([group | {"lr": 1.0, "weight_decay": 0.01} for group in groups])
        self.optimizer.in_bfloat16 = True

    def step(self, first, batch, rate):
        """Each trainer takes its next `batch` samples after position `first`."""
        samples = self._samples[torch.arange(first, first + self.count * batch) % len(self._samples)]
        samples = samples.long().view(self.count, batch, -1)
        with torch.autocast("cpu", enabled=BFLOAT16):
            logits = self._model.fast_logits(self.weights, samples[..., :-1])
        gradients = torch.autograd.grad((losses := _losses(logits, samples)).sum(), self.weights)
        self.losses = losses.tolist()
        norms = torch.stack([each.flatten(1).norm(dim=1) for each in gradients]).norm(dim=0).clamp_(min=1)
        for weights, gradient in zip(self.weights, gradients, strict=True):
            weights.grad = (gradient / norms.view(-1, *[1] * (gradient.ndim - 1))).contiguous()
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
