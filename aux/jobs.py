"""Work that must neither delay nor hang the peer runs as a process of its own, at low priority."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from potluck.peer import hub_kernels
from potluck.peer.errors import DamagedError, PotluckError, UsageError, one_line
from potluck.peer.storage.hub import BusyError

T = TypeVar("T")
_NICENESS = 10


class Answer(msgspec.Struct, frozen=True):
    value: Any = None
    failure: str | None = None
    usage: bool = False  # retrying cannot mend it
    wait: float = 0.0  # the seconds that the Hub has asked for before a retry

    @classmethod
    def of(cls, error: Exception) -> Self:
        text = str(error) if isinstance(error, PotluckError) else one_line(error)  # ours end with the remedy
        wait = error.wait if isinstance(error, BusyError) else 0.0
        return cls(failure=text, usage=isinstance(error, UsageError | DamagedError), wait=wait)


class Job:
    """Runs a module that calls `work_on_order`. The job ends when its input is closed, as it is if the peer dies."""

    def __init__(self, module: str, order: msgspec.Struct, log: Path) -> None:
        self._log = log
        self._answers = tempfile.TemporaryFile()  # noqa: SIM115 - closed by end()
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=self._answers,
                stderr=errors,
                bufsize=0,
                process_group=0,  # out of Ctrl-C's way; a session of its own would undo the low priority
            )
        assert self._process.stdin is not None
        self._orders = self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._orders.write(msgspec.json.encode(order) + b"\n")

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def answer(self) -> Answer | None:
        """The latest. None while the job runs and has given none."""
        running, descriptor = self.running, self._answers.fileno()
        if lines := os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\n")[:-1]:
            return msgspec.json.decode(lines[-1], type=Answer)
        return None if running else Answer(failure=f"it ended with status {self._process.returncode}; see {self._log}")

    def end(self, grace: float = 0) -> None:
        self._orders.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            if self.running:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            self._answers.close()


class Worker:
    """The job's own side."""

    def __init__(self, grace: float) -> None:
        self.dismissed = threading.Event()
        self._grace = grace
        self._answers = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # what libraries print is no answer

    def tell(self, answer: Answer) -> None:
        self._answers.write(msgspec.json.encode(answer) + b"\n")

    def end_when_dismissed(self) -> None:
        while os.read(0, 1):
            pass
        self.dismissed.set()
        threading.Event().wait(self._grace)
        os.killpg(0, signal.SIGKILL)


def work_on_order(kind: type[T], work: Callable[[T, Worker], Any], grace: float = 0) -> None:
    os.nice(_NICENESS)
    hub_kernels.configure(allowed=False)
    signal.signal(signal.SIGTERM, lambda *_: None)  # a service manager signals all at once, but the peer may need us
    worker, order = Worker(grace), msgspec.json.decode(sys.stdin.buffer.readline(), type=kind)
    threading.Thread(target=worker.end_when_dismissed, daemon=True).start()
    try:
        worker.tell(Answer(work(order, worker)))
    except (PotluckError, OSError) as error:
        worker.tell(Answer.of(error))
    os._exit(0)  # tearing down torch takes a second
