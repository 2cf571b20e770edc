"""The main process's end of the network process. It does not import hivemind."""

import contextlib
import os
import queue
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.protocol import notes
from potluck.peer.telemetry.log_files import trim_log

FEWEST_DESCRIPTORS = 128
_SILENT_SECONDS, _STARTING_SECONDS = 15, 180


class Link:
    """Starts the network process, and carries notes to and from it in order, without ever blocking the sender.

    A link outlives the processes that it starts. When one is lost, notes.Lost is the last that is heard of it.
    """

    def __init__(self, log: Path) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        if most != resource.RLIM_INFINITY and most < FEWEST_DESCRIPTORS:
            raise UsageError(f"only {most} files may be open, and a peer needs {FEWEST_DESCRIPTORS}: raise ulimit -n")
        self.inbox: queue.SimpleQueue[ipc.ToMain | None] = queue.SimpleQueue()
        self.log = log
        self._connection = _Connection(self.inbox, log, first=True)
        self._begun = False

    def send(self, note: ipc.ToNetwork) -> None:
        self._begun |= isinstance(note, ipc.Begin)
        if self._begun or isinstance(note, ipc.Start | ipc.Deliver):  # the rest was meant for a process that is gone
            self._connection.outbox.put(note)

    def restart(self) -> None:
        self._connection.end()
        self._begun = False
        self._connection = _Connection(self.inbox, self.log, first=False)

    def close(self, linger: float = 0) -> None:
        try:
            self._connection.outbox.put(ipc.Leave(linger))
            self._connection.reader.join(linger + 3)
        finally:
            self._connection.end()


class _Connection:
    """One network process, and the threads that read, write and watch its socket."""

    def __init__(self, inbox: "queue.SimpleQueue[ipc.ToMain | None]", log: Path, *, first: bool) -> None:
        self.outbox: queue.SimpleQueue[ipc.ToNetwork | None] = queue.SimpleQueue()
        self._inbox = inbox
        self._log = log
        self._loss = notes.Lost("it has ended")
        self._seconds_left = _STARTING_SECONDS
        self._over = threading.Event()
        self._socket, theirs = socket.socketpair()
        # A fresh interpreter, not a fork: that is safe beside threads and CUDA, and needs no main guard in a script.
        command = [sys.executable, "-P", "-m", "potluck.peer.network.process", str(theirs.fileno()), str(os.getpid())]
        quiet = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        # glibc would otherwise map every large message afresh, and a page's first use costs more than copying it.
        quiet |= {"MALLOC_MMAP_THRESHOLD_": str(2**24), "MALLOC_TRIM_THRESHOLD_": str(2**26)}
        try:
            with theirs, log.open("ab") as output:  # appending lets it be trimmed while it is open
                if first:
                    output.truncate(0)
                self._process = subprocess.Popen(
                    command,
                    env={"HIVEMIND_LOGLEVEL": "ERROR", **os.environ, **quiet},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C is for the main process, which then leaves in good order
                )
        except OSError as error:
            raise PotluckError(f"cannot start the network process: {error}") from error
        self.reader = threading.Thread(target=self._read, name="potluck-link-reader", daemon=True)
        self.reader.start()
        for job in (self._write, self._watch):
            threading.Thread(target=job, name="potluck-link", daemon=True).start()

    def end(self) -> None:
        self._over.set()
        self.outbox.put(None)
        if self._process.returncode is None:
            # Its group holds p2pd too. Until it is reaped below, its id cannot pass to another process.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._socket.close()

    def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(ipc.ToMain)
        with contextlib.suppress(OSError, msgspec.DecodeError), self._socket.makefile("rb") as stream:
            while header := stream.read(ipc.HEADER_BYTES):
                note = decoder.decode(stream.read(int.from_bytes(header, "little")))
                if isinstance(note, notes.Lost):
                    self._loss = note
                    break
                if isinstance(note, ipc.Alive):
                    self._seconds_left = _SILENT_SECONDS
                else:
                    self._inbox.put(note)
        self._inbox.put(self._loss)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports a process that has ended
            while note := self.outbox.get():
                self._socket.sendall(ipc.frame(note))

    def _watch(self) -> None:
        # Counts its own wakings, not the clock, so that a machine that has slept is not taken for a hang.
        while not self._over.wait(1):
            trim_log(self._log)
            self._seconds_left -= 1
            if self._seconds_left == 0:
                self._loss = notes.Lost("it stopped answering")
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
