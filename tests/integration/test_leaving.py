"""A failure while leaving is told, and shows in the exit status, also after Ctrl-C."""

import signal

import pytest

from potluck.testing.swarm import TIMEOUT, read_lines, wait_until

from support.commands import run_of

pytestmark = pytest.mark.swarm

# A task's file is the one place where a test's code runs inside the command's own processes.
TASK = """
import sys
from potluck.peer.checkpoint import backups
from potluck.peer.training import exporter
from potluck.tasks import CausalLM

def crash(*_):
    raise {error}("on purpose")

if sys.argv[1] == "{role}":
    {victim} = crash

class Crashing(CausalLM):
    name = "crashing"
"""
VICTIMS = {"backup": "backups.rotating", "export": "exporter.Exporter.write_last"}


def crashing(tmp_path, role, during, error="ZeroDivisionError"):
    (task := tmp_path / "task.py").write_text(TASK.format(role=role, victim=VICTIMS[during], error=error))
    return run_of(tmp_path, task="crashing", task_file=task, total_steps=10**6, device="cpu")


@pytest.mark.parametrize(
    ("role", "during", "error"),
    [
        ("peer", "backup", "ZeroDivisionError"),
        ("peer", "export", "ZeroDivisionError"),
        ("peer", "backup", "BrokenPipeError"),
        ("aux", "export", "ZeroDivisionError"),
    ],
)
def test_a_crash_after_ctrl_c_is_told(swarm, tmp_path, role, during, error):
    peer = swarm.command(role, role, **crashing(tmp_path, role, during, error))
    peer.wait_for_step(1) if role == "peer" else peer.printed_line
    peer.process.send_signal(signal.SIGINT)
    assert peer.process.wait(TIMEOUT) == 1
    assert "on purpose" in peer.output


def test_a_local_swarm_tells_of_a_trainers_crash_after_ctrl_c_and_still_saves_the_rest(swarm, tmp_path):
    local = swarm.command("local", "local", peers=1, dashboard=False, **crashing(tmp_path, "peer", "export"))
    events = local.folder / "aux" / "events.jsonl"
    wait_until(lambda: any(event["event"] == "step" for event in read_lines(events)), "a step")
    local.process.send_signal(signal.SIGINT)
    assert local.process.wait(TIMEOUT) == 1
    assert "ZeroDivisionError: on purpose" in local.output
    assert local.output.endswith("potluck: trainer-1: ended with status 1\n")
    assert read_lines(events)[-1]["event"] == "stopped"


def test_a_library_that_ctrl_c_breaks_while_it_is_imported_is_no_crash(swarm, tmp_path):
    (tmp_path / "fragile.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt:\n    pass\n"
    )
    (task := tmp_path / "task.py").write_text(
        "import sys\nfrom potluck.tasks import CausalLM\nclass Late(CausalLM):\n    name = 'late'\n"
        f"    def check_model(self, model):\n        sys.path.append({str(tmp_path)!r})\n"
        "        import fragile\n        fragile.half_made\n"
    )
    assert not swarm.command("peer", "peer", **run_of(tmp_path, task="late", task_file=task)).finish().events("ready")
