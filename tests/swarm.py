"""Real peers on loopback, as separate processes, for tests."""

import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from warm_start import DEVICE_FOLDER, WarmProcess

POTLUCK = [sys.executable, "-m", "potluck"]
SCRIPT = Path(__file__).with_name("script_peer.py")
LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]
PATIENCE = int(os.environ.get("POTLUCK_TEST_PATIENCE", 120))
FAULTY = {"PYTHONPATH": str(Path(__file__).with_name("faults"))}


def on_device(**options):
    """The environment of a peer on the stand-in accelerator of device/stand_in.py. It can be joined to FAULTY with `|`.

    memory: its size in bytes. bf16=False: that type is only emulated. broken=True: every kernel fails, as on an
    unsupported card. one_thread=True: like MPS, it has no streams or float64, and logs a second thread as a violation.
    """
    assert options.keys() <= {"memory", "bf16", "broken", "one_thread"}
    return {"POTLUCK_TEST_DEVICE": json.dumps(options)}


ON_DEVICE = on_device()


def needs(*programs, root=False):
    missing = [program for program in programs if not shutil.which(program)] + ["root"] * (root and os.geteuid() > 0)
    skip = bool(missing) and not os.environ.get("POTLUCK_TEST_EVERYTHING")
    return pytest.mark.skipif(skip, reason=f"needs {', '.join(missing)}")


def flags(settings):
    words = []
    for key, value in settings.items():
        words += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return words


