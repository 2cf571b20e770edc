"""Importing torch and transformers a little faster."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def slow_imports() -> Iterator[None]:
    """Modules live as long as the process, so the garbage collector's many passes over them are wasted."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
