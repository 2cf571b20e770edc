"""File work off the event loop. A slow disk must not look like a hung process to the watchdog, or to other peers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from potluck.peer.storage import files

T = TypeVar("T")


class Disk:
    """Runs jobs in the order of their calls, each to its end even if its caller is cancelled."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "potluck-disk")

    def run(self, job: Callable[..., T], *args: Any) -> Awaitable[T]:
        return asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, job, *args))


@contextlib.asynccontextmanager
async def writing(path: Path, *, durable: bool) -> AsyncIterator[Callable[[bytes], Awaitable[int]]]:
    """files.atomically for a coroutine. Gives the function that writes."""
    disk, stack = Disk(), contextlib.ExitStack()
    try:
        file = await disk.run(lambda: stack.enter_context(files.atomically(path, durable=durable)))
        yield partial(disk.run, file.write)
    except BaseException as error:
        await disk.run(stack.__exit__, type(error), error, error.__traceback__)
        raise
    await disk.run(stack.close)
