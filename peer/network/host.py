"""What the parts of the network process share, beside the node."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from potluck.peer.checkpoint.folder import Folder
from potluck.peer.compression.scheme import Scheme
from potluck.peer.protocol.layouts import Layout
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.notes import Note, Notice
from potluck.peer.protocol.state import NodeState


class Signal:
    """Wakes those that wait for something to change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, timeout: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()

    async def until(self, condition: Callable[[], object], timeout: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()
        return bool(condition())


class Tasks:
    """Background tasks, whose failure ends the process instead of passing unseen."""

    def __init__(self) -> None:
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)


@dataclass
class Host:
    """The node's state, which only the node writes, and what the I/O around it needs."""

    state: NodeState
    folder: Folder
    tasks: Tasks
    tell: Callable[[Note], None]  # the main process
    on_run: Callable[[], None]
    changed: Signal = field(default_factory=Signal)  # after every event
    scheme: Scheme = field(init=False)
    stepped_at: deque[float] = field(default_factory=lambda: deque(maxlen=256))  # the times of the last steps
    snapshots_saved: deque[int] = field(default_factory=lambda: deque(maxlen=8))  # the steps of the last few
    _followed: Run | None = None
    _layout: Layout | None = None

    @property
    def stall_timeout(self) -> float:
        """For a download from a donor that still answers pings."""
        return max(self.state.args.averaging_timeout, 2 * self.state.failure_timeout)

    def follow_run(self) -> None:
        """Has the codecs and the transport follow a change of the node's run, or of the plan for its next step."""
        head = self.state.known_history.head.record if self.state.known_history else None
        layout = head.layout if head else None
        if (run := self.state.known_run) and (run is not self._followed or layout != self._layout):
            self._followed, self._layout, self.scheme = run, layout, Scheme(run, head)
            self.on_run()

    def notice(self, event: str, text: str | None, *, warning: bool = False, **details: object) -> None:
        self.tell(Notice(event, text, warning, details))
