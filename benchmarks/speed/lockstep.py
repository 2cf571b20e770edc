"""Whole runs in one process, on a simulated clock. Each returns its held-out loss and what else it has measured.

Time is counted in batches of the fastest trainer. A budget is the bits for each parameter that an uplink carries in
that time, and a downlink carries five times as many. Only the payload counts.
"""

import itertools
import math
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace
from stacks import Stack, held_out_loss, model_named
from torch import nn

from potluck.peer.compression import scheme as schemes
from potluck.peer.compression.dense import Float16
from potluck.peer.compression.scheme import weights_of
from potluck.peer.compression.sparse import BLOCK, Sparse
from potluck.peer.config.command_arguments import DOWNLINK
from potluck.peer.optim.inner import Inner
from potluck.peer.optim.local import LocalMode
from potluck.peer.optim.tensors import ModelTensors
from potluck.peer.protocol.exchange import with_agreement
from potluck.peer.protocol.gain import gain_for
from potluck.peer.protocol.history import Member, Offence, Record, Work
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.tuning import plan_next
from potluck.peer.protocol.validation import PAST_STEPS, Validator
from potluck.testing.runs import HASH, KEYS, make_run

TIGHT, ROOMY = 0.04, 4.0
_BATCH_SECONDS, _WARMUP = 2.0, 30
schemes._FEWEST_PARTS = 1  # which changes no value, and spares a tiny model most of the calls


@dataclass(frozen=True)
class Job:
    model: str = "small"
    corpus: str = "python"
    batch: int = 2  # of each trainer
    time: int = 1600
    rate: float = 8e-3
    seed: int = 0

    def start(self):
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        model = model_named(self.model)
        torch.manual_seed(self.seed)
        return model, model.initial(), itertools.count(self.seed * 100_000)

    def rate_at(self, done):
        return self.rate * max(min((done + 1) / min(_WARMUP, self.time / 10), 1 - done / self.time), 0)


def _take(positions, count):
    return min(itertools.islice(positions, count))


def one_process(job, momentum=0.9):
    """A lone machine, or per-step sync if the batch is that of all the peers."""
    model, initial, positions = job.start()
    stack = Stack(model, initial, 1, job.corpus, momentum=momentum)
    for done in range(job.time):
        stack.step(_take(positions, job.batch), job.batch, job.rate_at(done))
    return {"loss": held_out_loss(model, [each[0] for each in stack.weights], job.corpus)}


def published(job, peers, steps, outer_rate=1.0, outer_momentum=0.0, top_k=None, adamw=True, budget=TIGHT):
    """DiLoCo, MuLoCo or SparseLoCo: so many local steps, and then an exchange during which nobody computes."""
    model, initial, positions = job.start()
    stack = Stack(model, initial, peers, job.corpus, adamw=adamw)
    codec, shared = Sparse(top_k) if top_k else Float16(), torch.cat([each.flatten() for each in initial])
    error, momentum = torch.zeros(peers, len(shared) + -len(shared) % BLOCK), torch.zeros_like(shared)
    rounds = max(round(job.time / (steps + 8 * codec.most_bytes(len(shared)) / len(shared) / budget)), 1)
    steps = round(job.time / rounds - 8 * codec.most_bytes(len(shared)) / len(shared) / budget)
    for done in range(rounds * steps):
        stack.step(_take(positions, peers * job.batch), job.batch, job.rate_at(done * job.time / (rounds * steps)))
        if (done + 1) % steps == 0:
            with torch.no_grad():
                error.mul_(0.95)[:, : len(shared)] += torch.cat([each.flatten(1) for each in stack.weights], 1) - shared
                error -= (sent := codec.dequantize(codec.quantize(error.view(-1))).view_as(error))
                change = sent.mean(0)[: len(shared)]
                shared += outer_rate * (change + outer_momentum * momentum.mul_(outer_momentum).add_(change))
                for weights, new in zip(stack.weights, shared.split([each.numel() for each in initial]), strict=True):
                    weights.copy_(new.view(weights.shape[1:]))
    return {"loss": held_out_loss(model, [each[0] for each in stack.weights], job.corpus), "rounds": rounds}


