"""Measures the held-out loss of weights that the peer has written out."""

from pathlib import Path
from typing import Any

import msgspec

from potluck.aux.jobs import Worker, work_on_order
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.startup import slow_imports
from potluck.peer.training.corpus import Corpus


class Order(msgspec.Struct):
    weights: str
    run_files: str
    cache: str
    settings: dict[str, Any]
    texts: list[str]
    encoding: str


def _evaluate(order: Order, _: Worker) -> tuple[float, int]:
    with slow_imports():
        from potluck.peer.optimizer import packing
        from potluck.peer.training import models
        from potluck.peer.training.evaluation import evaluate, held_out_samples
        from potluck.peer.training.hardware import Hardware

    args, run_files = HFTrainerArguments.pick(order.settings), Path(order.run_files)
    shards = (packing.unshard([path.read_bytes()]) for path in Path(order.weights).iterdir())
    hardware, model = Hardware(args), models.run_model_with(shards, run_files, args.seed)
    corpus = Corpus((), tuple(map(Path, order.texts)), order.encoding)
    samples = held_out_samples(corpus, models.run_tokenizer(run_files), Path(order.cache), args)
    score = evaluate(model.to(hardware.device), samples, args, hardware)
    return score.loss, score.tokens


if __name__ == "__main__":
    work_on_order(Order, _evaluate)
