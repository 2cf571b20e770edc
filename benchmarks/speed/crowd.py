"""Swarms of 4, 8 and 16 paced peers with 1M parameters, three quarters of them clients; and 48 that come and go."""

import random
import signal
import time
from statistics import mean

from report import OURS, THEIRS, bars, forecast
from trial import HOME, PACE, Trial

SIZES = (4, 8, 16)
CHURNING, CHANGES, CHANGE_SECONDS, SLOW_PACE, ROUND_BATCHES = 48, 12, 20, 2.0, 10


def _measure(peers, width, rounds):
    pace = PACE if peers in SIZES else SLOW_PACE / 2  # so that the cores keep up
    settings = {"sync": "local", "target_batch_size": 20 * peers, "bandwidth": HOME[0]}
    with Trial(peers) as trial:
        workload = {"name": "Matrices", "count": 4, "width": width}
        trial.start("Potluck", workload, settings, paces=[pace] * peers, clients=3 * peers // 4)
        return settings, trial.go().measure(rounds)


def crowd(report):
    for peers in SIZES:
        settings, run = _measure(peers, 500, 6)
        dialable, clients = run["received"][: peers // 4], run["received"][peers // 4 :]
        figures = {key: run[key] for key in ("goodput", "round", "fewest_trainers", "failed_rounds")}
        report.add(
            f"{peers} peers",
            figures | {"client_down": mean(clients), "reducer_down": mean(dialable), "leader_down": dialable[0]},
        )
        expected = forecast(settings, 10**6, peers=peers, clients=3 * peers // 4, samples_per_second=1 / PACE)
        report.compare(f"{peers} peers, round", expected.round_seconds, run["round"])
        report.compare(f"{peers} peers, received", expected.received_bytes, mean(run["received"]))
    for peers in (*SIZES, CHURNING):
        run = _measure(peers, 4, 4)[1]  # with 64 parameters, all is control traffic
        both = [sent + received for sent, received in zip(run["sent"], run["received"], strict=True)]
        report.add(
            f"{peers} peers, control", {"member": mean(both[1:]), "leader": both[0], "of_that_sent": run["sent"][0]}
        )
    few, many = report.runs["4 peers"], report.runs["16 peers"]
    report.target("goodput of 16", many["goodput"], least=0.85)
    for role in ("client", "reducer"):
        report.target(f"a {role}'s download among 16, over 4", many[f"{role}_down"] / few[f"{role}_down"], most=2)

    for axes, label, suffix, keys in zip(
        report.axes(2),
        ("kB received in a round", "kB of control traffic in a round, in and out"),
        ("", ", control"),
        (("client_down", "reducer_down"), ("member", "leader")),
        strict=True,
    ):
        for key, colour in zip(keys, (OURS, THEIRS), strict=True):
            values = [report.runs[f"{peers} peers{suffix}"][key] / 1e3 for peers in SIZES]
            axes.plot(SIZES, values, "o-", color=colour, label=key.removesuffix("_down"))
        axes.set(xlabel="Peers (paced)", title=label, xticks=SIZES, ylim=(0, None))
        axes.legend()


def churn(report):
    """Every 20 s a trainer is killed, or a new one starts. Goodput is of the batches that the processes could make."""
    settings = {"sync": "local", "target_batch_size": ROUND_BATCHES * CHURNING, "bandwidth": HOME[0]}
    names, later, chance = CHURNING + CHANGES // 2, CHANGES // 2, random.Random(0)
    with Trial(names) as trial:
        workload = {"name": "Matrices", "count": 4, "width": 500}
        trial.start("Potluck", workload, settings, paces=[SLOW_PACE] * names, clients=3 * CHURNING // 4, later=later)
        witness = trial.go().peers[0]
        first = witness.wait_for_step(2)
        lives = {peer: [first["time"], None] for peer in trial.peers}
        for change in range(CHANGES):
            time.sleep(max(first["time"] + (change + 0.5) * CHANGE_SECONDS - time.time(), 0))
            if change % 2:
                trial.add(len(trial.peers))
                lives[trial.peers[-1]] = [time.time(), None]
            else:
                victim = chance.choice([peer for peer, life in lives.items() if not life[1] and peer is not witness])
                victim.signal_tree(signal.SIGKILL)
                lives[victim][1] = time.time()
        last = witness.wait_for_step(max(witness.steps) + 1)
        steps = [witness.steps[step] for step in range(first["step"] + 1, last["step"] + 1)]
        possible = sum((ended or last["time"]) - began for began, ended in lives.values()) / SLOW_PACE
        traffic = [trial.links.traffic(name, first["time"], last["time"]) for name in trial.names[:CHURNING]]
        figures = {
            "goodput": sum(step["samples"] for step in steps) / possible,
            "round": (last["time"] - first["time"]) / len(steps),
            "exchange": mean(step["exchange_seconds"] for step in steps),
            "fewest_trainers": min(step["trainers"] for step in steps),
            "failed_rounds": len(witness.events("round_failed")),
            "forks": sum(len(peer.events("fork")) for peer in trial.peers),
            "leader": [each / len(steps) for each in traffic[0]],
            "client": [mean(each) / len(steps) for each in zip(*traffic[CHURNING // 4 :], strict=True)],
        }
    report.target("goodput", report.add(f"{CHURNING} peers", figures)["goodput"], least=0.9)
    swarm = {"peers": CHURNING, "clients": 3 * CHURNING // 4, "samples_per_second": 1 / SLOW_PACE}
    report.compare("round", forecast(settings, 10**6, **swarm).round_seconds, figures["round"])
    bars(*report.axes(height=1.2), {f"Potluck, {CHURNING} peers": figures["goodput"]}, "Goodput (paced)", "{:.0%}")
