"""Real Llamas of 13M and 135M parameters under `potluck peer`, and one of 300M under `potluck aux`. Not paced."""

import contextlib
import itertools
import json
import re
import statistics
import threading
from pathlib import Path

from report import bars, forecast
from trial import HOME, Trial

from potluck.testing.swarm import wait_until

SHAPES = {"13M": (8192, 320, 864, 8), "135M": (49152, 576, 1536, 27), "300M": (49152, 1024, 2752, 20)}
SETTINGS = {"optim": "adamw", "seq_length": 16, "per_device_train_batch_size": 1, "learning_rate": 1e-4}
RUN = SETTINGS | {"per_device_eval_batch_size": 1, "max_eval_samples": 2, "target_batch_size": 4, "bandwidth": 1000}


def _write_config(trial, size):
    """Returns it, and its number of parameters."""
    vocabulary, width, inner, layers = SHAPES[size]
    config = {"model_type": "llama", "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "num_attention_heads": width // 64, "tie_word_embeddings": True}
    (path := trial.swarm.root / "model.json").write_text(json.dumps(config))
    return path, width * (vocabulary + layers * (4 * width + 3 * inner + 2) + 1)


def _memory(peer):
    """What its processes hold, with the libraries that they share counted once."""
    own, shared = 0, 0
    for process in peer.tree():
        with contextlib.suppress(OSError):
            found = dict(re.findall(r"Rss(\w+):\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()))
            own, shared = own + int(found.get("Anon", 0)), max(shared, int(found.get("File", 0)))
    return 1024 * (own + shared)


def watch_memory(trial, peer):
    """Returns a list, to which its memory is added ten times a second."""
    readings, done = [], threading.Event()

    def watch():
        while not done.wait(0.1):
            readings.append(_memory(peer))

    threading.Thread(target=watch).start()
    trial.callback(done.set)
    return readings


def _alone(size):
    with Trial(1, warm=False) as trial:
        workload = {"name": "Language", "config": str(_write_config(trial, size)[0]), **SETTINGS}
        memory = watch_memory(trial, trial.start("Alone", workload, {}, paces=[0]).go().peers[0])
        wait_until(lambda: len(trial.trace(trial.peers[0])) > 4, "three batches")
        return max(memory)


def _pair(size, sync):
    """The joiner is watched from its start to its end, through a download, backups and an export."""
    with Trial(2, warm=False) as trial:
        (config, parameters), common = _write_config(trial, size), {"wait_for_trainers": 2}
        first = trial.command(
            "peer0", "peer", "tiny-lm", model_config_path=config, sync=sync, total_steps=6, **RUN, **common
        )
        if sync == "local":
            trial.links.limit("peer1", 1000, HOME[1])
        second = trial.command("peer1", "peer", **first.address, backup_every_steps=5, **common)
        memory, arrived = watch_memory(trial, second), second.wait_for("downloaded")["time"]
        second.process.wait(600)
        figures = {"parameters": parameters, "memory": max(memory)}
        figures["round"] = statistics.median(
            b["time"] - a["time"] for a, b in itertools.pairwise(second.finish().events("step"))
        )
        figures["exchange"] = statistics.median(step["exchange_seconds"] for step in second.events("step"))
        if sync == "local":
            since = trial.links.when_received("peer1", 100_000)
            until = trial.links.when_received("peer1", 4 * parameters)
            figures["link_used"] = (
                trial.links.traffic("peer1", since, until)[1] * 1448 / 1514 * 8 / (until - since) / (HOME[1] * 1e6)
            )
            figures["joining_seconds"] = arrived - since
        return figures


def _aux():
    with Trial(2, warm=False) as trial:
        config, parameters = _write_config(trial, "300M")
        run = RUN | {"target_batch_size": 1, "sync": "local", "total_steps": 10**4}
        trial.swarm.launcher = lambda name: []  # on loopback, which is quicker
        founder = trial.swarm.command("peer0", "peer", "tiny-lm", model_config_path=config, **run)
        aux = trial.swarm.command("aux", "aux", **founder.address, eval_steps=2, store_checkpoints=True)
        memory = watch_memory(trial, aux)
        aux.wait_for("eval")
        aux.wait_for("backup")
        aux.stop()
        return {"parameters": parameters, "memory": max(memory)}


def size(report):
    for name in ("13M", "135M"):
        report.add(f"Alone, {name}", {"memory": _alone(name)})
    for sync in ("local", "gradients"):
        small, large = (report.add(f"Potluck, {sync}, {name}", _pair(name, sync)) for name in ("13M", "135M"))
        growth = large["parameters"] / small["parameters"]
        report.target(f"{sync}, growth of a round", large["round"] / small["round"], most=growth)
        report.target(f"{sync}, growth of memory", large["memory"] / small["memory"], most=growth)
        extra = (large["memory"] - report.runs["Alone, 135M"]["memory"]) / (4 * large["parameters"])
        report.target(f"{sync}, copies more than alone", extra, most=3)
        for run in (small, large):
            expected = forecast({"sync": sync}, run["parameters"], peers=2, samples_per_second=1)
            report.compare(f"{sync}, memory at {run['parameters']:.2g}", expected.trainer_memory_bytes, run["memory"])
    report.target("a joiner's share of its link", report.runs["Potluck, local, 135M"]["link_used"], least=0.8)
    aux = report.add("Potluck, auxiliary peer, local, 300M", _aux())
    report.target("GB of the auxiliary peer", aux["memory"] / 1e9, most=4)
    expected = forecast({"sync": "local"}, aux["parameters"], with_aux=True, samples_per_second=1)
    report.compare("memory of the auxiliary peer", expected.aux_memory_bytes, aux["memory"])
    runs = sorted(report.runs.items(), key=lambda item: item[1]["memory"])
    bars(*report.axes(), {name: run["memory"] / 1e9 for name, run in runs}, "Peak memory of all its processes, GB")
