"""What a round costs the host as the model grows, and what saving state costs the training loop."""

import itertools
import statistics

from report import bars, forecast
from size import watch_memory
from trial import Trial

MODES = ("gradients", "local")


def _matrices(parameters):
    return {"name": "Matrices", "count": parameters // 2000**2, "width": 2000}


def _start(trial, parameters, sync, pace, *, aux=None, **settings):
    """Four batches from each trainer make a step. Hooks would have a step of gradients take them all at once."""
    peers = len(trial.names)
    settings |= {"sync": sync, "target_batch_size": 4 * peers, "min_trainers": peers, "bandwidth": 1000}
    paced = {"paces": [pace] * peers, "hooks": sync == "local", "aux": aux}
    return trial.start("Potluck", _matrices(parameters), settings, **paced).go().peers[0]


def _rounds(peer):
    """The seconds of each, by the step that it began with."""
    return {a["step"]: b["time"] - a["time"] for a, b in itertools.pairwise(peer.events("step"))}


def _cpu_seconds(peer):
    return [sum(process.cpu_times()[:2]) for process in peer.tree()]


def _round_cost(sync, rounds=6):
    with Trial(2, link=None, warm=False, loopback=True) as trial:
        first, readings = _start(trial, 10**8, sync, pace=1.0), []
        for step in (2, 2 + rounds):
            first.wait_for_step(step)
            readings.append([_cpu_seconds(peer) for peer in trial.peers])
        spent = [[b - a for a, b in zip(*pair, strict=True)] for pair in zip(*readings, strict=True)]
        main, network, p2pd = (statistics.mean(both) / rounds for both in zip(*spent, strict=True))
        seconds = (first.steps[2 + rounds]["time"] - first.steps[2]["time"]) / rounds
        return {"cpu": main + network + p2pd, "main": main, "network": network, "p2pd": p2pd, "round": seconds}


def round_cost(report):
    for sync in MODES:
        cost = report.add(f"Potluck, {sync}", _round_cost(sync))
        expected = forecast(
            {"sync": sync, "target_batch_size": 8, "bandwidth": 1e4}, 10**8, peers=2, samples_per_second=1
        )
        report.compare(f"{sync}, round", expected.round_seconds, cost["round"])
    bars(*report.axes(height=1.5), {name: run["cpu"] for name, run in report.runs.items()}, "CPU seconds in a round")


def _with_aux():
    return Trial(1, link=None, aux_link=(1000, 1000), warm=False, loopback=True)


def _size(parameters, sync):
    with _with_aux() as trial:
        trainer = _start(trial, parameters, sync, pace=parameters / 2e8)
        memory = [watch_memory(trial, peer) for peer in (trainer, trial.aux)]
        last = trial.aux.wait_for_step(4)
        assert trainer.wait_for_step(4)["digest"] == last["digest"]
        figures = {"round": statistics.median(_rounds(trainer).values()), "memory": max(memory[0]) / 1e9}
        return figures | {"aux_memory": max(memory[1]) / 1e9, "failed_rounds": len(trainer.events("round_failed"))}


def largest(report):
    for sync in MODES:
        small, large = (report.add(f"Potluck, {sync}, {n}M", _size(n * 10**6, sync)) for n in (176, 704))
        for figure in ("round", "memory", "aux_memory"):
            report.target(f"{sync}, growth of {figure}", large[figure] / small[figure], most=4.4)
    bars(*report.axes(height=2), {name: run["round"] for name, run in report.runs.items()}, "Seconds in a round")


def _saving(sync, every=4):
    """Both peers back up every few steps, as well as taking snapshots, and the rounds between show the usual pace."""
    with _with_aux() as trial:
        aux = {"store_checkpoints": True, "save_checkpoint_step_interval": every}
        trainer = _start(trial, 240 * 10**6, sync, pace=5.0, aux=aux, backup_every_steps=every)
        trainer.wait_for_step(2 * every + 2)
        rounds = [seconds for step, seconds in _rounds(trainer).items() if step > 1]
        usual = statistics.median(_rounds(trainer)[step] for step in range(2, every))
        backups = sum(len(peer.events("backup")) for peer in (trainer, trial.aux))
        return {"lost": 1 - usual / statistics.mean(rounds), "backups": backups, "rounds": rounds}


def saving(report):
    for sync in MODES:
        report.target(f"{sync}, time lost", report.add(f"Potluck, {sync}", _saving(sync))["lost"], most=0.02)
    bars(*report.axes(height=1.5), {name: 100 * run["lost"] for name, run in report.runs.items()}, "Time lost, %")
