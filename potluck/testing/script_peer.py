"""A user's own training loop, with a model that has every awkward kind of tensor. It has no main guard on purpose."""

import contextlib
import gc
import itertools
import json
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from potluck import CollaborativeArguments, CollaborativeOptimizer, TrainingPeerArguments, UpdateArguments
from potluck.peer.checkpoint import archive
from potluck.peer.compression.dense import Float16
from potluck.peer.optim import device
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.testing.toy import DEVICE, Toy, loss_at

gc.disable()  # starts and ends a second sooner
options = json.loads(sys.argv[1])
logging.basicConfig(level=logging.INFO)
torch.set_num_threads(options.get("threads", 1))
archive.SHARD_BYTES = options.get("shard_bytes", archive.SHARD_BYTES)
model = Toy(options.get("batch_norm", True), options.get("width", 96)).to(options.get("device", DEVICE))

if delay := options.get("encoding_seconds"):  # for each chunk, as a large model's would take
    quantize = Float16.quantize
    device._HOST_CHUNK_VALUES = 1

    def slowly(*arguments: Any) -> Any:
        time.sleep(delay)
        return quantize(*arguments)

    Float16.quantize = slowly  # type: ignore[method-assign, assignment]

folder = Path(options["peer"]["output_dir"])
collab_args, peer_args = CollaborativeArguments(**options["rounds"]), TrainingPeerArguments(**options["peer"])


def make_optimizer(params: Any) -> torch.optim.Optimizer:
    if options.get("sgd"):  # whose local steps, unlike AdamW's, grow with the gradients
        return torch.optim.SGD(params, lr=1e-3)
    adamw = torch.optim.AdamW(params, lr=3e-3, weight_decay=0.1, fused=options.get("fused"))
    if error := options.get("step_error"):  # as another kind of device has, only larger
        adamw.register_step_post_hook(lambda *_: torch._foreach_mul_([p.data for p in params], 1 + error))
    return adamw


@contextlib.contextmanager
def prepared() -> Iterator[Bootstrap]:
    """The command reads the run first, and then takes its time over the model and the data."""
    with Bootstrap(peer_args, collab_args, trains=True) as bootstrap:
        bootstrap.connect()
        deadline = time.monotonic() + 600
        while not (folder / "prepared").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        yield bootstrap


with (
    prepared() if options.get("prepares") else contextlib.nullcontext() as bootstrap,
    CollaborativeOptimizer(
        model,
        optimizer=make_optimizer,
        collab_args=collab_args,
        peer_args=peer_args,
        bootstrap=bootstrap,
        update_args=UpdateArguments(**options["update"]),
    ) as optimizer,
):
    for size in itertools.islice(itertools.cycle(options.get("batch_sizes", [4])), 100_000):
        if optimizer.finished or (folder / "leave").exists():
            break
        if (folder / "nudge").exists():
            (folder / "nudge").unlink()
            model.head.bias.data += 1
        loss, weight = loss_at(model, optimizer.take_samples(size))
        loss = loss * torch.nan if optimizer.global_step == options.get("not_finite_from") else loss
        (loss * options["gradient_scale"] if "gradient_scale" in options else loss).backward()
        torch.empty(options.get("activation_bytes", 0), dtype=torch.uint8, device=loss.device)
        time.sleep(options.get("seconds", 0.01))
        with (folder / "computed").open("a") as tally:
            tally.write("." * size)
        optimizer.step(batch_size=size, weight=weight, loss=loss)

save_file(
    {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}, folder / "final.safetensors"
)
gc.freeze()
