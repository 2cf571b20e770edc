"""The failures that reach users, as one line and an exit status."""

import contextlib
from collections.abc import Iterator


class PotluckError(Exception):
    """A failure whose message names its cause. Trying again may help."""

    exit_status = 1


class UsageError(PotluckError, ValueError):
    """A mistake that retrying cannot mend."""

    exit_status = 2


class DamagedError(PotluckError):
    """Stored or received data fails its checks. Only damage to a peer's own files ends that peer."""

    exit_status = 2


class UnreachableError(PotluckError):
    """Another peer gave no answer that is of use. That is never the user's mistake, and is tried again."""


class MissingError(UnreachableError):
    """A donor answered that it does not have something."""


class SilentError(UnreachableError):
    """A peer kept us waiting, as a frozen one does. One that has died fails a call at once."""

    def __init__(self, peer: str, seconds: float) -> None:
        super().__init__(f"no answer in {seconds:.0f} s")
        self.peer = peer


class OutpacedError(UnreachableError):
    """A download is given up, since the run makes steps faster than this peer can fetch them."""


class RefusedError(UnreachableError):
    """A peer answered, and one of the two does not belong to the other's run."""

    WORD = "RefusedError"

    def __repr__(self) -> str:
        """hivemind sends this to the caller, which knows a refusal by the first word."""
        return f"{self.WORD}({str(self)!r})"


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
