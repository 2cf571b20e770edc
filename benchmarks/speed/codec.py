"""The sparse codec on 100M parameters, as a trainer runs it: on one core, and on a GPU if there is one."""

import tempfile
import time
from pathlib import Path

import torch
from msgspec.structs import replace
from report import bars
from workloads import Matrices

from potluck.peer.optim.inner import Inner
from potluck.peer.optim.local import LocalMode
from potluck.peer.optim.tensors import ModelTensors
from potluck.peer.protocol.manifest import Run
from potluck.testing.runs import KEYS, make_run


@torch.no_grad()
def _measure(device, scratch):
    work = Matrices(count=25, width=2000)
    tensors = ModelTensors.of(work.model.to(device))
    run = Run.open(KEYS[0].sign_value(replace(make_run(sync="local").manifest, model=tensors.spec)))
    mode, size = LocalMode(run, tensors, Inner(work.optimizer, tensors.parameters), True, scratch), 10**8
    mode.move_books(torch.device(device))
    seconds = []
    for _ in range(5):
        for parameter in tensors.parameters:
            parameter.add_(torch.randn_like(parameter), alpha=1e-3)
        began = time.perf_counter()
        encoded = mode.prepare(1.0)
        encoded.pack(mode.lane.tick)
        mode.acknowledge(encoded)
        seconds.append(time.perf_counter() - began)
    return {"speed": size / sorted(seconds)[2] / 1e6, "bits": 8 * sum(map(len, encoded.parts)) / (size * 128 / 4096)}


def codec(report):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
            report.add(f"Potluck, {device}", _measure(device, Path(scratch)))
    blocks, began = torch.randn(10**4, 4096), time.perf_counter()
    blocks.abs().topk(128, sorted=False)
    report.add("torch.topk alone, cpu", {"speed": blocks.numel() / (time.perf_counter() - began) / 1e6})
    report.target("million values a second", report.runs["Potluck, cpu"]["speed"], least=100)
    report.target("bits for a value", report.runs["Potluck, cpu"]["bits"], most=9)
    bars(*report.axes(height=1.5), {name: run["speed"] for name, run in report.runs.items()}, "Million values a second")
