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


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except PotluckError:
        raise
    except Exception as error:  # transformers, datasets and the libraries under them raise every kind
        raise UsageError(f"cannot load {what}: {one_line(error)}") from error
