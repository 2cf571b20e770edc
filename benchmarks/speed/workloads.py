"""What the benchmarks' trainers train."""

import random
import tempfile
from pathlib import Path

import torch

from potluck import HFTrainerArguments
from potluck.peer.optimizer import algorithms
from potluck.peer.training import models
from potluck.peer.training.corpus import STDLIB, Corpus
from potluck.peer.training.evaluation import evaluate, held_out_samples
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.samples import Samples

ROOT = Path(__file__).parents[2]
CACHE = Path(tempfile.gettempdir()) / "potluck-bench-tokens"


class Matrices:
    """Square matrices whose gradients are noise. That costs no time, so a batch takes what it is paced to."""

    batch_size, max_grad_norm = 1, 0.0

    def __init__(self, count=10, width=1000):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(count)))
        self.fragments = [self.model[: count // 2], self.model[count // 2 :]]
        torch.seed()
        self._noise, self._size = torch.randn(2 * width**2), width**2

    def optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    def backward(self, positions):
        for parameter in self.model.parameters():
            start = random.randrange(self._size)
            parameter.grad = self._noise[start : start + self._size].view_as(parameter)


class Language:
    """A byte-level Llama on the standard library's source, built as `potluck peer` builds it."""

    max_grad_norm = 1.0

    def __init__(self, config=ROOT / "configs" / "tiny-llama.json", **settings):
        models.quiet_transformers()
        self.args = args = HFTrainerArguments(**{"seq_length": 64, "per_device_eval_batch_size": 64, **settings})
        self.batch_size, self._hardware = args.per_device_train_batch_size, Hardware(args)
        self.model = models.new_model(models.load_config(str(config), CACHE), args.seed).train()
        self.optimizer = algorithms.from_settings(args, self.model)
        body = self.model.model
        self.fragments = [
            torch.nn.ModuleList([body.embed_tokens, body.layers[0], body.layers[1].self_attn, body.norm]),
            torch.nn.ModuleList(
                [*(m for name, m in body.layers[1].named_children() if name != "self_attn"), *body.layers[2:]]
            ),
        ]
        self._text = Corpus.find([STDLIB], "utf-8"), models.load_tokenizer("builtin:bytes", CACHE), CACHE
        self._samples = Samples.load(
            *self._text, seq_length=args.seq_length, eval_fraction=args.eval_fraction, held_out=False, workers=0
        )

    def backward(self, positions):
        self._hardware.loss(self.model, self._samples.batch(self._samples.at(positions, self.args.seed))).backward()

    def held_out_loss(self):
        return evaluate(self.model, held_out_samples(*self._text, self.args), self.args, self._hardware).loss
