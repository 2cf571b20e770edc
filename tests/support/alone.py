"""A run's founding, training and export in this process, with no swarm."""

import itertools

from potluck import TrainingPeerArguments
from potluck.cli import read_command
from potluck.peer.models import export_metadata
from potluck.peer.optim import algorithms
from potluck.peer.optim.tensors import trainable_in
from potluck.peer.training.evaluation import evaluate
from potluck.peer.training.forward_backward import ForwardBackward, prepare
from potluck.peer.training.founding import Founding
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.plan import Plan
from potluck.peer.training.samples import Samples
from potluck.testing.swarm import flags


def command(*words, **settings):
    found, values = read_command([*map(str, words), *flags(settings)])
    found.run(values, None)


class Alone:
    def __init__(self, folder, *config, **settings):
        settings = {"device": "cpu", "dataloader_num_workers": 0, "output_dir": folder} | settings
        plan = Plan.of(read_command(["peer", *config, *flags(settings)])[1], TrainingPeerArguments)
        founding = Founding(plan.trainer_args, plan.sources, plan.corpus, folder / "files", folder / "cache")
        self.folder, self.corpus, self.step, self.blueprint = folder, plan.corpus, 0, founding.blueprint
        self.task, self.hardware = self.blueprint.task, Hardware(plan.trainer_args)
        self.model = prepare(self.blueprint.found(plan.sources), self.task, self.hardware)
        self.samples = Samples(self.task, founding.shelf, 0)
        self.learner = ForwardBackward(self.task, self.model, self.hardware, print)
        build = algorithms.from_settings(self.task.args, self.model, self.task.learning_rate)
        self.optimizer = build(list(trainable_in(self.model).values()))

    def train(self, steps):
        stream = self.samples.in_order()
        for _ in range(steps):
            self.learner.learn(list(itertools.islice(stream, self.learner.size)), self.step)
            self.optimizer.step()
            self.step += 1
        return self

    def score(self):
        return evaluate(self.task, self.model, self.samples.held_out(), self.hardware, self.step)

    def export(self):
        self.blueprint.export(self.model, target := self.folder / "model", stays_here=True)
        (target / export_metadata.NAME).write_bytes(export_metadata.describe(self.step, self.task.args, self.corpus))
        return target
