"""Measures the held-out loss of weights that the peer has written out."""

from pathlib import Path
from typing import Any

import msgspec

from potluck.aux.jobs import Worker, work_on_order
from potluck.peer.data.corpus import Corpus
from potluck.peer.startup import slow_imports


class EvaluationOrder(msgspec.Struct):
    weights: str
    blueprint: dict[str, Any]  # packed, by a module that is slow to import
    corpus: Corpus
    step: int


def _evaluate(order: EvaluationOrder, _: Worker) -> object:
    with slow_imports():
        from potluck.peer.checkpoint.archive import Archive
        from potluck.peer.models.factory import Packed
        from potluck.peer.optim import packing
        from potluck.peer.optim.tensors import shared_tensors
        from potluck.peer.tasks.datasets import shelf_of
        from potluck.peer.training.evaluation import evaluate
        from potluck.peer.training.hardware import Hardware
        from potluck.peer.training.samples import Samples

    blueprint = Packed(**order.blueprint).unpacked()
    args, hardware = blueprint.args, Hardware(blueprint.args)
    packing.read_weights(Archive.open(Path(order.weights)), shared_tensors(model := blueprint.model()))
    samples = Samples(blueprint.task, shelf_of(order.corpus, args, blueprint.cache), args.seed).held_out()
    return evaluate(blueprint.task, model.to(hardware.device), samples, hardware, order.step)


if __name__ == "__main__":
    work_on_order(EvaluationOrder, _evaluate)
