"""The configs and model descriptions that ship inside the package."""

from importlib import resources
from pathlib import Path

BUILTIN = "builtin:"
CONFIGS = Path(str(resources.files("potluck"))) / "configs"


def bundled_config(name: str) -> Path | None:
    """The bundled config that `tiny-lm`, `tiny-lm.yaml` or `configs/tiny-lm.yaml` names."""
    wanted = name.removeprefix("configs/").removesuffix(".yaml")
    return next((path for path in CONFIGS.glob("*.yaml") if path.stem == wanted), None)
