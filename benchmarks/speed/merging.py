"""What merging at reducers costs 16 peers in held-out loss, against gathering every contribution whole.

A real swarm of 16 always merges, so this is one process that drives the real mode and codec for each peer in turn.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from msgspec.structs import replace
from report import bars
from workloads import Language

from potluck.peer.compression import merging as merges
from potluck.peer.compression.scheme import Scheme, shares_of
from potluck.peer.optim.inner import Inner
from potluck.peer.optim.local import LocalMode
from potluck.peer.optim.tensors import ModelTensors
from potluck.peer.protocol.manifest import Run
from potluck.testing.runs import KEYS, A, make_run, make_step, member

PEERS, ROUNDS, LOCAL_STEPS, BATCH = 16, 20, 15, 2


def _train(most_gathered):
    torch.set_num_threads(1)
    merges.MOST_GATHERED, peers, position = most_gathered, [], 0
    for _ in range(PEERS):
        work = Language(optim="muon", muon_momentum=0.8, learning_rate=8e-3)
        tensors = ModelTensors.of(work.model)
        run = Run.open(KEYS[0].sign_value(replace(make_run(sync="local").manifest, model=tensors.spec)))
        inner = Inner(work.optimizer, tensors.parameters)
        peers.append((work, LocalMode(run, tensors, inner, True, Path(tempfile.gettempdir()))))
    scheme, record = Scheme(run), make_step(*[member(A, 1)] * PEERS).record
    for done in range(ROUNDS):
        for work, mode in peers:
            for _ in range(LOCAL_STEPS):
                work.backward(range(position, position := position + BATCH))
                mode.take_gradients(BATCH, 1 - done / ROUNDS, norm=0.0)  # this run does not clip
                work.model.zero_grad()
        with torch.no_grad():
            contributions = [mode.prepare(1.0) for _, mode in peers]
            for contribution in contributions:
                contribution.pack(mode.lane.tick)
            parts = enumerate(zip(*(contribution.parts for contribution in contributions), strict=True))
            result = [scheme.reduce(index, sent, shares_of(record.members)).part for index, sent in parts]
            for (_, mode), contribution in zip(peers, contributions, strict=True):
                mode.apply(record, result)
                mode.acknowledge(contribution)
                mode.refresh_model()
    with torch.no_grad(), mode.showing_shared():
        return {"loss": work.held_out_loss(), "result_bytes": sum(map(len, result))}


def merging(report):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        merged, gathered = pool.map(_train, (merges.MOST_GATHERED, PEERS))
    cost = report.add("Potluck, merged", merged)["loss"] / report.add("Gathered whole", gathered)["loss"] - 1
    report.target("the cost of merging, in held-out loss", cost, most=0.01)
    bars(*report.axes(height=1.5), {name: run["loss"] for name, run in report.runs.items()}, "Held-out loss", "{:.3f}")
