"""What each added peer is worth, in simulated runs with the real codec, merge and plans."""

import math
from dataclasses import replace
from functools import partial

from experiments import measured, needed, together, tuned
from lockstep import ROOMY, TIGHT, Job, one_process, published, swarm
from report import OURS, THEIRS, bars

SEEDS = 3
SMALL = Job()
_BUDGETS = {"tight": TIGHT, "roomy": ROOMY}
_STEPS_BY_BATCH = {
    2: (1600,),
    4: (800, 1600),
    8: (400, 800, 1600, 3200),
    16: (800, 1600, 3200),
    32: (400, 800, 1600),
}


class Yardstick:
    """Runs of one process, each with a schedule of its own length. Per-step sync is one with all the peers' batches."""

    def __init__(self, report, job, steps_by_batch, seeds):
        def rate(batch, steps):  # where the search begins
            return job.rate * (batch / job.batch) ** 0.25 * (job.time / steps) ** 0.4 * 0.75

        jobs = {
            f"{job.model}, one process, {steps} batches of {batch}": replace(
                job, batch=batch, time=steps, rate=rate(batch, steps)
            )
            for batch, lengths in steps_by_batch.items()
            for steps in lengths
        }
        runs = together(report, {name: partial(tuned, one_process, each, seeds) for name, each in jobs.items()})
        self._job, self._losses = job, {(each.batch, each.time): runs[name]["loss"] for name, each in jobs.items()}

    def _synchronised(self, peers):
        return {steps: loss for (batch, steps), loss in self._losses.items() if batch == peers * self._job.batch}

    def speed_up(self, loss, time):
        """Over one machine, which takes the best of the batches for each number of samples."""
        best = {}
        for (batch, steps), reached in self._losses.items():
            best[batch * steps] = min(best.get(batch * steps, math.inf), reached)
        return needed(best, loss) / self._job.batch / time

    def judge(self, peers, experiment, time=None):
        figures, time = experiment(), time or self._job.time
        figures["speed_up"] = self.speed_up(figures["loss"], time)
        if len(curve := self._synchronised(peers)) > 1:
            figures["token_efficiency"] = needed(curve, figures["loss"]) / time
        return figures

    def synchronised_speed_up(self, peers):
        return self.speed_up(self._synchronised(peers)[self._job.time], self._job.time)


def _small_yardstick(report):
    return Yardstick(report, SMALL, _STEPS_BY_BATCH, SEEDS)


def scaling(report):
    yardstick, counts = _small_yardstick(report), (1, 4, 16)
    sides = {
        f"{name}, {peers}": (peers, partial(tuned, swarm, SMALL, SEEDS, peers=peers, budget=budget))
        for name, budget in _BUDGETS.items()
        for peers in counts
    }
    runs = together(report, {name: partial(yardstick.judge, *side) for name, side in sides.items()})
    at_best = {peers: replace(SMALL, rate=runs[f"tight, {min(peers, 16)}"]["rate"]) for peers in (4, 16, 64)}
    sides = {"tight, 64": (64, partial(measured, swarm, at_best[64], peers=64))}
    for peers in (4, 16):
        sides[f"tight, no server, {peers}"] = peers, partial(measured, swarm, at_best[peers], peers=peers, server=False)
    runs |= together(report, {name: partial(yardstick.judge, *side) for name, side in sides.items()})
    synchronised = [report.add(f"sync, {n}", {"speed_up": yardstick.synchronised_speed_up(n)}) for n in counts]

    (axes,) = report.axes(height=3.6)
    axes.plot(counts, [each["speed_up"] for each in synchronised], "o:", color=THEIRS, label="Sync at every step")
    for name, style, label in (("roomy", "o--", "100 times a home uplink"), ("tight", "o-", "a home uplink")):
        found = {n: runs[f"{name}, {n}"]["speed_up"] for n in (*counts, 64) if f"{name}, {n}" in runs}
        axes.plot(list(found), list(found.values()), style, color=OURS, label=f"Potluck, {label}")
    unaided = [runs[name]["speed_up"] for name in ("tight, 1", "tight, no server, 4", "tight, no server, 16")]
    axes.plot(counts, unaided, "s-.", color=OURS, alpha=0.6, label="The same without a server")
    for peers, speed_up in list(found.items())[1:]:
        axes.annotate(f"{speed_up:.1f}", (peers, speed_up), (8, -6), textcoords="offset points")
    axes.set(xscale="log", xlabel="Trainers", ylabel="Times as fast as one machine", ylim=(0, None))
    axes.set_xticks(list(found), map(str, found))
    axes.minorticks_off()
    axes.legend()


