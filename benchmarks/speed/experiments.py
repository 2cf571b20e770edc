"""Simulated runs on every core: each side at its best learning rate, and losses turned into times."""

import hashlib
import json
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from statistics import mean

import numpy as np
from report import RUNS

_RATE_STEP, _MOST_RATES = 1.5, 4  # in each direction
_POOL = ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn"))


def measured(run, job, **more):
    name = f"{run.__name__} {job} {sorted(more.items())}"
    path = RUNS / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        figures = _POOL.submit(run, job, **more).result()
        RUNS.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(figures | {"run": name}))
    figures = json.loads(path.read_text())
    del figures["run"]
    return figures | {"loss": figures["loss"] if math.isfinite(figures["loss"]) else math.inf, "rate": job.rate}


def over_seeds(run, job, seeds, **more):
    """The first seed's figures, with the mean loss."""
    runs = [measured(run, replace(job, seed=seed), **more) for seed in range(seeds)]
    return runs[0] | {"loss": mean(each["loss"] for each in runs), "losses": [each["loss"] for each in runs]}


def tuned(run, job, seeds=1, **more):
    """On the first seed, the rate is moved from the job's until both neighbours are worse."""

    def at(rung):
        return replace(job, rate=float(f"{job.rate * _RATE_STEP**rung:.2g}"))

    best = 0
    for way in (1, -1):
        while abs(best) < _MOST_RATES and best * way >= 0:
            if measured(run, at(best + way), **more)["loss"] >= measured(run, at(best), **more)["loss"]:
                break
            best += way
    return over_seeds(run, at(best), seeds, **more)


def together(report, experiments):
    """Functions by name, whose figures are reported as they come."""
    with ThreadPoolExecutor(8) as threads:
        futures = {name: threads.submit(experiment) for name, experiment in experiments.items()}
        return {name: report.add(name, future.result()) for name, future in futures.items()}


def needed(curve, loss):
    """The amount at which a curve of losses by amount reaches `loss`. Beyond its ends it goes on as a power law."""
    amounts, losses = (np.log(each) for each in zip(*sorted(curve.items()), strict=True))
    last = min(max(int(np.searchsorted(-losses, -math.log(loss))), 1), len(losses) - 1)
    share = (math.log(loss) - losses[last - 1]) / (losses[last] - losses[last - 1])
    return math.exp(amounts[last - 1] + share * (amounts[last] - amounts[last - 1]))