class _Trainer:
    """One slice of a stack, under the real LocalMode."""

    def __init__(self, name, stack, index, speed, settings, folder):
        self.name, self.speed, self.batches, self._stack, self._index = name, speed, 0, stack, index
        tensors = ModelTensors.of(nn.ParameterList(each.data[index] for each in stack.weights))
        manifest = make_run(sync="local", **settings).manifest
        self.run = Run.open(KEYS[0].sign_value(replace(manifest, model=tensors.spec)))
        self.mode = LocalMode(self.run, tensors, Inner(torch.optim.SGD, tensors.parameters), True, folder)

    def prepare(self, batch):
        for own, stacked in zip(self.mode.tensors.parameters, self._stack.weights, strict=True):
            state = self._stack.optimizer.state[stacked]
            self.mode.inner.optimizer.state[own] = {key: each[self._index] for key, each in state.items() if each.ndim}
        self.sent = self.mode.prepare(samples := self.batches * batch)
        self.sent.pack(self.mode.lane.tick)
        self.parts = list(self.sent.parts)
        loss = self._stack.losses[self._index]
        return Work(1, samples, samples, loss, (), self.batches, self.sent.norm, self.sent.carried)

    def spoil(self, work, fault):
        """With a factor on its honest change, or with noise of so many times its norm."""
        scheme, (kind, factor) = self.mode.scheme, fault
        pieces = list(map(scheme.codec.decode, self.parts, scheme.sizes))
        pieces = [each[torch.randperm(len(each))] for each in pieces] if kind == "noise" else pieces
        self.parts[:-1] = [scheme.codec.encode(factor * each) for each in pieces]
        return replace(work, norm=abs(factor) * work.norm)


