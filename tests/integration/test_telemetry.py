"""Real peers whose output is not read, whose files grow, and whose run makes no step."""

import json
import sys

import pytest

from potluck.peer.telemetry.log_files import KEPT_BYTES, TRIM_EVERY_BYTES
from potluck.testing.swarm import wait_until

from support.commands import as_founder, run_of

pytestmark = [pytest.mark.swarm, pytest.mark.slow]

# Runs the rest of its command line with stdout and stderr on a pipe that is full, or that has no reader.
UNREAD = """
import fcntl, os, runpy, sys
reader, writer = os.pipe()
os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
if sys.argv[1] == "closed":
    os.close(reader)
for descriptor in (1, 2):
    os.dup2(writer, descriptor)
is_module = sys.argv[2] == "-m"
sys.argv = sys.argv[2 + is_module :]
(runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
"""


def with_output(swarm, kind):
    """The peers that are started from now on have that kind of pipe, or with `absent` no descriptors at all."""
    (program := swarm.root / "unread.py").write_text(UNREAD)

    def start(name, command, env=None):
        if kind == "absent":
            return type(swarm).start(swarm, name, ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *command], env)
        return type(swarm).start(swarm, name, [sys.executable, str(program), kind, *command[1:]], env)

    swarm.start = start


def test_peers_whose_output_nobody_reads_make_steps_and_stop_cleanly(swarm, tmp_path):
    with_output(swarm, "full")
    aux = swarm.command("aux", "aux", log_level="debug", dashboard=False, **run_of(tmp_path, total_steps=10**6))
    with_output(swarm, "absent")
    relay = swarm.command("relay", "aux", relay_only=True, **aux.address)
    with_output(swarm, "closed")
    trainer = swarm.command("trainer", "peer", dataset=tmp_path / "data.jsonl", **aux.address)
    relay.wait_for("ready")
    aux.wait_for_step(5)
    relay.stop()
    assert trainer.stop().events("stopped")
    assert aux.stop().events("stopped")[0]["step"] >= 5


def test_a_script_whose_log_is_not_read_makes_steps_and_keeps_its_files_bounded(swarm, tmp_path):
    (folder := tmp_path / "script").mkdir()
    flood = json.dumps({"event": "round_failed", "cause": "x" * 1000}) + "\n"
    old = '{"event": "step", "step": -1}\n' + flood * (TRIM_EVERY_BYTES // len(flood))
    (events := folder / "events.jsonl").write_text(old + '{"event": "st')
    with_output(swarm, "full")
    peer = swarm.script("script", rounds={"target_batch_size": 4})
    wait_until(lambda: events.stat().st_size < 2 * KEPT_BYTES, "events.jsonl to be trimmed")
    with (log := folder / "network.log").open("a") as file:
        file.write(flood * 5000)
    wait_until(lambda: log.stat().st_size <= KEPT_BYTES, "network.log to be trimmed")
    steps = [event["step"] for event in peer.stop_script().all_events() if event["event"] == "step"]
    assert steps == [-1, *range(1, max(steps[-1], 1) + 1)]


WASTEFUL = """
import sys, time, torch
from potluck import CollaborativeArguments, CollaborativeOptimizer, TrainingPeerArguments
model = torch.nn.Linear(2, 1)
rules = CollaborativeArguments(target_batch_size=4, averaging_expiration=1, sync=sys.argv[2])
peer = TrainingPeerArguments(output_dir=sys.argv[1], host_maddrs=["/ip4/127.0.0.1/tcp/0"], log_level="warning")
with CollaborativeOptimizer(model, lambda parameters: torch.optim.SGD(parameters, lr=0.01), rules, peer) as optimizer:
    for batch in range(10_000):
        if optimizer.global_step >= 3 and batch % 2:
            with optimizer.session.engine.lock:
                optimizer.session.replica.drop_work(None)
        model(torch.ones(2)).sum().backward()
        time.sleep(0.02)
        optimizer.step(batch_size=1)
"""


@pytest.mark.parametrize("sync", ["gradients", "local"])
def test_a_run_whose_samples_are_thrown_away_is_not_called_training(swarm, tmp_path, sync):
    (script := tmp_path / "wasteful.py").write_text(WASTEFUL)
    trainer = swarm.start("trainer", [sys.executable, str(script), str(tmp_path / "trainer"), sync])
    trainer.wait_for("work_dropped")

    def stalled():
        lines = as_founder(trainer, "status").splitlines()
        return ": stalled, at step" in lines[0] and lines

    assert not wait_until(stalled, "the state to be stalled", timeout=60)[1].startswith("Loss"), "no reason is given"
    assert trainer.process.poll() is None
    assert [event["step"] for event in trainer.events("stalled")] == [max(trainer.steps)]
    assert "step 1" not in trainer.output
