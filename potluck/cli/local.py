"""`potluck local`: a whole swarm on one machine, each peer a process of its own."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from potluck.peer.auth.keyring import GUEST
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config.arguments import AuxiliaryPeerArguments, BasePeerArguments
from potluck.peer.config.command_arguments import LocalArguments
from potluck.peer.config.parsing import as_words
from potluck.peer.config.roles import AUX_FLAGS, PEER_FLAGS, PRECISION_FLAGS
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.runtime.signals import PARENT_VARIABLE, Stop
from potluck.peer.startup import slow_imports
from potluck.peer.tasks.settings import arguments_class
from potluck.peer.telemetry.events import printable
from potluck.peer.telemetry.log_files import read_events
from potluck.peer.training.peer_config import PeerConfig

_LEAVING_SECONDS = 60  # for a peer to end in, or to write more of its backup and its model
_MOST_EXTENSIONS, _LEAST_WRITTEN = 60, 2**20
_ERROR_PREFIX = "potluck: "


class _Child:
    """One peer of the swarm, as a process whose output is passed on under its name."""

    def __init__(
        self, name: str, command: str, values: dict[str, Any], env: dict[str, str], ended: "queue.Queue[_Child]"
    ) -> None:
        self.name = name
        self.error = ""
        self._folder = Path(values["output_dir"])
        self.heard = False  # whether its end has been acted on
        words = [f"--{key}={word}" for key, value in values.items() for word in as_words(value)]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "potluck", command, *words],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C comes to us, and we stop the peers in order
        )
        self.relaying = threading.Thread(target=self._relay, args=(ended,), daemon=True)
        self.relaying.start()

    def _relay(self, ended: "queue.Queue[_Child]") -> None:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith(_ERROR_PREFIX):
                self.error = line.removeprefix(_ERROR_PREFIX).strip()
            elif line.strip() and (self.name == "aux" or not line.startswith(("step ", "At step "))):  # same for all
                sys.stdout.write(f"{self.name:>9} | {line}")
        self.process.wait()
        ended.put(self)

    def wait_or_kill(self) -> None:
        for _ in range(_MOST_EXTENSIONS):
            before = self._bytes_stored()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_LEAVING_SECONDS)
            if self.process.poll() is not None or abs(self._bytes_stored() - before) < _LEAST_WRITTEN:
                break
        if self.process.poll() is None:
            self.error = "it hung while leaving and was killed, so its backup and its model may be old"
            self.process.kill()
            self.process.wait()
        self.relaying.join(5)  # its last words

    def _bytes_stored(self) -> int:
        total = 0
        for folder, _, names in os.walk(self._folder):
            for name in names:
                with contextlib.suppress(OSError):
                    total += Path(folder, name).stat().st_size
        return total

    def failure(self) -> PotluckError:
        kind = UsageError if self.process.returncode == UsageError.exit_status else PotluckError
        return kind(f"{self.name}: {self.error or f'ended with status {self.process.returncode}'}")


def run_swarm(values: dict[str, Any], stop: Stop) -> None:
    count, root = LocalArguments.pick(values).peers, Folder(BasePeerArguments.pick(values)).root
    if not values["operand"] and len(values) == 1:
        raise UsageError("name a config, as in: potluck local tiny-lm")
    if Path(values.get("state_path", "")).expanduser().is_absolute():
        raise UsageError("state_path must be relative here, since every peer has a backup of its own")
    values |= {
        "host_maddrs": ["/ip4/127.0.0.1/tcp/0"],
        "bandwidth": values.get("bandwidth", 100.0),  # probes of loopback would only measure chance
        "cache_dir": str(root / Path(values.get("cache_dir") or "cache").expanduser()),
    }
    own = {field.name for field in arguments_class(values).own()}
    aux_values = {key: value for key, value in values.items() if key in (AUX_FLAGS | own) - {"client_mode"}}
    aux_values["output_dir"] = str(root / "aux")
    peer_config = PeerConfig.of(aux_values, AuxiliaryPeerArguments)
    if not peer_config.collab_args.min_trainers <= count < peer_config.collab_args.target_group_size:
        raise UsageError(f"peers is {count}, but must be at least min_trainers and below target_group_size")
    folder = Folder(peer_config.peer_args)
    threads = max(1, (os.cpu_count() or 1) // count)
    env = {"OMP_NUM_THREADS": str(threads), **os.environ, PARENT_VARIABLE: str(os.getpid())}
    ended: queue.Queue[_Child] = queue.Queue()
    earlier = list(read_events(folder.events, "ready"))
    children = [_Child("aux", "aux", aux_values, env, ended)]
    try:
        if maddrs := _when_ready(children[0], folder, earlier):
            trainer_values = {key: value for key, value in values.items() if key in (PEER_FLAGS | own) - {"eval_steps"}}
            trainer_values |= {"initial_peers": maddrs, "wait_for_trainers": count}
            guest = folder.invites / GUEST
            if guest.exists():  # in the environment, since every user of a machine can read command lines
                env["POTLUCK_INVITE"] = guest.read_text("ascii").strip()
            for number in range(1, count + 1):
                trainer_values["output_dir"] = str(root / f"trainer-{number}")
                children.append(_Child(f"trainer-{number}", "peer", trainer_values, env, ended))
        _supervise(children, ended)
    finally:
        stop.hold_off()
        failures = _stop_all(children, stop, uploads=bool(values.get("repo_url")))
        if failures and not isinstance(sys.exception(), Exception):  # which would be the cause of theirs
            raise PotluckError("; ".join(map(str, failures))) if failures[1:] else failures[0]
    _print_results(folder, values)


def _when_ready(aux: _Child, folder: Folder, earlier: list[dict[str, Any]]) -> list[str] | None:
    """The auxiliary peer's addresses, or None if it has no run to offer."""
    while aux.process.poll() is None:
        for event in read_events(folder.events, "ready"):
            if event not in earlier:
                return None if event["ended"] else list(event["maddrs"])
        time.sleep(0.1)
    return None


