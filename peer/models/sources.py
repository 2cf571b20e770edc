"""Where the settings say that the model and the tokenizer are. Checked before the slow imports begin."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from potluck.peer.config.arguments import BasePeerArguments, HFTrainerArguments
from potluck.peer.config.bundled import BUILTIN, CONFIGS
from potluck.peer.errors import UsageError
from potluck.peer.models.downloads import HUB_ID, Files
from potluck.peer.protocol.manifest import FROZEN_FILE

BYTES = f"{BUILTIN}bytes"


@dataclass(frozen=True)
class Sources:
    """Holds the path or Hub id of a model's weights, of its config and of its tokenizer."""

    weights: str | None
    config: str | None
    tokenizer: str | None

    @classmethod
    def of(cls, trainer_args: HFTrainerArguments, peer_args: BasePeerArguments, *, founding: bool) -> Self:
        """A joiner has only those that it stated, to be compared with the run's."""
        stated, named = peer_args.stated(), trainer_args.model_name_or_path
        weights = named and located("model_name_or_path", named)
        if weights and stated.get("model_config_path"):
            raise UsageError("model_name_or_path brings its own config: leave out model_config_path")
        if founding and weights and (Path(weights) / FROZEN_FILE).exists():
            raise UsageError(
                f"model_name_or_path: {weights} lacks its frozen weights. Adapters need potluck merge first"
            )
        if founding and trainer_args.freezes_base and not weights:
            what = "lora_r" if trainer_args.lora_r else trainer_args.task
            raise UsageError(f"{what} adapts pretrained weights: name them with model_name_or_path")
        idle = [name for name, value in trainer_args.stated().items() if name.startswith("lora_") and value]
        if founding and idle and not trainer_args.lora_r:
            raise UsageError(f"{idle[0]} is set, but lora_r is 0")

        def source(name: str) -> str | None:
            if not stated.get(name) and (weights or not founding):
                return weights
            if value := getattr(peer_args, name):
                return located(name, value)
            raise UsageError(f"{name} is not set, and neither is model_name_or_path")

        return cls(weights, source("model_config_path"), source("tokenizer_path"))


def located(name: str, value: str) -> str:
    """The path or Hub id that the setting `name` stands for."""
    if "tokenizer" in name and value == BYTES:
        return value
    if value.startswith(BUILTIN):
        bundled = {f"{BUILTIN}{path.stem}": path for path in CONFIGS.glob("*.json") if "config" in name}
        if value not in bundled:
            known = BYTES if "tokenizer" in name else ", ".join(bundled) or "none"
            raise UsageError(f"{name}: there is no {value}; built in: {known}")
        return str(bundled[value])
    if (path := Path(value).expanduser()).exists():
        return str(path)
    if is_hub_id(value):
        return value
    raise UsageError(f"{name}: {value} does not exist")


def model_folder(name: str, value: str) -> Path:
    """Of a model that may be on the Hub."""
    if Path(source := located(name, value)).exists():
        return Path(source)
    files = Files.at(source, name)
    wanted = (".json", ".safetensors", ".txt", ".model", ".jinja")
    return files.fetch(file for file in files.names if file.endswith(wanted) and "/" not in file)


def is_hub_id(value: str) -> bool:
    """As opposed to a path, perhaps a mistyped one."""
    in_a_folder = "/" in value and Path(value).parent.is_dir()
    return bool(HUB_ID.fullmatch(value)) and not (value.endswith(".json") or in_a_folder)