def methods(report):
    """Sixteen peers within the tight budget. Each method has its best of these settings, and then its best rate."""
    dense = [{"steps": steps, "outer_rate": 0.7, "outer_momentum": each} for steps, each in ((100, 0), (100, 0.5))]
    sparse = [{"steps": 15, "top_k": 128, "outer_rate": rate} for rate in (1.0, 1.5)]
    grids = {
        "DiLoCo": (replace(SMALL, rate=5.3e-3), [each | {"outer_rate": 1.0} for each in dense]),
        "MuLoCo, 2 bits": (
            SMALL,
            [{"steps": n, "top_k": 4096, "outer_momentum": 0.5, "adamw": False} for n in (30, 75)],
        ),
        "SparseLoCo": (replace(SMALL, rate=5.3e-3), [*sparse, {"steps": 15, "top_k": 128, "outer_rate": 2.25}]),
    }

    def best(job, grid):
        settings = min(grid, key=lambda each: measured(published, job, peers=16, **each)["loss"])
        return tuned(published, job, peers=16, **settings) | settings

    sides = {name: partial(best, *grid) for name, grid in grids.items()}
    for share in (1, 2):
        job = replace(SMALL, time=SMALL.time // share)
        sides["Potluck" + ", half the time" * (share > 1)] = partial(tuned, swarm, job, peers=16, budget=TIGHT)
    runs = together(report, sides)
    bars(*report.axes(height=2.2), {name: run["loss"] for name, run in runs.items()}, "Held-out loss", "{:.3f}")


def untuned(report):
    """Workloads on which none of the merge's constants was chosen, with one seed."""
    workloads = {
        Job("EleutherAI/pythia-14m", "python", 1, 200, 1e-3): {4: (100, 200), 16: (50, 100)},
        Job("large", "c++", 2, 400, 4e-3): {8: (200, 400), 32: (100, 200)},
    }
    found = {}
    for job, steps_by_batch in workloads.items():
        yardstick = Yardstick(report, job, steps_by_batch, seeds=1)
        budget = TIGHT if job.model == "large" else ROOMY
        four = yardstick.judge(4, partial(tuned, swarm, job, peers=4, budget=budget))
        sixteen = yardstick.judge(
            16, partial(measured, swarm, replace(job, rate=four["rate"]), peers=16, budget=budget)
        )
        for peers, figures in ((4, four), (16, sixteen)):
            found[f"Potluck, {job.model}, {peers}"] = report.add(f"{job.model}, {peers}", figures)["speed_up"]
    bars(*report.axes(height=2), found, "Times as fast as one machine")


def members(report):
    """Trainers of unequal speeds, with different data, or with a fault."""
    speeds = [(2, 1, "python"), (1, 1 / 4, "python"), (1, 1 / 16, "python")]
    sides = {
        "1, 1": {"peers": 2},
        "1, 1, 1/4": {"groups": speeds[:2]},
        "1, 1, 1/4, 1/16": {"groups": speeds},
        "three": {"peers": 3},
        "three and an honest one": {"peers": 4, "budget": TIGHT},
        "three and a negated one": {"fault": ("scale", -1)},
        "three and noise": {"fault": ("noise", 3.9)},
        "three on Python and one on C++": {"groups": [(3, 1, "python"), (1, 1, "c++")]},
    }
    experiments = {name: partial(measured, swarm, SMALL, **settings) for name, settings in sides.items()}
    topics = [(2, 1, "python"), (2, 1, "c++")]
    experiments["two on each topic"] = partial(measured, swarm, SMALL, groups=topics)
    experiments["one on each topic"] = partial(measured, swarm, SMALL, groups=[(1, *each[1:]) for each in topics])
    runs = together(report, experiments)
    bars(*report.axes(), {name: run["loss"] for name, run in runs.items()}, "Held-out loss", "{:.3f}")


def choices(report):
    """The leader's own choices against stated settings that fill the same link."""
    yardstick, found = _small_yardstick(report), {}
    stated = {  # local steps and top_k, by budget
        TIGHT / 10: ((24, 40), (72, 128)),
        TIGHT: ((4, 64), (8, 128), (18, 323)),
        ROOMY: ((1, 4096), (2, 4096)),
    }
    for peers in (2, 4, 16):
        for budget, grid in stated.items():
            sides = {"auto": {}} | {
                f"{steps} steps, top {top_k}": {"target_batch_size": steps * peers * SMALL.batch, "sparse_top_k": top_k}
                for steps, top_k in grid
            }
            run = partial(measured, swarm, SMALL, peers=peers, budget=budget)
            experiments = {
                f"{peers} peers, {budget:g} bits, {name}": partial(yardstick.judge, peers, partial(run, **settings))
                for name, settings in sides.items()
            }
            auto, *others = (each["speed_up"] for each in together(report, experiments).values())
            found[f"Potluck, {peers} peers, {budget:g} bits"] = auto / max(others)
    bars(*report.axes(), found, "The speed with auto, over that with the best stated settings")