class _Swarm:
    """The real contributions, screening, merge and plans, with a leader that does nothing else."""

    def __init__(self, job, groups, settings, budget, server, fault, folder):
        self.model, initial, self._positions = job.start()
        self._job, self._server, self._fault = job, server, fault
        self._stacks = {Stack(self.model, initial, count, corpus): speed for count, speed, corpus in groups}
        places = [(stack, index, speed) for stack, speed in self._stacks.items() for index in range(stack.count)]
        self.trainers = [_Trainer(f"peer{rank}", *place, settings, folder) for rank, place in enumerate(places)]
        self._run, self.done = self.trainers[0].run, 0
        self._uplink = budget * sum(each.numel() for each in initial) / _BATCH_SECONDS / 1e6
        self.records = [Record(0, HASH, "leader", (), HASH, 1.0, 0, ())]

    def compute(self):
        """One batch's time."""
        with torch.no_grad():
            for trainer in self.trainers:
                trainer.mode.refresh_model()
        self.done += 1
        for stack, speed in self._stacks.items():
            if self.done % round(1 / speed) == 0:
                first = _take(self._positions, stack.count * self._job.batch)
                stack.step(first, self._job.batch, self._job.rate_at(self.done - 1))
        for trainer in self.trainers:
            trainer.batches += self.done % round(1 / trainer.speed) == 0

    @property
    def is_due(self):
        """To the nearest batch, since real trainers do not all finish theirs at one moment."""
        batches, more = (sum(getattr(each, name) for each in self.trainers) for name in ("batches", "speed"))
        return batches and (batches + more / 2) * self._job.batch > self._run.target_after(self.records[-1])

    def _group(self):
        works = {each.name: each.prepare(self._job.batch) for each in self.trainers if each.batches}
        if self._fault:
            works[self.trainers[-1].name] = self.trainers[-1].spoil(works[self.trainers[-1].name], self._fault)
        validator = Validator(self.records[-PAST_STEPS:], local=True, target=self._run.target_after(self.records[-1]))
        found = validator.judge(works, dict.fromkeys(works, 3), len(self.trainers))
        share, members = 0.0 if self._server else 1 / len(self.trainers), []
        for each in self.trainers:
            figures = {"rate": each.speed * self._job.batch / _BATCH_SECONDS, "share": share, "bandwidth": self._uplink}
            outlier = found[each.name].outlier if each.batches else None
            members.append(Member(each.name, True, not self._server, works.get(each.name), outlier=outlier, **figures))
            each.batches = 0
        members += [Member("server", False, True, share=1.0, bandwidth=1e6 * self._uplink)] * self._server
        return members, {name: Offence(name, each.offence) for name, each in found.items() if each.offence}

    @torch.no_grad()
    def exchange(self):
        """Returns the step's record and its result."""
        parent = self.records[-1]
        for trainer in self.trainers:
            trainer.mode.follow(parent)
        members, offences = self._group()
        senders = [each for each, member in zip(self.trainers, members, strict=False) if member.work]
        scheme, weights = senders[0].mode.scheme, weights_of(members, compares_all=True)
        reduced = [scheme.reduce(i, [each.parts[i] for each in senders], weights) for i in range(scheme.part_count)]
        members = with_agreement(members, [each.products for each in reduced])
        own, whole = max(sum(map(len, each.parts)) for each in senders), sum(len(each.part) for each in reduced)
        back, count = max(whole - own * scheme.merge.gathers(len(senders)), 0), len(self.trainers)
        sent = max(own, back / DOWNLINK) if self._server else (own + back) * (count - 1) / count
        norm, total = math.sqrt(sum(each.squares for each in reduced)), sum(m.work.samples for m in members if m.work)
        record = Record(parent.step + 1, HASH, "leader", tuple(members), HASH, 1.0, parent.total_samples + total, ())
        gain = gain_for(members, norm, parent.members) if self._run.rules.compression == "sparse" else None
        record = replace(record, offences=offences, gain=gain, exchange_seconds=8 * sent / self._uplink / 1e6)
        self.records.append(replace(record, plan=plan_next(self._run, [*self.records[-64:], record])))
        return self.records[-1], [each.part for each in reduced]

    @torch.no_grad()
    def apply(self, record, result):
        for trainer in self.trainers:
            trainer.mode.apply(record, result)
            if trainer.name in record.works:
                trainer.mode.acknowledge(trainer.sent)


def swarm(job, peers=4, budget=TIGHT, *, groups=None, server=True, fault=None, **settings):
    """Potluck. `groups` has the count, speed and corpus of unequal trainers. Without a `server` all of them reduce."""
    groups = groups or [(peers, 1, job.corpus)]
    settings = {"target_batch_size": "auto", "sparse_top_k": "auto"} | settings
    with tempfile.TemporaryDirectory() as folder:
        run, now = _Swarm(job, groups, settings, budget, server, fault, Path(folder)), 0.0
        while run.done < job.time:
            while not run.is_due and run.done < job.time:
                run.compute()
            record, result = run.exchange()
            now = max(now, run.done) + record.exchange_seconds / _BATCH_SECONDS
            while run.done < min(now - 1, job.time):
                run.compute()
            if run.done < job.time:  # the batch in which the result arrives was begun without it
                run.compute()
            run.apply(record, result)
            now = max(now, run.done)
        weights, last = list(run.trainers[0].mode.shared_parameters()), run.records[len(run.records) // 2]
    losses = {corpus: held_out_loss(run.model, weights, corpus) for _, _, corpus in groups}
    named = [(name, record.step) for record in reversed(run.records) for name in record.offences]
    return {
        "loss": statistics.mean(losses.values()),
        "steps": len(run.records) - 1,
        "gain": last.gain,
        "layout": last.layout and [last.layout.top_k, last.layout.result_top_k, last.layout.fragments],
        "named": dict(named),  # at first
        **(losses if len(losses) > 1 else {}),
    }
