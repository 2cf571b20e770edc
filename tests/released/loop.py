"""A user's training loop, which runs under a release to write a folder and under this code to resume it.

Weights and gradients are exact, so they are the same on every machine. They repeat, so a large folder packs small.
"""

import json
import os
import queue
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from torch import nn

from potluck import CollaborativeArguments, CollaborativeOptimizer, TrainingPeerArguments, UpdateArguments

BATCH = 4
PERIOD = 384  # divides no power of two, so pieces of a vector that change places are noticed


def pattern(shape, seed):
    places = torch.arange(torch.Size(shape).numel()) % PERIOD + 131 * seed
    return (((37 * places**2 + seed) % 1021 - 510) / 1024).reshape(shape)


def new_model(width):
    """With frozen, tied and unused parameters, and buffers of two types."""
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, width), nn.Linear(width, width))
    model[0].requires_grad_(False)
    model[3].weight = model[2].weight
    model.unused = nn.Parameter(torch.empty(5))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = pattern(parameter.shape, seed)
    return model


def take_batch(seed):
    optimizer.take_samples(BATCH)
    with torch.no_grad():
        model[:2](pattern((BATCH, 4), seed))  # for the running statistics
    for number, (name, parameter) in enumerate(model.named_parameters()):
        if parameter.requires_grad and name != "unused":
            parameter.grad = pattern(parameter.shape, seed + number) / 64
    optimizer.step(batch_size=BATCH, loss=1 / (1 + seed))


def copies(tensors, prefix):
    return {f"{prefix}/{name}": tensor.detach().clone() for name, tensor in tensors}


def shared(prefix):
    with optimizer.shared_weights():
        return copies(model.state_dict().items(), prefix)


def observed():
    found = copies(model.named_parameters(), "own") | shared("shared")
    for name, parameter in model.named_parameters():
        found |= copies(optimizer.state.get(parameter, {}).items(), f"optimizer/{name}")
    return found


def train(until):
    """Leaves one batch unsent."""
    for _ in range(1000):
        take_batch(random.randrange(1000))
        time.sleep(0.3)  # for a step that is due to be made
        if optimizer.global_step >= until:
            return
    raise TimeoutError


options = json.loads(sys.argv[1])
folder, model, steps = Path(options["peer"]["output_dir"]), new_model(options["width"]), queue.Queue()
with CollaborativeOptimizer(
    model,
    lambda params: torch.optim.AdamW(params, lr=1e-2, weight_decay=0.1),
    CollaborativeArguments(**options["rounds"]),
    TrainingPeerArguments(**options["peer"]),
    UpdateArguments(total_steps=100, warmup_steps=2, lr_scheduler_type="cosine", max_grad_norm=1.0),
    on_step=steps.put,
) as optimizer:
    if "until" in options:
        train(options["until"])
    seen = observed()
    if "batches" in options:  # those that the next step lacks
        for seed in range(options["batches"]):
            take_batch(seed)
        steps.get(timeout=30)
        seen |= shared("next")
    save_file(seen, folder / "seen.safetensors")
    if options.get("killed"):
        for process in psutil.Process().children(recursive=True):
            process.kill()
        os.kill(os.getpid(), signal.SIGKILL)
