"""The held-out loss of tiny-lm when one trainer in four sends rubbish, against a run of the other three."""

import sys
import tempfile
from pathlib import Path

from potluck.testing.startup import FAULTY
from potluck.testing.swarm import Swarm

MODES = {
    "gradients": {"target_batch_size": 96, "total_steps": 80},
    "local": {"target_batch_size": 288, "total_steps": 30, "warmup_steps": 2},
}
FAULTS = {
    "none (three trainers)": None,
    "honest": '{"kind": "none"}',
    "NaN": '{"kind": "nan"}',
    "noise x 100": '{"kind": "noise", "by": 100}',
    "x 1000": '{"kind": "scale", "by": 1000}',
    "x -10": '{"kind": "scale", "by": -10}',
}


def run(sync, fault):
    with tempfile.TemporaryDirectory() as root:
        swarm, count = Swarm(Path(root)), 4 if fault else 3
        try:
            first = swarm.command("first", "peer", "tiny-lm", sync=sync, wait_for_trainers=count, **MODES[sync])
            for name in ("second", "third"):
                swarm.command(name, "peer", **first.address, wait_for_trainers=count)
            if fault:
                (Path(root) / "offender").mkdir()
                (Path(root) / "offender" / "fault").write_text(fault)
                swarm.command("offender", "peer", **first.address, wait_for_trainers=count, env=FAULTY)
            loss = first.wait_for("eval", lambda event: event["step"] > 0)["loss"]
            return (
                loss,
                sum(event["samples"] for event in first.events("step")),
                len({e["peer"] for e in first.events("offence")}),
            )
        finally:
            swarm.close()


for sync in sys.argv[1:] or MODES:
    baseline = None
    for name, fault in FAULTS.items():
        loss, samples, named = run(sync, fault)
        baseline = baseline or loss
        outcome = f"loss {loss:.3f} ({loss / baseline - 1:+.1%}), {samples} samples, {named} named"
        print(f"{sync:<10} {name:<22} {outcome}", flush=True)
