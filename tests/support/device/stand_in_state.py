"""What the stand-in accelerator keeps track of: its options, its log, its memory and the threads that use it."""

import contextlib
import json
import os
import sys
import threading
import time
import weakref
from pathlib import Path

import torch

NAME = "standin"
OPTIONS = json.loads(os.environ.get("POTLUCK_TEST_DEVICE", "{}"))  # see on_device() in accelerator.py
FOLDER = Path(os.environ["FAULT_FOLDER"]) if "FAULT_FOLDER" in os.environ else None
_SMALLEST_FAILURE = 4096  # smaller allocations are too many to look for the fault's file at each
_LIBRARIES = (str(Path(__file__).parent) + os.sep, str(Path(torch.__file__).parent) + os.sep)


class _Current(threading.local):
    stream = None  # a side stream, while this thread is on one


current = _Current()


def caller():
    """The innermost line of the product on this thread's stack, or else the innermost outside torch."""
    import potluck

    package, nearest = potluck.__path__[0] + os.sep, None
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(package) and not file.startswith(package + "testing"):
            return f"potluck/{file.removeprefix(package)}:{frame.f_lineno}"
        if not nearest and not file.startswith(_LIBRARIES):
            nearest = f"{Path(file).name}:{frame.f_lineno}"
        frame = frame.f_back
    return nearest


def record(kind, **details):
    if FOLDER:
        where = {"thread": threading.current_thread().name, "side_stream": bool(current.stream), "caller": caller()}
        line = json.dumps({"kind": kind, "time": time.time(), "pid": os.getpid(), **where, **details})
        if not os.access(FOLDER, os.F_OK):
            FOLDER.mkdir(parents=True, exist_ok=True)
        with (FOLDER / "device.jsonl").open("ab", buffering=0) as log:  # one write, so that lines never interleave
            log.write(f"{line}\n".encode())


class Memory:
    """The bytes of live storage, on the device and pinned on the host."""

    def __init__(self):
        self.total, self.fraction = OPTIONS.get("memory", 2**36), 1.0
        self.used = self.peak = 0
        self._pinned = {}

    def claim(self, storage):
        size = storage.nbytes()
        if self.used + size > self.total * self.fraction or (size >= _SMALLEST_FAILURE and self._made_to_fail(size)):
            record("out_of_memory", bytes=size)
            raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} bytes, with {self.used} used")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._release, size).atexit = False

    def _release(self, size):
        self.used -= size

    def _made_to_fail(self, size):
        if not FOLDER or not os.access(f"{FOLDER}/fault", os.F_OK):
            return False
        try:
            fault = json.loads((FOLDER / "fault").read_text())
        except (FileNotFoundError, ValueError):
            return False
        if fault["kind"] != "out_of_memory" or size < fault.get("at_least", 0):
            return False
        if fault.get("thread", "") not in threading.current_thread().name or fault.get("caller", "") not in caller():
            return False
        with (FOLDER / "fault.fired").open("a+") as fired:
            fired.seek(0)
            if len(fired.readlines()) >= fault.get("times", 1):
                return False
            print(time.time(), file=fired)
        return True

    def pin(self, tensor):
        storage = tensor.untyped_storage()
        if start := storage.data_ptr():
            self._pinned[start] = start + storage.nbytes()
            weakref.finalize(storage, self._pinned.pop, start, None).atexit = False
        return tensor

    def is_pinned(self, tensor):
        """By address, as CUDA does it, so that a tensor made from a pinned one's array is pinned too."""
        address = tensor.untyped_storage().data_ptr()
        return tensor.is_cpu and any(start <= address < stop for start, stop in self._pinned.copy().items())


class Threads:
    """Finds a thread that uses the device while another is in an operation or in a batch."""

    def __init__(self):
        self._in_operation, self._in_batch, self._reported = [], set(), set()
        self._training = False  # a forward pass that only measures memory, before the first step, opens no batch

    @contextlib.contextmanager
    def operating(self):
        me = threading.current_thread()
        self._in_operation.append(me)
        try:
            for during, threads in ("operation", self._in_operation), ("batch", self._in_batch):
                for other in set(threads) - {me}:
                    if (key := (during, caller())) not in self._reported:
                        self._reported.add(key)
                        record("violation", during=during, other=other.name)
            yield
        finally:
            self._in_operation.remove(me)

    def begin_batch(self, *_):
        if self._training and torch.is_grad_enabled():
            self._in_batch.add(threading.current_thread())

    def end_batch(self, *_):
        self._training = True
        self._in_batch.discard(threading.current_thread())


memory, threads = Memory(), Threads()
