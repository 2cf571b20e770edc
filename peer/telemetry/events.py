"""A peer's record of what has happened."""

import logging
import time
from pathlib import Path
from typing import Any

from potluck.peer.telemetry import console
from potluck.peer.telemetry.incidents import Incidents, incident_text
from potluck.peer.telemetry.log_files import EventFile


class Events:
    """Records events in events.jsonl and in the log, from any thread.

    Recording sets nothing else in motion, and never waits for the console. What must act on a step or a change is an
    `Observer` of the engine.
    """

    def __init__(self, path: Path) -> None:
        self._file = EventFile(path)
        self.incidents = Incidents()

    def emit(self, event: str, text: str | None = None, *, warning: bool = False, **fields: Any) -> None:
        now = time.time()
        self._file.append({"event": event, "time": now, **fields, **({"message": text} if text else {})})
        if text:
            self.say(text, warning=warning)
        if incident := incident_text(event, text):
            self.incidents.add(now, printable(incident))

    def say(self, text: str, *, warning: bool = False) -> None:
        console.log(logging.WARNING if warning else logging.INFO, printable(text))

    def close(self) -> None:
        self._file.close()
        console.drain()


def printable(text: str) -> str:
    """Text that may quote another peer, with nothing left in it that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)
