"""Output that never holds a peer up, whether the console is full, closed or stopped.

Whoever has something to say puts it in a bounded queue, and a thread of its own writes it, in order. A command owns its
process, so it puts that queue behind sys.stdout and sys.stderr, which covers the output of libraries too. In a user's
script the streams are left alone, and the queue lies in front of the script's logging handlers.

logging's QueueListener does not fit: it cannot bound its wait at exit, and carries neither prints nor progress bars.
"""

import atexit
import contextlib
import io
import logging
import os
import queue
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from tqdm import tqdm

logger = logging.getLogger("potluck")

MOST_QUEUED = 10_000
DRAIN_SECONDS = 2.0


class _Backlog:
    """Makes writes in order on its own thread. When it is full, the oldest are dropped and counted."""

    def __init__(self, warn: Callable[[str], object]) -> None:
        self._warn = warn
        self._queue: queue.SimpleQueue[tuple[Callable[[], object], int]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a signal handler or a finalizer may write in the middle of a write
        self._dropped = 0
        self._thread: threading.Thread | None = None

    def put(self, write: Callable[[], object], lines: int) -> None:
        with self._lock:
            if self._queue.qsize() >= MOST_QUEUED:
                with contextlib.suppress(queue.Empty):
                    self._dropped += self._queue.get_nowait()[1]
            self._queue.put((write, lines))
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._serve, name="potluck-console", daemon=True)
                with contextlib.suppress(RuntimeError):  # Python starts no thread while it exits
                    self._thread.start()

    def drain(self, deadline: float) -> None:
        if self._thread and self._thread.is_alive():
            self._queue.put(((reached := threading.Event()).set, 0))
            reached.wait(max(deadline - time.monotonic(), 0))

    def _serve(self) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})  # or a background job's write could stop it
        while True:
            write, lines = self._queue.get()
            with self._lock:
                dropped, self._dropped = self._dropped, 0
            if dropped:
                self._try(partial(self._warn, f"{dropped:,} lines were dropped here, since nothing read them"), dropped)
            self._try(write, lines)

    def _try(self, write: Callable[[], object], lines: int) -> None:
        try:
            write()
        except Exception:  # noqa: BLE001 - a script's handler or stream can raise anything
            with self._lock:
                self._dropped += lines


def _wait_for_room(descriptor: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    poller.poll()


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # another program that shares the console has made it non-blocking
            _wait_for_room(descriptor)


class _QueuedFile(io.RawIOBase):
    def __init__(self, descriptor: int, backlog: _Backlog) -> None:
        self.name = descriptor
        self._backlog = backlog
        self._process = os.getpid()

    def write(self, data: Any) -> int:
        data = bytes(data)
        if os.getpid() == self._process:
            self._backlog.put(partial(_write_all, self.name, data), data.count(b"\n"))
        else:  # a fork has no thread to write for it
            _write_all(self.name, data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.name

    def isatty(self) -> bool:
        return os.isatty(self.name)


def _once_writable(streams: list[Any], write: Callable[[], object]) -> None:
    """A thread that blocked inside a stream would hold its lock, which Python needs in order to exit."""
    for stream in streams:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is no file, or is closed
            _wait_for_room(stream.fileno())
    write()


def _record(level: int, text: str) -> logging.LogRecord:
    return logger.makeRecord(logger.name, level, __file__, 0, "%s", (text,), None)


def _handle(record: logging.LogRecord) -> None:
    handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())] or [logging.lastResort]
    _once_writable([getattr(handler, "stream", None) for handler in handlers], partial(logger.handle, record))


_script_backlog = _Backlog(lambda text: _handle(_record(logging.WARNING, text)))
_stream_backlogs: list[_Backlog] = []  # a command's


def open_closed_descriptors() -> None:
    """Or the next file to be opened would take the place of a closed stdout, and be written to."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def queue_streams() -> None:
    """From now on, no write to sys.stdout or sys.stderr waits or fails."""

    def backlog_of(descriptor: int) -> _Backlog:
        _stream_backlogs.append(_Backlog(lambda text: _write_all(descriptor, f"{text}\n".encode())))
        return _stream_backlogs[-1]

    def stream(old: Any, file: Any) -> io.TextIOWrapper:
        return io.TextIOWrapper(file, old and old.encoding, errors="replace", line_buffering=True)

    output = backlog_of(1)
    errors = output if os.path.sameopenfile(1, 2) else backlog_of(2)  # one queue keeps the order between the two
    sys.stdout = stream(sys.stdout, _QueuedFile(1, output))
    sys.stderr = stream(sys.stderr, _QueuedFile(2, errors))


def _submit(write: Callable[[], object], lines: int) -> None:
    if _stream_backlogs:
        write()
    else:
        _script_backlog.put(write, lines)


def log(level: int, text: str) -> None:
    if logger.isEnabledFor(level):
        _submit(partial(logger.handle if _stream_backlogs else _handle, _record(level, text)), 1)


def _use(stream: Any, write: Callable[[], object], lines: int) -> None:
    _submit(write if _stream_backlogs else partial(_once_writable, [stream], write), lines)


def show(text: str) -> None:
    """Prints at every log level, and past the logging handlers, which may keep or send what they are given."""
    _use(sys.stdout, partial(print, f"{text}\n", end="", file=sys.stdout, flush=True), text.count("\n") + 1)


def drain() -> None:
    """Waits, for a short time at most, until all that is queued has been written."""
    deadline = time.monotonic() + DRAIN_SECONDS
    if _stream_backlogs:
        sys.stdout.flush()
        sys.stderr.flush()
    for backlog in (_script_backlog, *_stream_backlogs):
        backlog.drain(deadline)


atexit.register(drain)


@contextlib.contextmanager
def at_level(level: str) -> Iterator[None]:
    """Sets the level of the `potluck` logger. If a script has set up no logging, it is shown on stderr."""
    with contextlib.ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(level.upper())
        if not logger.hasHandlers():
            logger.addHandler(handler := logging.StreamHandler())
            undo.callback(_submit, partial(logger.removeHandler, handler), 0)
        yield


class DownloadBar:
    """Shows the progress of one download after another, unless the `potluck` logger has been set above info."""

    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None

    def update(self, what: str, done: int, total: int) -> None:
        if sys.stderr and logger.level <= logging.INFO:
            _use(sys.stderr, partial(self._draw, what, done, total), 0)

    def close(self) -> None:
        _submit(self._end, 0)

    def _draw(self, what: str, done: int, total: int) -> None:
        if done == 0 or self._bar is None:
            self._end()
            redraw = 0.1 if sys.stderr.isatty() else 10.0  # each redraw is a line in a log file
            self._bar = tqdm(
                desc=f"Downloading {what}", total=total, initial=done, unit="B", unit_scale=True, mininterval=redraw
            )
        self._bar.update(done - self._bar.n)
        if done >= total:
            self._end()

    def _end(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
