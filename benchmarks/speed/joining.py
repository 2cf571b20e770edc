"""A joiner with a fast downlink fetches a model of 144 MB from donors on 20 Mbit/s uplinks, while they train."""

import contextlib
import signal
import time

from report import bars
from size import watch_memory
from trial import HOME, Trial

from potluck.testing.swarm import wait_until

WIDTH = 6000  # of the script peer's model, which has about its square in parameters
MODEL_BYTES = 4 * WIDTH**2
BATCH_SECONDS, SAMPLES_EACH = 5.0, 12  # so a round takes 15 s, however many train
FAST = 1000


@contextlib.contextmanager
def _donors(count):
    """Gives the trial, and a function that starts the joiner. Its host is the trial's last."""
    with Trial(count + 1, warm=False) as trial:

        def start(name, through=None):
            peer = {"host_maddrs": [f"/ip4/{trial.links.address(name)}/tcp/0"]} | (through.address if through else {})
            rounds = {} if through else {"sync": "local", "target_batch_size": SAMPLES_EACH * count}
            return trial.swarm.script(name, peer=peer, rounds=rounds, width=WIDTH, seconds=BATCH_SECONDS)

        first = start(trial.names[0])
        for name in trial.names[1:-1]:
            start(name, first)
        first.wait_for("step", lambda event: event["trainers"] == count)
        for name in trial.names[:-1]:
            trial.links.limit(name, *HOME)
        trial.links.limit(trial.names[-1], HOME[0], FAST)
        yield trial, lambda: start(trial.names[-1], first)


def _join(count, *, kill=False):
    """Timed from the joiner's first bytes to its having loaded the snapshot, so the donors' writing counts too."""
    with _donors(count) as (trial, start):
        name, began = trial.names[-1], time.time()
        joiner = start()
        if kill:
            wait_until(lambda: trial.links.traffic(name, began, time.time())[1] > MODEL_BYTES / 2, "half the model")
            joiner.signal_tree(signal.SIGKILL)
            joiner = trial.swarm.again(joiner)
        memory, arrived = watch_memory(trial, joiner), joiner.wait_for("downloaded")["time"]
        readings = list(memory)
        joiner.wait_for("ready")
        transfers, since = joiner.events("transfer"), trial.links.when_received(name, 10_000)
        size, received = transfers[-1]["size"], sum(sum(event["received"].values()) for event in transfers)
        figures = {"bytes": size, "seconds": arrived - since, "Mbit/s": 8e-6 * size / (arrived - since)}
        figures |= {"on_the_wire": trial.links.traffic(name, began, arrived)[1], "memory": max(readings)}
        # By halfway it has built its model and its own vectors, and waits with them.
        figures["extra_memory"] = max(readings) - readings[len(readings) // 2]
        figures |= {"kept": transfers[0]["kept"], "duplicates": transfers[0]["kept"] + received - size}
        return figures


def joining(report):
    one, three = (report.add(f"Potluck, {count} donor{'s' * (count > 1)}", _join(count)) for count in (1, 3))
    report.target("three donors' rate, over one's", three["Mbit/s"] / one["Mbit/s"], least=2.4)
    killed = report.add("Potluck, 3 donors, killed halfway", _join(3, kill=True))
    again = (killed["on_the_wire"] - three["on_the_wire"]) / killed["bytes"]
    report.target("more on the wire after a kill, as a share of the model", again, most=0.1)
    report.target(
        "copies of the model that the download adds to memory", three["extra_memory"] / three["bytes"], most=0.5
    )
    bars(*report.axes(), {name: run["seconds"] for name, run in report.runs.items()}, "Seconds to fetch the model")
