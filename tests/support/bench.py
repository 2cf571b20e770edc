"""One batch's forward and backward pass of a tiny model, under a machine's settings."""

import numpy as np
import pytest
import torch

from potluck.peer.devices.hardware import Hardware
from potluck.peer.training.forward_backward import ForwardBackward, prepare

from support import tiny


class Bench:
    def __init__(self, ballast=0, kind="llama", layers=1, **settings):
        """Each sample in a pass takes `ballast` bytes more."""
        exact = {} if settings.keys() & {"precision", "fp16", "bf16"} else {"precision": "float32"}
        self.task, self.told = (
            tiny.task(task="instruction", **{"per_device_train_batch_size": 8} | exact | settings),
            [],
        )
        self.hardware = Hardware(self.task.args)
        steady = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "n_layer": layers}
        model = tiny.model(self.task, kind, **steady if kind == "gpt2" else {"num_hidden_layers": layers})
        self.model = prepare(model, self.task, self.hardware)
        records = [self.task.clean({"prompt": "red " * n, "completion": "cat " * (9 - n)}) for n in range(1, 9)]
        self.samples = list(self.task.samples(records, np.random.RandomState(0)))
        self.forward_backward = ForwardBackward(
            self.task, self.model, self.hardware, lambda event, *_, **more: self.told.append((event, more.get("size")))
        )
        self.model.lm_head.register_forward_pre_hook(lambda _, inputs: self._weigh_down(len(inputs[0]) * ballast))

    def _weigh_down(self, count):
        torch.empty(count, dtype=torch.uint8, device=self.hardware.device)

    def gradient(self):
        result = self.forward_backward.compute(self.samples)
        gradient = torch.cat([parameter.grad.flatten().cpu() for parameter in self.model.parameters()])
        assert (result.weight, result.grad_norm) == (36 + 8, pytest.approx(float(gradient.norm()), rel=1e-4))
        return gradient

    def outgrow_fp16(self):
        """As a model trained in bfloat16 can: a layer's output is huge, and the next norm brings it back."""
        self.model.model.layers[0].mlp.down_proj.weight.data *= 1e9
        return self