def _supervise(children: list[_Child], ended: "queue.Queue[_Child]") -> None:
    """Returns once the auxiliary peer is done. Like any run, this one goes on without a trainer that is killed."""
    aux, trainers = children[0], set(children[1:])
    while True:
        child = ended.get()
        child.heard = True
        trainers.discard(child)
        status = child.process.returncode
        if status > 0 or (status and (child is aux or not trainers)):
            raise child.failure()
        if status:
            print(f"{child.failure()}; the others go on", flush=True)
        if child is aux:
            return


def _stop_all(children: list[_Child], stop: Stop, *, uploads: bool) -> list[PotluckError]:
    """The auxiliary peer last, so that its backup has the last step. Gives the failures of those that left badly."""
    aux, unheard = children[0], [child for child in children if not child.heard]
    _stop(children[1:])
    if uploads:
        _stop_after_upload(aux, stop)
    _stop([aux])
    # SIGTERM ends only a peer that has not yet set its handler, and so has nothing to save.
    return [child.failure() for child in unheard if child.process.returncode not in (0, -signal.SIGTERM)]


def _stop(children: list[_Child]) -> None:
    for child in children:
        child.process.terminate()
    for child in children:
        child.wait_or_kill()


def _stop_after_upload(aux: _Child, stop: Stop) -> None:
    if aux.process.poll() is not None:
        return
    aux.process.terminate()
    stop.allow_ctrl_c()
    while aux.relaying.is_alive():
        try:
            time.sleep(0.1)
        except KeyboardInterrupt:
            aux.process.send_signal(signal.SIGINT)


def _print_results(folder: Folder, values: dict[str, Any]) -> None:
    with slow_imports():
        from potluck.peer.training.exported_model import Exported

    own = {name: values[name] for name in values.keys() & {"task_file", "device", *PRECISION_FLAGS}}
    with Exported(folder.model, own, folder.cache) as exported:
        score, sample = exported.evaluate(), exported.sample_text()
    before = [event["loss"] for event in read_events(folder.events, "eval") if event["step"] == 0]
    if sample:
        print("\nA sample of what the model writes:\n")
        print("\n".join(f"    {printable(line)}" for line in sample.splitlines()))
    change, details = f"{before[-1]:.4f} before, " if before else "", f" ({score.details})" if score.details else ""
    print(f"\nHeld-out loss: {change}{score.loss:.4f} after{details}")
    print(f"The model is in {folder.model}")
