"""`potluck eval` and `potluck merge`."""

from pathlib import Path
from typing import Any

from potluck.peer.errors import UsageError
from potluck.peer.startup import slow_imports
from potluck.peer.training import notes


def _folder(values: dict[str, Any], command: str) -> Path:
    if not values["operand"]:
        raise UsageError(f"name the model's folder, as in: potluck {command} outputs/model")
    return Path(values["operand"]).expanduser()


def evaluate(values: dict[str, Any]) -> None:
    folder = _folder(values, "eval")
    args, corpus = notes.evaluation_of(folder, values)
    with slow_imports():
        from potluck.peer.training.exported import evaluate_folder

    print(evaluate_folder(folder, args, corpus)[0])


def merge(values: dict[str, Any]) -> None:
    folder = _folder(values, "merge").resolve()
    args, target = notes.settings_of(folder, values), folder.with_name(f"{folder.name}-merged")
    if not notes.holds_adapters(folder):
        raise UsageError(f"{folder} holds a whole model, and no adapters to merge")
    if target.exists():
        raise UsageError(f"{target} exists, and would be overwritten: move it away")
    with slow_imports():
        from potluck.peer.training import exported

    exported.merge(folder, args, target)
    print(f"The merged model is in {target}")
