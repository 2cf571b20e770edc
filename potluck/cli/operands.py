"""The operand that `potluck eval` and `merge` share."""

from pathlib import Path
from typing import Any

from potluck.peer.errors import UsageError


def model_operand(values: dict[str, Any], command: str) -> Path:
    if not values["operand"]:
        raise UsageError(f"name the model's folder, as in: potluck {command} outputs/model")
    return Path(values["operand"]).expanduser()
