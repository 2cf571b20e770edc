"""A run's founding, training and export in this process, with no swarm."""

import itertools

from potluck import TrainingPeerArguments
from potluck.cli import read_command
from potluck.peer.devices.hardware import Hardware
from potluck.peer.models import export_metadata
from potluck.peer.optim import algorithms
from potluck.peer.optim.tensors import trainable_in
from potluck.peer.training.evaluation import evaluate
from potluck.peer.training.forward_backward import ForwardBackward, prepare
from potluck.peer.training.new_run import NewRun
from potluck.peer.training.peer_config import PeerConfig
from potluck.peer.training.samples import Samples
from potluck.testing.swarm import flags


def command(*words, **settings):
    found, values = read_command([*map(str, words), *flags(settings)])
    found.run(values, None)


class Alone:
    def __init__(self, folder, *config, **settings):
        settings = {"device": "cpu", "dataloader_num_workers": 0, "output_dir": folder} | settings
        peer_config = PeerConfig.of(read_command(["peer", *config, *flags(settings)])[1], TrainingPeerArguments)
        new_run = NewRun(
            peer_config.trainer_args, peer_config.sources, peer_config.corpus, folder / "files", folder / "cache"
        )
        self.folder, self.corpus, self.step, self.factory = folder, peer_config.corpus, 0, new_run.factory
        self.task, self.hardware = self.factory.task, Hardware(peer_config.trainer_args)
        self.model = prepare(self.factory.found(peer_config.sources), self.task, self.hardware)
        self.samples = Samples(self.task, new_run.dataset, 0)
        self.forward_backward = ForwardBackward(self.task, self.model, self.hardware, print)
        build = algorithms.from_settings(self.task.args, self.model, self.task.learning_rate)
        self.optimizer = build(list(trainable_in(self.model).values()))

    def train(self, steps):
        stream = self.samples.in_order()
        for _ in range(steps):
            self.forward_backward.compute(list(itertools.islice(stream, self.forward_backward.size)), self.step)
            self.optimizer.step()
            self.step += 1
        return self

    def score(self):
        return evaluate(self.task, self.model, self.samples.held_out(), self.hardware, self.step)

    def export(self):
        self.factory.export(self.model, target := self.folder / "model", stays_here=True)
        (target / export_metadata.NAME).write_bytes(export_metadata.describe(self.step, self.task.args, self.corpus))
        return target
