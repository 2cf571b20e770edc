"""events.jsonl, and the log lines and progress bars that go with it."""

import json
import logging
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from potluck.peer.storage.files import write_failure

logger = logging.getLogger("potluck")


class Events:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.listeners: list[Callable[[dict[str, Any]], None]] = []
        self._bar: tqdm[NoReturn] | None = None

    def emit(self, event: str, text: str | None = None, *, warning: bool = False, **fields: Any) -> None:
        entry = {"event": event, "time": time.time(), **fields, **({"message": text} if text else {})}
        try:
            with self._lock, self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise write_failure(self._path, error) from error
        if text:
            self.say(text, warning=warning)
        for listener in self.listeners:
            listener(entry)

    def say(self, text: str, *, warning: bool = False) -> None:
        logger.log(logging.WARNING if warning else logging.INFO, "%s", printable(text))

    def show_download(self, what: str, done: int, total: int) -> None:
        if done == 0 or self._bar is None:
            self.close()
            redraw = 0.1 if sys.stderr.isatty() else 10.0  # each redraw is a line in a log file
            self._bar = tqdm(
                desc=f"Downloading {what}", total=total, initial=done, unit="B", unit_scale=True, mininterval=redraw
            )
        self._bar.update(done - self._bar.n)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def printable(text: str) -> str:
    """Text that may quote another peer, with nothing left in it that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)
