"""Starts a peer, and then its network process, by forking a process that has already made the slow imports.

That takes a tenth of the time. Tests of signals, `potluck local` and Docker start their peers as users do.
"""

import ctypes
import gc
import logging
import multiprocessing
import os
import runpy
import sys
import types
from pathlib import Path
from typing import IO, Any

from potluck.testing import startup

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "potluck.peer.network.main", "potluck.peer.training.loop", "potluck.aux.main", "peft", "datasets"]
    + ["pytest"] * ("pytest" in sys.modules)  # each fork runs the imports of its parent's main module
)


class _NetworkProcess:
    """As much of Popen as a peer uses to start its network process."""

    def __init__(
        self, command: list[str], env: dict[str, str], pass_fds: list[int], stdout: IO[bytes], **_: object
    ) -> None:
        self.returncode: int | None = None
        self.pid = os.fork()
        if self.pid:
            return
        try:
            os.setsid()
            for stream in (1, 2):
                os.dup2(stdout.fileno(), stream)
            os.closerange(3, pass_fds[0])
            os.closerange(pass_fds[0] + 1, 4096)
            os.environ.update(env)
            logging.getLogger("hivemind").setLevel(env["HIVEMIND_LOGLEVEL"])
            startup.in_network_process()
            sys.argv = command[3:]
            runpy.run_module(sys.argv[0], run_name="__main__")
        finally:
            os._exit(1)

    def wait(self) -> None:
        self.returncode = os.waitpid(self.pid, 0)[1]


def _become(launcher: list[str], words: list[str], log: Path, cwd: Path, env: dict[str, str]) -> None:
    gc.freeze()  # a collection would go through all that was imported, and copy its pages
    import torch

    from potluck.peer.network import link

    vars(link)["subprocess"] = types.SimpleNamespace(Popen=_NetworkProcess, DEVNULL=None)
    torch.set_num_threads(1)
    if launcher[:3] == ["ip", "netns", "exec"]:
        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{launcher[3]}", os.O_RDONLY), 0) == 0
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    stream: Any
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.chdir(cwd)
    os.environ.update(env)
    startup.in_main_process()
    sys.argv = words[1:] if words[0] == "-m" else words
    if words[0] == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


class WarmProcess:
    """As much of Popen as the tests use."""

    def __init__(self, command: list[str], log: Path, cwd: Path, env: dict[str, str]) -> None:
        python = command.index(sys.executable)  # here, since the fork may spell it otherwise
        self._process = _context.Process(target=_become, args=(command[:python], command[python + 1 :], log, cwd, env))
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        status = self.poll()
        assert status is not None, "the process did not end"
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)
