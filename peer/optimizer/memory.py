"""Handing freed memory back to the system."""

import ctypes


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, which after loading a model is a whole copy of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
