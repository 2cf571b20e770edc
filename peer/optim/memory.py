"""The host's memory."""

import contextlib
import ctypes
from pathlib import Path

import psutil


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, which after loading a model is a whole copy of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def available_memory() -> int:
    """Within the limits of this process's container or service, which psutil does not see."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        for group in (Path("/sys/fs/cgroup") / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                available = min(available, int((group / "memory.max").read_text()) - int(stat["anon"]))
    return available
