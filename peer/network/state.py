"""What the parts of the network process share."""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from potluck.peer.checkpoint.folder import Folder
from potluck.peer.compression.scheme import Scheme
from potluck.peer.config.arguments import CollaborativeArguments
from potluck.peer.network import ipc
from potluck.peer.protocol import notes
from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Profile
from potluck.peer.protocol.round import failure_timeout
from potluck.peer.protocol.signing import Key
from potluck.peer.protocol.spans import Spans
from potluck.peer.storage.spool import Spool

_REMINDER_SECONDS = 60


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
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)


@dataclass
class State:
    key: Key
    folder: Folder
    args: CollaborativeArguments
    profile: Profile
    heartbeat: float
    tell: Callable[[ipc.ToMain], None]
    tasks: Tasks
    on_run: Callable[[], None] = lambda: None
    changed: Signal = field(default_factory=Signal)
    started: int = field(default_factory=lambda: secrets.randbits(60))  # tells this process from others with its id

    known_run: Run | None = None
    known_history: History | None = None
    scheme: Scheme = field(init=False)
    current: bool = False  # at the head of the run as far as it knows: only then does it lead, or serve weights
    leader: str | None = None
    has_committed: bool = False  # has taken part in a step since it started
    active_trainers: tuple[int, float] = (0, 0.0)  # trainers at work on our head, and when that was known
    lease: Spans = ()
    due: float | None = None  # when the step is expected, on the monotonic clock
    held: tuple[str, Spool] | None = None  # a result, under its hash, that no record names yet
    stepped_at: deque[float] = field(default_factory=lambda: deque(maxlen=256))  # the times of the last steps
    round_seconds: tuple[float, float] = (0.0, 0.0)  # for notes.Apply

    progress: notes.Progress = field(default_factory=notes.Progress)
    ticks: int = 0
    contribution: ipc.Offered | None = None
    parts: Sequence[bytes] = ()  # of that contribution
    loaded: ipc.Loaded | None = None
    snapshots_saved: deque[int] = field(default_factory=lambda: deque(maxlen=8))  # the steps of the last few
    needs_state: bool = False

    _reminded: dict[str, float] = field(default_factory=dict)

    @property
    def me(self) -> str:
        return self.key.peer_id

    @property
    def run(self) -> Run:
        assert self.known_run is not None
        return self.known_run

    @property
    def history(self) -> History:
        assert self.known_history is not None
        return self.known_history

    @property
    def failure_timeout(self) -> float:
        return failure_timeout(self.args.averaging_expiration)

    @property
    def stall_timeout(self) -> float:
        """For a download from a donor that still answers pings."""
        return max(self.args.averaging_timeout, 2 * self.failure_timeout)

    def adopt_run(self, run: Run) -> None:
        self.known_run, self.scheme = run, Scheme(run)
        self.current &= not self.rolled_back
        self.on_run()
        self.changed.fire()

    @property
    def rolled_back(self) -> bool:
        return self.known_history is not None and not self.run.accepts(self.history.head)

    def notice(self, event: str, text: str | None, *, warning: bool = False, **details: object) -> None:
        self.tell(notes.Notice(event, text, warning, details))

    def waiting(self, text: str) -> None:
        """Says why nothing is happening."""
        self.remind("waiting", text)

    def remind(self, event: str, text: str) -> None:
        """Gives a warning at most once a minute."""
        now = time.monotonic()
        self._reminded = {said: at for said, at in self._reminded.items() if now - at < _REMINDER_SECONDS}
        if text not in self._reminded:
            self._reminded[text] = now
            self.notice(event, text, warning=True)
