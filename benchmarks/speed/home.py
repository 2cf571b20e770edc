"""Four paced peers with 10M parameters on home links, beside the baselines; and the fixed cost of a round."""

import itertools
import time
from statistics import mean, median

from report import bars, forecast
from trial import HOME, PACE, Trial

PARAMETERS, BATCHES, COMPUTE_SECONDS = 10**7, 80, 5.0
MATRICES = {"name": "Matrices"}
GRADIENTS = {"target_batch_size": BATCHES, "bandwidth": HOME[0]}
LOCAL = GRADIENTS | {"sync": "local"}

# Its streams now and then break off, and longer timeouts only lengthen the stall.
_HIVEMIND = {
    "target_batch_size": BATCHES,
    "next_chunk_timeout": 6,
    "averaging_timeout": 60,
    "matchmaking_time": 3.5,
    "offload_optimizer": True,
}
_OVERLAPPED = _HIVEMIND | {"delay_grad_averaging": True, "average_state_every": 10**6}
BASELINES = {
    "hivemind, fp16, with parameters": ("Hivemind", _HIVEMIND | {"delay_optimizer_step": True}),
    "hivemind, fp16, overlapped": ("Hivemind", _OVERLAPPED),
    "hivemind, PowerSGD, overlapped": ("Hivemind", _OVERLAPPED | {"power_sgd_rank": 32}),
    "hivemind, local updates": ("Hivemind", _HIVEMIND | {"use_local_updates": True, "offload_optimizer": False}),
    "torchft, streaming DiLoCo": (
        "DiLoCo",
        {"streaming": True, "sync_every": BATCHES // 4, "fragment_sync_delay": 9, "outer": {"lr": 1.0}},
    ),
}


def _measure(system, settings, rounds, skip=2, paces=None, **links):
    with Trial(**links) as trial:
        return trial.start(system, MATRICES, settings, paces=paces).go().measure(rounds, skip)


def _potluck(report, name, settings, rounds, skip=1, paces=None, **links):
    figures = report.add(f"Potluck, {name}", _measure("Potluck", settings, rounds, skip, paces, **links))
    rate = mean(1 / pace for pace in paces or [PACE])
    expected = forecast(settings, PARAMETERS, with_aux="aux_link" in links, peers=4, samples_per_second=rate)
    report.compare(f"{name}, round", expected.round_seconds, figures["round"])
    report.compare(f"{name}, sent", expected.sent_bytes, mean(figures["sent"]))
    if expected.aux_monthly_bytes:
        monthly = figures["aux_traffic"] / figures["round"] * 30 * 86_400
        report.compare(f"{name}, its monthly total", expected.aux_monthly_bytes, monthly)
    return figures


def home(report):
    local = _potluck(report, "local", LOCAL, 8, 2)
    report.target("local goodput", local["goodput"], least=0.95)
    report.target("MB sent by the busiest peer", max(local["sent"]) / 1e6, most=1.5)
    report.target("fewest trainers in a merge", local["fewest_trainers"], least=4)
    far = _potluck(report, "local, 80 ms", LOCAL, 8, 2, round_trip=0.08)
    report.target("goodput at 80 ms", far["goodput"], least=0.93)
    uneven = _potluck(report, "local, one slow peer", LOCAL, 7, 2, paces=[PACE] * 3 + [5 * PACE])
    report.target("goodput with a slow peer", uneven["goodput"], least=0.93)

    plain = _potluck(report, "gradients", GRADIENTS, 3)
    wire_seconds = 1.5 * 2 * PARAMETERS * 8 / (HOME[0] * 1e6)
    report.target("seconds in a gradients round", plain["round"], most=1.15 * (COMPUTE_SECONDS + wire_seconds))
    int8 = _potluck(report, "gradients, int8, overlap", GRADIENTS | {"compression": "int8", "overlap": True}, 5, 2)
    report.target("goodput with int8 and overlap", int8["goodput"], least=0.75)
    helped = _potluck(report, "gradients, auxiliary peer", GRADIENTS, 2, aux_link=(1000, 1000))
    report.target("speed-up of the exchange", plain["exchange"] / helped["exchange"], least=1.3)

    for name, (system, settings) in BASELINES.items():
        report.add(name, _measure(system, settings, 8 if "PowerSGD" in name else 2))
    stock = report.runs[next(iter(BASELINES))]
    report.target("gradients goodput over hivemind's with parameters", plain["goodput"] / stock["goodput"], least=1.7)

    left, right = report.axes(2, height=4)
    bars(left, {name: run["goodput"] for name, run in report.runs.items()}, "Goodput (paced)", "{:.0%}")
    sent = {name: mean(run["sent"]) / 1e6 for name, run in report.runs.items()}
    bars(right, sent, "MB sent by a peer in a round", names=False)


def fixed_cost(report):
    """With next to nothing to compute or send. A tiny pace keeps hivemind's trainers from starving its averagers."""
    # With less than these 0.25 s of compute, which its matchmaking hides, hivemind finds no group.
    hasty = {"target_batch_size": 200, "matchmaking_time": 1.0, "averaging_timeout": 5, "average_state_every": 10**6}
    for name, system, settings in (
        ("Potluck", "Potluck", {"target_batch_size": 4, "min_trainers": 4}),
        ("hivemind, matchmaking_time 1 s", "Hivemind", hasty),
    ):
        with Trial(link=None) as trial:
            tiny = MATRICES | {"count": 2, "width": 64}
            trial.start(system, tiny, settings, paces=[0.005] * 4).go()
            time.sleep(30)
            trace = trial.trace(trial.peers[0])[1:]
            # Until they have heard of each other, hivemind's trainers step alone.
            ends = {done: at for at, done in trace if at > trace[0][0] + 5}.values()
            seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
            report.add(name, {"round": mean(seconds), "median": median(seconds), "rounds": len(seconds)})
    report.target("seconds in a round", report.runs["Potluck"]["round"], most=0.3)
    bars(*report.axes(height=1.5), {name: run["round"] for name, run in report.runs.items()}, "Seconds in a round")


def thin_link(report):
    """An exchange that lasts many times as long as a silent peer is waited for."""
    uplink, settings = 0.6, {"target_batch_size": 16, "averaging_expiration": 5, "bandwidth": 0.6}
    with Trial(link=(uplink, 5 * uplink)) as trial:
        run = report.add("Potluck", trial.start("Potluck", MATRICES | {"count": 1}, settings).go().measure(1, skip=1))
    report.target("failed rounds", run["failed_rounds"], most=0)
    report.target("fewest trainers in a step", run["fewest_trainers"], least=4)
    expected = forecast(settings, 10**6, peers=4, samples_per_second=1 / PACE)
    report.compare("round", expected.round_seconds, run["round"])
    seconds = {"Potluck": run["exchange"], "The values alone, at the link's rate": 1.5 * 2 * 8 / uplink}
    bars(*report.axes(height=1.5), seconds, "Seconds in an exchange")
