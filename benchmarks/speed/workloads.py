"""What the benchmarks' trainers train."""

import random
import tempfile
from pathlib import Path

import torch

from potluck import HFTrainerArguments
from potluck.peer.data.builtin import STDLIB
from potluck.peer.data.corpus import Corpus
from potluck.peer.devices.hardware import Hardware
from potluck.peer.models import loading
from potluck.peer.optim import algorithms
from potluck.peer.tasks.causal import CausalLM
from potluck.peer.tasks.datasets import open_dataset
from potluck.peer.training.evaluation import evaluate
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
        loading.quiet_transformers()
        self.args = args = HFTrainerArguments(
            **{"seq_length": 64, "dataloader_num_workers": 0, "per_device_eval_batch_size": 64, **settings}
        )
        self.batch_size, self._hardware = args.per_device_train_batch_size, Hardware(args)
        self._task = CausalLM(args, loading.load_tokenizer("builtin:bytes"))
        self.model = loading.new_model(self._task, loading.load_config(str(config))).train()
        self.optimizer = algorithms.from_settings(args, self.model)
        body = self.model.model
        self.fragments = [
            torch.nn.ModuleList([body.embed_tokens, body.layers[0], body.layers[1].self_attn, body.norm]),
            torch.nn.ModuleList(
                [*(m for name, m in body.layers[1].named_children() if name != "self_attn"), *body.layers[2:]]
            ),
        ]
        self._samples = Samples(self._task, open_dataset(Corpus("builtin", (STDLIB,)), args, CACHE), args.seed)
        # All at hand, so that no system is timed while it tokenizes, and each can use positions of its own.
        self._pass = self._samples.first(self._samples.count())

    def backward(self, positions):
        samples = [self._pass[position % len(self._pass)] for position in positions]
        self._task.loss(self.model, self._task.collate(samples)).backward()

    def held_out_loss(self):
        return evaluate(self._task, self.model, self._samples.held_out(), self._hardware).loss
