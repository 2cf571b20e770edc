"""The main process's end of the network process. It does not import hivemind."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from potluck.peer.network import ipc


class Link:
    def __init__(self, log: Path) -> None:
        self.inbox: queue.SimpleQueue[ipc.ToMain | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[ipc.ToNetwork | None] = queue.SimpleQueue()
        self._log = log
        self._socket, theirs = socket.socketpair()
        # A fresh interpreter, not a fork: that is safe beside threads and CUDA, and needs no main guard in a script.
        command = [sys.executable, "-P", "-m", "potluck.peer.network.process", str(theirs.fileno()), str(os.getpid())]
        quiet = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                env={"HIVEMIND_LOGLEVEL": "ERROR", **os.environ, **quiet},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the main process, which then leaves in good order
            )
        self._reader = threading.Thread(target=self._read, name="potluck-link-reader", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, name="potluck-link-writer", daemon=True).start()

    def send(self, note: ipc.ToNetwork) -> None:
        self._outbox.put(note)

    def close(self, linger: float = 0) -> None:
        try:
            self.send(ipc.Leave(linger))
            self._reader.join(linger + 3)
        finally:
            self._outbox.put(None)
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
                self.inbox.put(decoder.decode(stream.read(int.from_bytes(header, "little"))))
        self.inbox.put(ipc.Failed(f"the network process ended; {self._log} may say why"))

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports a process that has ended
            while note := self._outbox.get():
                self._socket.sendall(ipc.frame(note))
                del note  # a contribution is large
