"""The failures that reach users, as one line and an exit status."""

import contextlib
from collections.abc import Iterator


class PotluckError(Exception):
    """A failure whose message names its cause. Trying again may help."""

    exit_status = 1


class UsageError(PotluckError, ValueError):
    """A mistake that retrying cannot mend."""

    exit_status = 2


class DamagedError(UsageError):
    """Stored or received data that fails its checks."""


def one_line(error: BaseException) -> str:
    """Another library's message, short enough to quote inside ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a class for it. The words are those of MPS, the CPU and cuBLAS."""
    words = ("OutOfMemoryError", "out of memory", "can't allocate memory", "ALLOC_FAILED")
    said = isinstance(error, RuntimeError) and any(word in repr(error) for word in words)
    return said or isinstance(error, MemoryError)


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except PotluckError:
        raise
    except Exception as error:  # transformers, datasets and the libraries under them raise every kind
        raise UsageError(f"cannot load {what}: {one_line(error)}") from error
