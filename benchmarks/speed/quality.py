"""Held-out loss at equal tokens: the home recipe as a real swarm, against one process that syncs at every step."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import mean

import torch
import yaml
from report import OURS, THEIRS, bars
from trial import ROOT, Trial
from workloads import Language

from potluck import UpdateArguments
from potluck.peer.protocol.learning_rate import lr_factor

RECIPE = yaml.safe_load((ROOT / "configs" / "home-internet.yaml").read_text())
PEERS, PARAMETERS, SEEDS = 4, 357_120, (1, 2, 3)
RATES = {"Potluck": (2e-3, 4e-3, 8e-3), "Muon": (1.25e-3, 2.5e-3, 5e-3), "AdamW": (1e-3, 2e-3, 4e-3)}


def _swarm(peers=PEERS, **settings):
    with Trial(peers, link=None) as trial:
        common = {"wait_for_trainers": peers}
        first = trial.command("peer0", "peer", "home-internet", **common, **settings)
        for name in trial.names[1:]:
            trial.command(name, "peer", **first.address, **common, max_eval_samples=1)
        first.process.wait(3600)
        steps = first.finish().events("step")
        sent = mean(trial.links.traffic(name, steps[0]["time"], steps[-1]["time"])[0] for name in trial.names)
        local_steps = sum(step["samples"] for step in steps) / peers / RECIPE["per_device_train_batch_size"]
        sent_for_a_step = sent / (len(steps) - 1) * len(steps) / local_steps
        return {
            "loss": first.events("eval")[-1]["loss"],
            "local_steps": local_steps,
            "steps_in_a_round": local_steps / len(steps),
            "fewer_bytes": 2 * (peers - 1) / peers * 4 * PARAMETERS / sent_for_a_step,
            "offences": len(first.events("offence")),
        }


def _synchronised(optim, steps, learning_rate, seed):
    torch.set_num_threads(1)
    size = PEERS * RECIPE["per_device_train_batch_size"]
    work = Language(optim=optim.lower(), learning_rate=learning_rate, seed=seed)
    optimizer = work.optimizer(list(work.model.parameters()))
    schedule = UpdateArguments(lr_scheduler_type="linear", total_steps=steps, warmup_steps=steps // 50)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * lr_factor(schedule, step + 1)
        work.backward(range(step * size, (step + 1) * size))
        torch.nn.utils.clip_grad_norm_(work.model.parameters(), work.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return {"loss": work.held_out_loss()}


def quality(report):
    """Each side's rate is chosen on the first seed."""

    def name(side, rate, seed):
        return f"{side}, rate {rate}, seed {seed}"

    def best_rate(side):
        return min(RATES[side], key=lambda rate: report.runs[name(side, rate, SEEDS[0])]["loss"])

    def tuning(side):
        return [(side, rate, SEEDS[0]) for rate in RATES[side]]

    def others(side):
        return [(side, best_rate(side), seed) for seed in SEEDS[1:]]

    for stage in (tuning, others):
        for side, rate, seed in stage("Potluck"):
            report.add(name(side, rate, seed), _swarm(learning_rate=rate, seed=seed))
    steps = round(max(run["local_steps"] for run in report.runs.values()))  # never fewer tokens than the swarm had
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for stage in (tuning, others):
            runs = {run: pool.submit(_synchronised, run[0], steps, *run[1:]) for run in stage("Muon") + stage("AdamW")}
            for run, future in runs.items():
                report.add(name(*run), future.result())

    finals = {side: [report.runs[name(side, best_rate(side), seed)] for seed in SEEDS] for side in RATES}
    loss = {side: mean(run["loss"] for run in runs) for side, runs in finals.items()}
    report.target("loss, against AdamW's", loss["Potluck"], most=loss["AdamW"])
    report.target("loss over Muon's", loss["Potluck"] / loss["Muon"], most=1.05)
    report.target("times fewer bytes", min(run["fewer_bytes"] for run in finals["Potluck"]), least=800)
    left, right = report.axes(2)
    for side, colour, style in zip(RATES, (OURS, THEIRS, THEIRS), ("o-", "o-", "s--"), strict=True):
        losses = [report.runs[name(*run)]["loss"] for run in tuning(side)]
        left.semilogx(RATES[side], losses, style, color=colour, label=side)
    left.set(xlabel="Learning rate", ylabel="Held-out loss, first seed")
    left.set_xticks(RATES["Potluck"], map(str, RATES["Potluck"]))
    left.minorticks_off()
    left.legend()
    bars(right, loss, "Held-out loss, mean of three seeds", "{:.3f}")
