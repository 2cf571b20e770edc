"""A CollaborativeOptimizer in the test's own process."""

import torch

from potluck import CollaborativeArguments, CollaborativeOptimizer, TrainingPeerArguments, UpdateArguments
from potluck.testing.swarm import LOOPBACK, read_lines
from potluck.testing.toy import loss_at


def adamw(params):
    return torch.optim.AdamW(params, lr=1e-2)


def collaborate(model, folder, optimizer=adamw, peer=None, update=None, **rounds):
    return CollaborativeOptimizer(
        model,
        optimizer,
        CollaborativeArguments(**{"target_batch_size": 8, **rounds}),
        TrainingPeerArguments(output_dir=folder, host_maddrs=LOOPBACK, **(peer or {})),
        UpdateArguments(**(update or {})),
    )


def train(model, optimizer, batches, first=0):
    for batch in range(first, first + batches):
        loss_at(model, range(4 * batch, 4 * batch + 4))[0].backward()
        optimizer.step(batch_size=4)


def events(folder, name):
    return [event for event in read_lines(folder / "events.jsonl") if event["event"] == name]