def wait_until(condition, what, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def read_lines(path):
    """The JSON of each whole line, in a file that may be growing or not yet there."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Peer:
    def __init__(self, command, folder, env, warm, cwd=None):
        self.command, self.folder, self.env = command, folder, env
        self.cwd = cwd or folder.parent
        self.log = self.cwd / f"{folder.name}.log"
        self._first, self._last = len(self._all_events()), None
        self._began, self._ended = time.time(), math.inf
        self.log.write_text("")
        # Libraries read their own variables when they are imported, and a warm process is past that.
        warm &= sys.executable in (command[0], command[0] == "ip" and command[4]) and all(
            name.startswith(("PYTHONPATH", "FAULT", "POTLUCK", "HF_TOKEN", "WANDB")) for name in env
        )
        env = {**os.environ, "OMP_NUM_THREADS": "1", "FAULT_FOLDER": str(folder), **env}
        if "POTLUCK_TEST_DEVICE" in env:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [DEVICE_FOLDER, env.get("PYTHONPATH")]))
        if warm:
            self.process = WarmProcess(command, self.log, self.cwd, env)
            return
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL, cwd=self.cwd, env=env
            )

    def _all_events(self):
        return read_lines(self.folder / "events.jsonl")

    def events(self, name):
        """Those of this process, and not of others before or after it in the same folder."""
        return [event for event in self._all_events()[self._first : self._last] if event["event"] == name]

    def device_log(self, kind=None, steps=None, **where):
        """What the stand-in accelerator has logged: all of it, or what lies between two step events, as steps=(3, 4).

        Every entry has kind, time, pid, thread, side_stream and caller. The kinds, with their own fields, are
        transfer (direction: to_host or to_device, bytes, pinned), sync (why), out_of_memory (bytes),
        violation (during, other), hub_kernels (where transformers would fetch some for a GPU), and step_called and
        step_returned around each CollaborativeOptimizer.step().
        """
        start, stop = [self.steps[step]["time"] for step in steps] if steps else (self._began, self._ended)
        where |= {"kind": kind} if kind else {}
        entries = read_lines(self.folder / "device.jsonl")
        return [entry for entry in entries if start <= entry["time"] < stop and where.items() <= entry.items()]

    def bytes_moved(self, steps=None, **where):
        return sum(entry["bytes"] for entry in self.device_log("transfer", steps, **where))

    def by_batch(self, kind, steps=None, thread="MainThread"):
        """A list of one thread's entries for each batch, from one return of the optimizer's step() to the next."""
        batches = [[]]
        for entry in self.device_log(steps=steps, thread=thread):
            if entry["kind"] == "step_returned":
                batches.append([])
            elif entry["kind"] == kind:
                batches[-1].append(entry)
        return batches[1:-1]

    @property
    def output(self):
        return self.log.read_text()

    @property
    def steps(self):
        return {event["step"]: event for event in self.events("step")}

    def wait_for(self, name, where=lambda event: True):
        def found():
            ended = self.process.poll() is not None
            matches = [event for event in self.events(name) if where(event)]
            assert matches or not ended, f"{self.folder.name} ended before its {name} event:\n{self.output}"
            return matches

        return wait_until(found, f"a {name} event from {self.folder.name}")[0]

    def wait_for_step(self, step):
        return self.wait_for("step", lambda event: event["step"] >= step)

    @property
    def address(self):
        """The settings with which another peer joins through this one."""
        maddrs, invite = self.wait_for("ready")["maddrs"], self.folder / "invite"
        return {"initial_peers": maddrs} | ({"invite": invite.read_text().strip()} if invite.exists() else {})

    @property
    def printed_line(self):
        lines = wait_until(
            lambda: [line for line in self.output.split("\n")[:-1] if line.startswith("  potluck peer")], "the line"
        )
        return shlex.split(lines[0])

    def arm(self, kind=None, **details):
        """Sets the fault that faults/sitecustomize.py acts out in this peer, or ends it.

        On the stand-in accelerator, "out_of_memory" fails the next `times` (1) allocations of `at_least` (4096) bytes,
        and only those whose `thread` and `caller` contain these words, if they are given.
        """
        self.folder.mkdir(exist_ok=True)
        (self.folder / "fault").unlink(missing_ok=True)
        if kind:
            (self.folder / "fault.fired").unlink(missing_ok=True)
            (self.folder / "fault").write_text(json.dumps({"kind": kind, **details}))

    def fired(self):
        """The times at which the fault has acted."""
        path = self.folder / "fault.fired"
        return [float(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def tree(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def signal_tree(self, number):
        for process in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self

    def stop_script(self):
        (self.folder / "leave").touch()
        self.finish()
        (self.folder / "leave").unlink()
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.finish()


class Swarm:
    def __init__(self, root, warm=False):
        self.root, self.peers, self.warm = root, [], warm
        self.launcher = lambda name: []  # words before a peer's command, to run it on another host

    def start(self, name, command, env=None, cwd=None):
        self.peers.append(Peer(command, self.root / name, env or {}, self.warm, cwd))
        return self.peers[-1]

    def command(self, name, *words, env=None, **settings):
        """A peer that the `potluck` command runs."""
        own = {"output_dir": self.root / name} | ({} if words[0] == "local" else {"host_maddrs": LOOPBACK})
        return self.start(name, [*self.launcher(name), *POTLUCK, *words, *flags(own | settings)], env)

    def script(self, name, *, env=None, rounds=None, update=None, peer=None, **options):
        """A peer that a user's own training loop runs: see script_peer.py."""
        peer = {"output_dir": str(self.root / name), "host_maddrs": LOOPBACK} | (peer or {})
        options |= {"rounds": rounds or {}, "update": update or {}, "peer": peer}
        return self.start(name, [*self.launcher(name), sys.executable, str(SCRIPT), json.dumps(options)], env)

    def again(self, peer):
        peer.process.wait(PATIENCE)
        peer._last, peer._ended = len(peer._all_events()), time.time()
        return self.start(peer.folder, peer.command, peer.env, peer.cwd)

    def close(self):
        for peer in self.peers:
            if peer.process.poll() is None:
                peer.signal_tree(signal.SIGKILL)
                peer.process.wait()

    def outputs(self):
        logs = (log for peer in self.peers for log in (peer.log, peer.folder / "network.log") if log.exists())
        return "\n".join(f"--- {log.relative_to(log.parents[1])}\n{log.read_text()[-1500:]}" for log in logs)


def assert_one_history(*peers):
    """Every peer logged its steps without a gap, and all logged the same for each."""
    seen = {}
    for peer in peers:
        numbers = [event["step"] for event in peer.events("step")]
        assert numbers, f"{peer.folder.name} made no step"
        assert numbers == list(range(numbers[0], numbers[-1] + 1)), f"{peer.folder.name} logged {numbers}"
        for number, event in peer.steps.items():
            shared = [event[key] for key in ("id", "digest", "loss", "samples", "trainers", "learning_rate")]
            assert seen.setdefault(number, shared) == shared, f"{peer.folder.name} disagrees on step {number}"


def positions(peer, step):
    return [position for start, stop in peer.steps[step]["own_positions"] for position in range(start, stop)]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
