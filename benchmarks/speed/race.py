"""Real training of tiny-lm, paced, on links so thin that one fp16 all-reduce lasts 200 local steps."""

import contextlib
import time
from typing import NamedTuple

import torch
from experiments import measured, needed
from report import OURS, THEIRS
from systems import WARMUP, rate_factor
from trial import PACE, Trial
from workloads import Language

PEERS, PARAMETERS, SECONDS, BATCH = 4, 357_120, 600, 2
UPLINK = 1.5 * 2 * PARAMETERS * 8 / (200 * PACE) / 1e6
SERVER_LINK = (1000, 1000)
MUON = {"name": "Language", "optim": "muon", "muon_momentum": 0.8, "per_device_train_batch_size": BATCH}
RATE, POTLUCK_RATE = 3.5e-3, 5.5e-3  # the best that one-process simulations found

# A baseline's rounds are as long as its exchange needs to hide behind them.
_HIVEMIND = {
    "target_batch_size": 800 * PEERS * BATCH,
    "use_local_updates": True,
    "offload_optimizer": False,
    "matchmaking_time": 15.0,
    "next_chunk_timeout": 60,
    "averaging_timeout": 150,
    "tracker_opts": {"min_refresh_period": 5, "default_refresh_period": 10},
}
_STREAMING = {"streaming": True, "sync_every": 600, "fragment_sync_delay": 280, "fragment_update_alpha": 0.5}
_FEDAVG_ROUNDS, _FEDAVG_EXCHANGE = 3, 43  # seconds, in which its clients wait
_LOCAL_STEP = 1.04 * PACE  # with the overhead of a machine that eight trainers share
_FIRST_AND_LAST = 14  # seconds of Potluck's exchanges that no batch hides

_LONE = {  # by samples: the batches, rates and momenta to try
    2400: ((2, 5e-3, 0.8), (4, 7e-3, 0.8)),
    4800: ((2, 3.5e-3, 0.8), (4, 5e-3, 0.8), (4, 1e-2, 0.8), (8, 1e-2, 0.9)),
    9600: ((4, 5e-3, 0.8), (8, 7e-3, 0.9), (8, 1e-2, 0.8)),
    19200: ((8, 5e-3, 0.9), (8, 8e-3, 0.8)),
}


class Entrant(NamedTuple):
    system: str
    settings: dict
    seconds: float = SECONDS
    server: bool = False


class Lone(NamedTuple):
    samples: int
    batch: int
    rate: float
    momentum: float


def lone_tiny_lm(job):
    """Unpaced, since one machine's time is that of its samples."""
    work = Language(optim="muon", muon_momentum=job.momentum)
    optimizer, steps = work.optimizer(list(work.model.parameters())), job.samples // job.batch
    for done in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = job.rate * rate_factor(done, steps)
        work.backward(range(done * job.batch, (done + 1) * job.batch))
        torch.nn.utils.clip_grad_norm_(work.model.parameters(), work.max_grad_norm)
        optimizer.step()
        work.model.zero_grad()
    return {"loss": work.held_out_loss()}


def _potluck(seconds, server=False):
    samples = int((seconds - _FIRST_AND_LAST) / _LOCAL_STEP) * PEERS * BATCH
    update = {"lr_scheduler_type": "linear", "total_samples": samples, "warmup_steps": WARMUP * PEERS * BATCH / samples}
    # The links are limited only at the start, so a peer's own measurement would be wrong.
    rounds = {"sync": "local", "target_batch_size": "auto", "sparse_top_k": "auto", "bandwidth": UPLINK}
    return Entrant("Potluck", rounds | {"update": update}, seconds, server)


def _fedavg():
    local_steps = int((SECONDS / _FEDAVG_ROUNDS - _FEDAVG_EXCHANGE) / _LOCAL_STEP)
    return Entrant("Flower", {"rounds": _FEDAVG_ROUNDS, "local_steps": local_steps}, server=True)


# As many as two cores can pace run side by side, each on hosts of its own.
HEATS = (
    {"Potluck": _potluck(SECONDS), "Flower, FedAvg": _fedavg()},
    {
        "Potluck, half the time": _potluck(SECONDS / 2),
        "Potluck, half the time, with a server": _potluck(SECONDS / 2, server=True),
    },
    {
        "torchft, streaming DiLoCo": Entrant("DiLoCo", _STREAMING | {"outer": {"lr": 1.0}}),
        "hivemind, local updates": Entrant("Hivemind", _HIVEMIND),
    },
)


def _heat(report, entrants):
    with contextlib.ExitStack() as stack:
        trials = {}
        for name, (system, settings, seconds, server) in entrants.items():
            trial = stack.enter_context(Trial(PEERS, (UPLINK, 5 * UPLINK), aux_link=SERVER_LINK if server else None))
            workload = MUON | {"learning_rate": POTLUCK_RATE if system == "Potluck" else RATE}
            trials[name] = trial.start(system, workload, settings, race_seconds=seconds)
        for trial in trials.values():
            trial.go()
        time.sleep(max(each.seconds for each in entrants.values()) + 10)  # a last exchange may come in late
        for trial in trials.values():
            assert not any(peer.process.poll() for peer in trial.peers), "a trainer has failed"
            trial.swarm.close()
        work = Language()
        for name, trial in trials.items():
            saved, losses = sorted(trial.peers[0].folder.glob("*.pt")), []
            for path in saved:
                work.model.load_state_dict(torch.load(path))
                losses.append(work.held_out_loss())
            trace, seconds = trial.trace(trial.peers[0]), [float(path.stem) for path in saved]
            figures = {"loss": min(losses), "time": seconds[-1], "batches": len(trace) - 1, "rounds": trace[-1][1]}
            report.add(name, figures | {"seconds": seconds, "losses": losses})


def _alone(report):
    """One machine's best loss, by its seconds."""
    curve = {}
    for samples, grid in _LONE.items():
        losses = {job: measured(lone_tiny_lm, job)["loss"] for job in (Lone(samples, *each) for each in grid)}
        best, seconds = min(losses, key=losses.get), samples / BATCH * PACE
        curve[seconds] = losses[best]
        report.add(f"One machine, {seconds:.0f} s", {"loss": losses[best], **best._asdict()})
    return curve


def race(report):
    """Every learning rate falls to zero over its entrant's time, so each length is a run of its own."""
    for heat in HEATS:
        _heat(report, heat)
    runs, alone = dict(report.runs), _alone(report)
    speeds = {name: needed(alone, run["loss"]) / run["time"] for name, run in runs.items()}
    report.add("Times as fast as one machine", speeds)

    (axes,) = report.axes(height=4)
    ours, theirs = iter(("-", "--", ":")), iter(("tab:blue", "tab:green", "tab:purple"))
    for name, run in sorted(runs.items(), key=lambda each: not each[0].startswith("Potluck")):
        style = {"color": OURS, "ls": next(ours)} if name.startswith("Potluck") else {"color": next(theirs), "lw": 1}
        axes.plot(run["seconds"], run["losses"], label=name, **style)
    shown = {seconds: loss for seconds, loss in alone.items() if seconds <= SECONDS}
    axes.plot(list(shown), list(shown.values()), "o", color=THEIRS, label="One machine, at the end of a run")
    axes.set(xlabel="Seconds (paced)", ylabel="Held-out loss", ylim=(1.4, 3.0))
    axes.legend()
