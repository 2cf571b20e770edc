"""Measures the held-out loss of weights that the peer has written out."""

from pathlib import Path
from typing import Any

import msgspec

from potluck.aux.jobs import Worker, work_on_order
from potluck.peer.data.corpus import Corpus
from potluck.peer.startup import slow_imports


class EvaluationOrder(msgspec.Struct):
    weights: str
    factory: dict[str, Any]  # packed, by a module that is slow to import
    corpus: Corpus
    step: int


def _evaluate(order: EvaluationOrder, _: Worker) -> object:
    with slow_imports():
        from potluck.peer.checkpoint.archive import Archive
        from potluck.peer.devices.hardware import Hardware
        from potluck.peer.models.factory import Packed
        from potluck.peer.optim import packing
        from potluck.peer.optim.tensors import shared_tensors
        from potluck.peer.tasks.datasets import open_dataset
        from potluck.peer.training.evaluation import evaluate
        from potluck.peer.training.samples import Samples

    factory = Packed(**order.factory).unpacked()
    args, hardware = factory.args, Hardware(factory.args)
    packing.read_weights(Archive.open(Path(order.weights)), shared_tensors(model := factory.model()))
    samples = Samples(factory.task, open_dataset(order.corpus, args, factory.cache), args.seed).held_out()
    return evaluate(factory.task, model.to(hardware.device), samples, hardware, order.step)


if __name__ == "__main__":
    work_on_order(EvaluationOrder, _evaluate)
