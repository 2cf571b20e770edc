"""`potluck eval`."""

from typing import Any

from potluck.cli.operands import model_operand
from potluck.peer.config.arguments import MAX_COUNT
from potluck.peer.models import export_metadata
from potluck.peer.startup import slow_imports
from potluck.peer.telemetry.events import printable


def evaluate(values: dict[str, Any]) -> None:
    folder = model_operand(values, "eval")
    if values.get("dataset"):
        values = {"eval_fraction": 1} | values
    if whole := values.get("eval_fraction") == 1:
        values = {"max_eval_samples": MAX_COUNT} | values
    # A mistake is told before the slow imports.
    export_metadata.corpus_of(folder, export_metadata.settings_of(folder, values))
    with slow_imports():
        from potluck.peer.training.data_checks import review_held_out
        from potluck.peer.training.exported_model import Exported
        from potluck.peer.training.samples import HeldOut

    with Exported(folder, values) as exported:
        for finding in review_held_out(exported.samples) if values.get("dataset") else ():
            print(printable(finding.text))
        score = exported.evaluate(samples := HeldOut(exported.samples))
        if not whole:
            return print(score)
        some = f"{exported.task.args.max_eval_samples:,} samples" if samples.records is None else ""
        measured = some or ("the one record" if samples.records == 1 else f"all {samples.records:,} records")
        print(printable(f"{str(score).removeprefix('held-out ')} of {measured} in {exported.dataset.corpus}"))
