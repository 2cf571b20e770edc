"""`potluck merge`."""

from typing import Any

from potluck.cli.operands import model_operand
from potluck.peer.errors import UsageError
from potluck.peer.models import export_metadata
from potluck.peer.startup import slow_imports


def merge(values: dict[str, Any]) -> None:
    folder = model_operand(values, "merge").resolve()
    args = export_metadata.settings_of(folder, values)
    target = folder.with_name(f"{folder.name}-merged")
    if not export_metadata.holds_adapters(folder):
        raise UsageError(f"{folder} holds no adapters to merge")
    if target.exists():
        raise UsageError(f"{target} exists, and would be overwritten: move it away")
    with slow_imports():
        from potluck.peer.models import from_export

    from_export.merge(folder, args, target)
    print(f"The merged model is in {target}")
