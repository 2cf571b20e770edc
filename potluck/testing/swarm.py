"""Real peers on loopback, as separate processes, and checks of what they logged."""

import contextlib
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from potluck.testing.warm_start import WarmProcess

T = TypeVar("T")
Event = dict[str, Any]
Settings = dict[str, Any]
Environment = dict[str, str]

POTLUCK = [sys.executable, "-m", "potluck"]
SCRIPT = Path(__file__).with_name("script_peer.py")
LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]
# Measured on loopback, bandwidths would leave to chance which peers reduce. None has one measured after all.
_EVEN_LINKS: Settings = {"bandwidth": 100}
TIMEOUT = int(os.environ.get("POTLUCK_TEST_TIMEOUT", 120))


def flags(settings: Mapping[str, object]) -> list[str]:
    words = []
    for key, value in settings.items():
        words += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return words


def wait_until(condition: Callable[[], T], what: str, timeout: float = TIMEOUT) -> T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def read_lines(path: Path) -> list[Event]:
    """The JSON of each whole line, in a file that may be growing or not yet there."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Peer:
    """One start of a peer's process, with its output and the events that it logs. Every wait has a deadline."""

    def __init__(self, command: list[str], folder: Path, env: Environment, warm: bool, cwd: Path | None = None) -> None:
        self.command = command
        self.folder = folder
        self.env = env
        self.cwd = cwd or folder.parent
        self.log = self.cwd / f"{folder.name}.log"
        self._first = len(self.all_events())
        self._last: int | None = None
        self.began, self.ended = time.time(), math.inf
        self.log.write_text("")
        # Libraries read their own variables when they are imported, and a warm process is past that.
        warm &= sys.executable in (command[0], command[0] == "ip" and command[4]) and all(
            name.startswith(("PYTHONPATH", "FAULT", "POTLUCK", "HF_TOKEN", "WANDB")) for name in env
        )
        env = {**os.environ, "OMP_NUM_THREADS": "1", "FAULT_FOLDER": str(folder), **env}
        self.process: WarmProcess | subprocess.Popen[bytes]
        if warm:
            self.process = WarmProcess(command, self.log, self.cwd, env)
            return
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL, cwd=self.cwd, env=env
            )

    def all_events(self) -> list[Event]:
        return read_lines(self.folder / "events.jsonl")

    def events(self, name: str) -> list[Event]:
        """Those of this process, and not of others before or after it in the same folder."""
        return [event for event in self.all_events()[self._first : self._last] if event["event"] == name]

    @property
    def output(self) -> str:
        return self.log.read_text()

    @property
    def steps(self) -> dict[int, Event]:
        return {event["step"]: event for event in self.events("step")}

    def wait_for(self, name: str, where: Callable[[Event], object] = lambda event: True) -> Event:
        def found() -> list[Event]:
            ended = self.process.poll() is not None
            matches = [event for event in self.events(name) if where(event)]
            assert matches or not ended, f"{self.folder.name} ended before its {name} event:\n{self.output}"
            return matches

        return wait_until(found, f"a {name} event from {self.folder.name}")[0]

    def wait_for_step(self, step: int) -> Event:
        return self.wait_for("step", lambda event: event["step"] >= step)

    @property
    def address(self) -> Settings:
        """The settings with which another peer joins through this one."""
        maddrs = self.wait_for("ready")["maddrs"]
        invite = self.folder / "invite"
        return {"initial_peers": maddrs} | ({"invite": invite.read_text().strip()} if invite.exists() else {})

    @property
    def printed_line(self) -> list[str]:
        lines = wait_until(
            lambda: [line for line in self.output.split("\n")[:-1] if line.startswith("  potluck peer")], "the line"
        )
        return shlex.split(lines[0])

    def arm(self, kind: str | None = None, **details: object) -> None:
        """Sets the fault that faults.py acts out in this peer, or ends it.

        On the stand-in accelerator, "out_of_memory" fails the next `times` (1) allocations of `at_least` (4096) bytes,
        and only those whose `thread` and `caller` contain these words, if they are given.
        """
        self.folder.mkdir(exist_ok=True)
        (self.folder / "fault").unlink(missing_ok=True)
        if kind:
            (self.folder / "fault.fired").unlink(missing_ok=True)
            (self.folder / "fault").write_text(json.dumps({"kind": kind, **details}))

    def fired(self) -> list[float]:
        """The times at which the fault has acted."""
        path = self.folder / "fault.fired"
        return [float(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def tree(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def signal_tree(self, number: int) -> None:
        for process in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def finish(self, status: int = 0) -> Self:
        assert self.process.wait(TIMEOUT) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self

    def stop_script(self) -> Self:
        (self.folder / "leave").touch()
        self.finish()
        (self.folder / "leave").unlink()
        return self

    def stop(self) -> Self:
        self.process.send_signal(signal.SIGTERM)
        return self.finish()


class Swarm:
    """Starts peers, each with a folder of its name under `root`. `close` kills those that still run."""

    def __init__(self, root: Path, warm: bool = False) -> None:
        self.root = root
        self.warm = warm
        self.peers: list[Peer] = []
        self.launcher: Callable[[str], list[str]] = lambda name: []  # words that run a peer's command on another host

    def start(
        self, name: str | Path, command: list[str], env: Environment | None = None, cwd: Path | None = None
    ) -> Peer:
        self.peers.append(Peer(command, self.root / name, env or {}, self.warm, cwd))
        return self.peers[-1]

    def command(self, name: str, *words: str, env: Environment | None = None, **settings: object) -> Peer:
        """A peer that the `potluck` command runs."""
        own = {"output_dir": self.root / name} | ({} if words[0] == "local" else {"host_maddrs": LOOPBACK})
        is_member = words[0] in ("peer", "aux") and not settings.get("relay_only")
        settings = own | (_EVEN_LINKS if is_member else {}) | settings
        if settings.get("bandwidth") is None:
            settings.pop("bandwidth", None)
        return self.start(name, [*self.launcher(name), *POTLUCK, *words, *flags(settings)], env)

    def script(
        self,
        name: str,
        *,
        env: Environment | None = None,
        rounds: Settings | None = None,
        update: Settings | None = None,
        peer: Settings | None = None,
        **options: object,
    ) -> Peer:
        """A peer that a user's own training loop runs: see script_peer.py."""
        peer = {"output_dir": str(self.root / name), "host_maddrs": LOOPBACK} | (peer or {})
        options |= {"rounds": _EVEN_LINKS | (rounds or {}), "update": update or {}, "peer": peer}
        return self.start(name, [*self.launcher(name), sys.executable, str(SCRIPT), json.dumps(options)], env)

    def again(self, peer: Peer) -> Peer:
        peer.process.wait(TIMEOUT)
        peer._last, peer.ended = len(peer.all_events()), time.time()
        return self.start(peer.folder, peer.command, peer.env, peer.cwd)

    def close(self) -> None:
        for peer in self.peers:
            if peer.process.poll() is None:
                peer.signal_tree(signal.SIGKILL)
                peer.process.wait()

    def outputs(self) -> str:
        logs = (log for peer in self.peers for log in (peer.log, peer.folder / "network.log") if log.exists())
        return "\n".join(f"--- {log.relative_to(log.parents[1])}\n{log.read_text()[-1500:]}" for log in logs)


def assert_one_history(*peers: Peer) -> None:
    """Every peer logged its steps without a gap, and all logged the same for each."""
    seen: dict[int, list[object]] = {}
    for peer in peers:
        numbers = [event["step"] for event in peer.events("step")]
        assert numbers, f"{peer.folder.name} made no step"
        assert numbers == list(range(numbers[0], numbers[-1] + 1)), f"{peer.folder.name} logged {numbers}"
        for number, event in peer.steps.items():
            shared = [event[key] for key in ("id", "digest", "loss", "samples", "trainers", "learning_rate")]
            assert seen.setdefault(number, shared) == shared, f"{peer.folder.name} disagrees on step {number}"


def positions(peer: Peer, step: int) -> list[int]:
    return [position for start, stop in peer.steps[step]["own_positions"] for position in range(start, stop)]


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
