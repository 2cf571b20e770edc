"""Runs a node's procedures, with no I/O and no clock of its own.

A procedure is a generator. It yields an Operation to have its driver carry that out, and is resumed with the result, or
with the error raised in it. It yields None to wait for a condition, which is looked at again after every event. So a
conversation of several calls reads from top to bottom, and the same events at the same times give the same effects.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Generator
from typing import Any, Generic, TypeVar

from potluck.peer.protocol.effects import Cancel, Effect, Operation
from potluck.peer.protocol.events import Completed

T = TypeVar("T")
Procedure = Generator[Operation | None, Any, T]


class Signal(Operation):
    """What one task waits for without being polled, as each of a leader's held calls does."""


class Task(Generic[T]):
    """A running procedure. It has a `result` once it has returned."""

    result: T

    def __init__(self, procedure: Procedure[T]) -> None:
        self.procedure = procedure
        self.operation: Operation | None = None  # that it waits for
        self.done = False


class Scheduler:
    """Resumes tasks in a fixed order, and collects their effects. An error that a task does not catch ends the node."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.wake_at = math.inf  # the earliest deadline that any task waits for
        self._effects: list[Effect] = []
        self._polled: dict[Task[Any], None] = {}
        self._blocked: dict[object, Task[Any]] = {}
        self._timers: list[tuple[float, int, Signal]] = []  # a heap
        self._order = itertools.count()
        self._changed = False

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)
        self._changed = True

    def notify(self) -> None:
        """Something has changed without an effect, so that all conditions are looked at once more."""
        self._changed = True

    def reached(self, time: float) -> bool:
        """Whether `time` has come. If not, the node asks to be woken then."""
        if self.now < time:
            self.wake_at = min(self.wake_at, time)
        return self.now >= time

    def until(self, condition: Callable[[], object], timeout: float = math.inf) -> Procedure[None]:
        deadline = self.now + timeout
        while not (condition() or self.reached(deadline)):
            yield None
        self._changed = True

    def sleep(self, seconds: float) -> Procedure[None]:
        return self.until(lambda: False, seconds)

    def wait(self, signal: Signal, timeout: float) -> Procedure[None]:
        heapq.heappush(self._timers, (self.now + timeout, next(self._order), signal))
        yield signal

    def fire(self, signal: Signal) -> None:
        if task := self._blocked.pop(signal, None):
            self._polled[task] = None
            self._changed = True

    def join(self, tasks: Collection[Task[Any]], timeout: float = math.inf) -> Procedure[None]:
        return self.until(lambda: all(task.done for task in tasks), timeout)

    def spawn(self, procedure: Procedure[T]) -> Task[T]:
        task = Task(procedure)
        self._polled[task] = None
        self._changed = True
        return task

    def cancel(self, *tasks: Task[Any] | None) -> None:
        for task in tasks:
            if task and not task.done:
                task.done = self._changed = True
                self._polled.pop(task, None)
                if task.operation and self._blocked.pop(task.operation, None) and type(task.operation) is not Signal:
                    self.emit(Cancel(task.operation))
                task.procedure.close()

    def complete(self, event: Completed) -> None:
        if task := self._blocked.pop(event.operation, None):
            self._polled[task] = None
            self._resume(task, event.result, event.error)

    def run(self) -> list[Effect]:
        """Runs all tasks until each waits for something, and returns their effects."""
        self._changed = True
        while self._changed:
            self._changed, self.wake_at = False, math.inf
            while self._timers and (self._timers[0][2] not in self._blocked or self.reached(self._timers[0][0])):
                self.fire(heapq.heappop(self._timers)[2])
            for task in list(self._polled):
                if not task.done:
                    self._resume(task, None, None)
        effects, self._effects = self._effects, []
        return effects

    def _resume(self, task: Task[Any], result: object, error: Exception | None) -> None:
        try:
            task.operation = task.procedure.throw(error) if error else task.procedure.send(result)
        except StopIteration as stop:
            task.result = stop.value
            task.done = self._changed = True
            del self._polled[task]
            return
        if task.operation:
            del self._polled[task]
            self._blocked[task.operation] = task
            self._changed = True
            if type(task.operation) is not Signal:
                self.emit(task.operation)
