"""Starts a peer, and then its network process, by forking a process that has already made the slow imports.

That takes a tenth of the time. Tests of signals, `potluck local` and Docker start their peers as users do.
"""

import ctypes
import importlib
import logging
import multiprocessing
import os
import runpy
import sys
import types
from pathlib import Path

DEVICE_FOLDER = str(Path(__file__).with_name("device"))
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "hivemind", "potluck.peer.training.loop", "potluck.aux.main", "peft", "datasets", "pytest"]
)


class _NetworkProcess:
    def __init__(self, command, env, pass_fds, stdout, **_):
        self.pid, self.returncode = os.fork(), None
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
            if "faults" in env.get("PYTHONPATH", ""):
                runpy.run_path(str(Path(__file__).with_name("faults") / "sitecustomize.py"))["install"]()
            sys.argv = command[3:]
            runpy.run_module(sys.argv[0], run_name="__main__")
        finally:
            os._exit(1)

    def wait(self):
        self.returncode = os.waitpid(self.pid, 0)[1]


def _become(command, log, cwd, env):
    import torch

    from potluck.peer.network import link

    link.subprocess = types.SimpleNamespace(Popen=_NetworkProcess, DEVNULL=None)
    torch.set_num_threads(1)
    words = command[command.index(sys.executable) + 1 :]
    if command[:3] == ["ip", "netns", "exec"]:
        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{command[3]}", os.O_RDONLY), 0) == 0
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.chdir(cwd)
    os.environ.update(env)
    if "POTLUCK_TEST_DEVICE" in env:  # the network process is a fork, in which the device is absent
        sys.path.append(DEVICE_FOLDER)
        importlib.import_module("stand_in").install()
    sys.argv = words[1:] if words[0] == "-m" else words
    (runpy.run_module if words[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")


class WarmProcess:
    """As much of Popen as the tests use."""

    def __init__(self, command, log, cwd, env):
        self._process = _context.Process(target=_become, args=(command, log, cwd, env))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "the process did not end"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)
