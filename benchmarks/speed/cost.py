"""What a round costs the host as the model grows, and what saving state costs the training loop."""

import statistics

from trial import Trial

MODES = ("gradients", "local")


def _matrices(parameters):
    return {"name": "Matrices", "count": parameters // 2000**2, "width": 2000}


def _cpu_seconds(peer):
    return [sum(process.cpu_times()[:2]) for process in peer.tree()]


def _round_cost(sync, rounds=6):
    with Trial(2, link=None, warm=False, loopback=True) as trial:
        settings = {"sync": sync, "target_batch_size": 8, "min_trainers": 2, "bandwidth": 1000}
        first = (
            trial.start("Potluck", _matrices(10**8), settings, paces=[1.0, 1.0], hooks=sync == "local").go().peers[0]
        )
        readings = []
        for step in (2, 2 + rounds):
            first.wait_for_step(step)
            readings.append([_cpu_seconds(peer) for peer in trial.peers])
        spent = [[b - a for a, b in zip(*pair, strict=True)] for pair in zip(*readings, strict=True)]
        main, network, p2pd = (statistics.mean(both) / rounds for both in zip(*spent, strict=True))
        seconds = (first.steps[2 + rounds]["time"] - first.steps[2]["time"]) / rounds
        return {"cpu": main + network + p2pd, "main": main, "network": network, "p2pd": p2pd, "round": seconds}
