"""`potluck eval` and `potluck merge`."""

from pathlib import Path
from typing import Any

from potluck.peer.config.arguments import MAX_COUNT
from potluck.peer.errors import UsageError
from potluck.peer.models import export_metadata
from potluck.peer.startup import slow_imports
from potluck.peer.telemetry.events import printable


def _folder(values: dict[str, Any], command: str) -> Path:
    if not values["operand"]:
        raise UsageError(f"name the model's folder, as in: potluck {command} outputs/model")
    return Path(values["operand"]).expanduser()


def evaluate(values: dict[str, Any]) -> None:
    folder = _folder(values, "eval")
    if values.get("dataset"):
        values = {"eval_fraction": 1} | values
    if whole := values.get("eval_fraction") == 1:
        values = {"max_eval_samples": MAX_COUNT} | values
    export_metadata.corpus_of(
        folder, export_metadata.settings_of(folder, values)
    )  # a mistake is told before the slow imports
    with slow_imports():
        from potluck.peer.training.exported import Exported
        from potluck.peer.training.review import review_held_out
        from potluck.peer.training.samples import HeldOut

    with Exported(folder, values) as exported:
        for finding in review_held_out(exported.samples) if values.get("dataset") else ():
            print(printable(finding.text))
        score = exported.evaluate(samples := HeldOut(exported.samples))
        if not whole:
            return print(score)
        some = f"{exported.task.args.max_eval_samples:,} samples" if samples.records is None else ""
        measured = some or ("the one record" if samples.records == 1 else f"all {samples.records:,} records")
        print(printable(f"{str(score).removeprefix('held-out ')} of {measured} in {exported.shelf.corpus}"))


def merge(values: dict[str, Any]) -> None:
    folder = _folder(values, "merge").resolve()
    args, target = export_metadata.settings_of(folder, values), folder.with_name(f"{folder.name}-merged")
    if not export_metadata.holds_adapters(folder):
        raise UsageError(f"{folder} holds no adapters to merge")
    if target.exists():
        raise UsageError(f"{target} exists, and would be overwritten: move it away")
    with slow_imports():
        from potluck.peer.models import reopening

    reopening.merge(folder, args, target)
    print(f"The merged model is in {target}")
