"""What a package needs to add commands to `potluck`. Never imports torch."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from potluck.peer.config.arguments import Steps
from potluck.peer.config.fields import Scope, Settings, setting
from potluck.peer.config.schedule import in_steps
from potluck.peer.data.corpus import Corpus
from potluck.peer.data.files import format_of, rows_of, text_of
from potluck.peer.data.streams import hub_rows
from potluck.peer.errors import UsageError, reading
from potluck.peer.models.sources import located, model_folder
from potluck.peer.startup import slow_imports
from potluck.peer.storage.files import atomically, hash_of
from potluck.peer.storage.hub import asking
from potluck.peer.telemetry.events import printable
from potluck.peer.telemetry.tables import table

__all__ = [
    "CommandGroup",
    "Corpus",
    "Scope",
    "Settings",
    "Steps",
    "Subcommand",
    "asking",
    "atomically",
    "format_of",
    "hash_of",
    "hub_rows",
    "in_steps",
    "located",
    "model_folder",
    "printable",
    "reading",
    "rows_of",
    "setting",
    "table",
    "text_of",
    "unused_path",
]

ENTRY_POINTS = "potluck.commands"


@dataclass(frozen=True)
class Subcommand:
    summary: str
    arguments: type[Settings]
    function: str  # as module:name, imported once the arguments are found good, and called with them

    def run(self, values: dict[str, Any]) -> None:
        args = self.arguments.pick(values)
        with slow_imports():
            function = pkgutil.resolve_name(self.function)
        function(args)


@dataclass(frozen=True)
class CommandGroup:
    summary: str
    commands: Mapping[str, Subcommand]


def unused_path(name: str, value: str, *, folder: bool = False) -> Path:
    """Where the setting `name` asks for a result to go. Call it before the work."""
    path = Path(value).expanduser()
    if path.exists() and not (folder and path.is_dir() and not any(path.iterdir())):
        raise UsageError(f"{name}: {value} exists, and would be overwritten: move it away, or choose another")
    if not next(above for above in path.absolute().parents if above.exists()).is_dir():
        raise UsageError(f"{name}: {value} lies below a file")
    return path
