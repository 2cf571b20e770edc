"""Finding a task by its name. A run gives only the name, so only code that this machine's user chose can answer."""

import functools
import hashlib
import importlib.metadata
import inspect
import runpy
from dataclasses import dataclass
from pathlib import Path

from potluck.peer.config.arguments import HFTrainerArguments
from potluck.peer.config.parsing import ALL_SETTINGS
from potluck.peer.errors import UsageError, reading
from potluck.peer.tasks.base import Task
from potluck.peer.tasks.causal import CausalLM
from potluck.peer.tasks.classification import Classification
from potluck.peer.tasks.instruction import Instruction
from potluck.peer.tasks.masked import MaskedLM
from potluck.peer.tasks.seq2seq import Seq2Seq

ENTRY_POINTS = "potluck.tasks"
BUILT_IN: dict[str, type[Task]] = {
    kind.name: kind for kind in (CausalLM, MaskedLM, Seq2Seq, Instruction, Classification)
}
_OWN_SETTINGS = {
    "mlm_probability": MaskedLM,
    **dict.fromkeys(("labels", "ignore_labels", "problem_type"), Classification),
}


class UnknownTaskError(UsageError):
    pass


@dataclass(frozen=True)
class Found:
    kind: type[Task]
    digest: str = ""  # of a user's code
    installed: bool = True


def find_task(args: HFTrainerArguments) -> Found:
    return _find(args.task, args.task_file)


@functools.cache
def _find(name: str, file: str | None) -> Found:
    if file:
        if name in BUILT_IN:
            raise UsageError(f"task_file is set, but task is {name}, which is built in: name the file's with --task")
        return _in_file(name, Path(file).expanduser())
    if name in BUILT_IN:
        return Found(BUILT_IN[name])
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        known = ", ".join([*BUILT_IN, *sorted(installed.names)])
        raise UnknownTaskError(f"task: {name} is not among {known}: install its package, or pass --task_file")
    with reading(f"the task {name}"):
        kind = installed[name].load()
    if not (_is_task(kind) and kind.name == name):
        raise UsageError(f"the entry point {name} is not a potluck.Task of that name, with a samples method")
    return _found(kind, Path(inspect.getfile(kind)), installed=True)


def _is_task(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Task) and not inspect.isabstract(value)


def _in_file(name: str, path: Path) -> Found:
    with reading(f"task_file {path}"):
        defined = runpy.run_path(str(path), run_name="potluck_task")
    kinds = {getattr(value, "name", None): value for value in defined.values() if _is_task(value)}
    if name not in kinds:
        raise UsageError(f"task_file: {path} defines no potluck.Task with name = {name!r} and a samples method")
    return _found(kinds[name], path, installed=False)


def _found(kind: type[Task], path: Path, *, installed: bool) -> Found:
    taken = ALL_SETTINGS.keys() - {field.name for field in HFTrainerArguments.declared()}
    with reading(f"the settings of the task {kind.name}"):
        own = kind.arguments.own()
    if clash := next((field.name for field in own if field.name in taken), None):
        raise UsageError(f"the task {kind.name} declares {clash}, which is one of Potluck's settings: rename it")
    return Found(kind, _digest(path) if kind.version is None else f"version {kind.version}", installed)


def _digest(path: Path) -> str:
    """Whatever the line ends."""
    return hashlib.sha256(b"\n".join(path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()).strip()).hexdigest()


def refuse_idle_settings(args: HFTrainerArguments) -> None:
    """A founder's."""
    stated = {name for name, value in args.stated().items() if value not in (None, [])}
    for name, kind in _OWN_SETTINGS.items():
        if name in stated and args.task in BUILT_IN and args.task != kind.name:
            raise UsageError(f"{name} is for the task {kind.name}, but task is {args.task}")
