"""Real training of tiny-lm, paced, on links so thin that one fp16 all-reduce lasts 200 local steps."""

import contextlib
import time

import torch
from quality import PARAMETERS, PEERS
from report import OURS
from trial import PACE, Trial
from workloads import Language

SECONDS, BATCH = 600, 2
UPLINK = 1.5 * 2 * PARAMETERS * 8 / (200 * PACE) / 1e6
MUON = {"name": "Language", "optim": "muon", "muon_momentum": 0.8, "per_device_train_batch_size": BATCH}
# The best that one-process simulations found. PowerSGD makes few steps, of large batches.
RATE, RATES = 3.5e-3, {"Potluck": 5e-3, "hivemind, PowerSGD": 2e-2}

# A baseline's rounds are as long as its exchange needs to hide behind them.
_HIVEMIND = {
    "matchmaking_time": 15.0,
    "next_chunk_timeout": 60,
    "averaging_timeout": 150,
    "tracker_opts": {"min_refresh_period": 5, "default_refresh_period": 10},
}
_STREAMING = {"streaming": True, "sync_every": 600, "fragment_sync_delay": 280, "fragment_update_alpha": 0.5}
BASELINES = {
    "torchft, streaming DiLoCo": ("DiLoCo", _STREAMING | {"outer": {"lr": 1.0}}),
    "hivemind, local updates": (
        "Hivemind",
        _HIVEMIND | {"target_batch_size": 800 * PEERS * BATCH, "use_local_updates": True, "offload_optimizer": False},
    ),
    "hivemind, PowerSGD": (
        "Hivemind",
        _HIVEMIND
        | {"target_batch_size": 60 * PEERS * BATCH, "power_sgd_rank": 4, "offload_optimizer": True}
        | {"matchmaking_time": 8.0, "next_chunk_timeout": 15, "averaging_timeout": 40}
        | {"delay_grad_averaging": True, "average_state_every": 10**6},
    ),
}
ALONE, SPRINT, _LOCAL_STEPS = "One peer alone", "Potluck, 5 minutes", 36


def _potluck(seconds):
    steps = int(0.91 * seconds / PACE / _LOCAL_STEPS)  # so that the last is in on time
    rounds = {"sync": "local", "target_batch_size": _LOCAL_STEPS * PEERS * BATCH, "sparse_top_k": 384}
    rounds["outer_learning_rate"] = 0.8  # a merge that comes nearly a round late overshoots
    return "Potluck", rounds | {"update": {"lr_scheduler_type": "linear", "total_steps": steps}}


def _heat(report, entrants):
    """As many as two cores can pace run side by side, each on hosts of its own."""
    with contextlib.ExitStack() as stack:
        trials = {}
        for name, (system, settings) in entrants:
            trial = stack.enter_context(Trial(1 if system == "Alone" else PEERS, (UPLINK, 5 * UPLINK)))
            workload = MUON | {"learning_rate": RATES.get(name, RATES.get(system, RATE))}
            seconds = SECONDS / 2 if name == SPRINT else SECONDS
            trials[name] = trial.start(system, workload, settings, race_seconds=seconds)
        for trial in trials.values():
            trial.go()
        time.sleep(SECONDS + 5)
        for trial in trials.values():
            assert not any(peer.process.poll() for peer in trial.peers), "a trainer has failed"
            trial.swarm.close()
        for name, trial in trials.items():
            work, saved, losses = Language(), sorted(trial.peers[0].folder.glob("*.pt")), []
            for path in saved:
                work.model.load_state_dict(torch.load(path))
                losses.append(work.held_out_loss())
            trace = trial.trace(trial.peers[0])
            figures = {"loss": min(losses), "batches": len(trace) - 1, "rounds": trace[-1][1]}
            report.add(name, figures | {"seconds": [float(path.stem) for path in saved], "losses": losses})


def race(report):
    """Every learning rate falls to zero over its entrant's time, so Potluck runs once for each length."""
    entrants = [*BASELINES.items(), (ALONE, ("Alone", {}))]
    entrants += [("Potluck, 10 minutes", _potluck(SECONDS)), (SPRINT, _potluck(SECONDS / 2))]
    for heat in ((0, 3, 4), (1, 2, 5)):
        _heat(report, [entrants[number] for number in heat])
    best = min(report.runs[name]["loss"] for name in BASELINES)
    report.target("loss in half the time", report.runs[SPRINT]["loss"], most=best)
    report.target("the same, against not syncing at all", report.runs[SPRINT]["loss"], most=report.runs[ALONE]["loss"])
    (axes,) = report.axes(height=4)
    for name, run in report.runs.items():
        style = {"color": OURS, "linestyle": "-" if "10" in name else "--"} if "Potluck" in name else {"linewidth": 1}
        axes.plot(run["seconds"], run["losses"], label=name, **style)
    axes.set(xlabel="Seconds (paced)", ylabel="Held-out loss", ylim=(1.3, 3.2))
    axes.legend()
