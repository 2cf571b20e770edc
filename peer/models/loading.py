"""Configs, tokenizers and pretrained weights: reading them, and writing them for others to read safely."""

import copy
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
import transformers.modeling_layers  # here, not at the first model, to be among the slow imports
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from potluck.peer.devices.precision import frozen_precision
from potluck.peer.errors import UsageError, reading
from potluck.peer.models import quantised
from potluck.peer.models.downloads import Files
from potluck.peer.models.pretrained import Checkpoint, account_for_rest, new_weights
from potluck.peer.models.sources import BYTES
from potluck.peer.tasks.base import Task

_END_OF_TEXT = "<|endoftext|>"
GENERATION_CONFIG = "generation_config.json"
_UNTIED = "untied.json"
_SPECIAL_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# Through these a config could have transformers run code or read other files, or name the founder's folders.
_UNSAFE_KEYS = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "quantization_config",
    "configuration_files",
    "name_or_path",
    "transformers_weights",
)
_DTYPES = ("dtype", "torch_dtype")  # each peer has its own, and a nested config's would override it
_TEXT_PARTS = ("text_config", "encoder", "decoder")


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _without_unsafe(value: Any, *also: str) -> Any:
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if key not in also and not any(word in key for word in _UNSAFE_KEYS))
    return {key: _without_unsafe(value[key], *also) for key in kept}


def _config_in(path: Path) -> Any:
    settings = _without_unsafe(json.loads(path.read_text("utf-8-sig")), *_DTYPES)
    if not isinstance(settings, dict) or "model_type" not in settings:
        raise UsageError(f"{path} is not a transformers model config: it has no model_type")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(settings), "utf-8")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def load_config(source: str) -> Any:
    with reading(f"the model config {source}"):
        if not (path := Path(source)).is_file():
            path = Files.at(source, "model").fetch(["config.json"]) / "config.json"
        return _config_in(path)


def config_settings(config: Any) -> dict[str, Any]:
    """What decides how a model computes."""
    saved = json.loads(config.to_json_string(use_diff=False))
    settings: dict[str, Any] = _without_unsafe(saved, "transformers_version", "architectures", *_DTYPES)
    return settings


def text_parts(config: Any) -> Iterator[Any]:
    """The configs within this one that are not for images or sound."""
    for name in _TEXT_PARTS:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            yield from (part, *text_parts(part))


def _byte_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT)


def load_tokenizer(source: str) -> Any:
    with reading(f"the tokenizer {source}"):
        if source == BYTES:
            return _byte_tokenizer()
        files = Files.at(source, "tokenizer") if not Path(source).is_file() else None
        if files and files.revision and not any(re.search(r"tokenizer|vocab|\.model$", name) for name in files.names):
            raise files.lacks("tokenizer.json")
        tokenizer = AutoTokenizer.from_pretrained((files and files.folder) or source, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(
            f"{source} holds no tokenizer that can be saved as a tokenizer.json, the form that peers share"
        )
    return tokenizer


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_bytes())
    saved |= {name: str(token) for name in _SPECIAL_TOKENS if (token := getattr(tokenizer, name))}
    _write_settings(folder / "tokenizer_config.json", saved | {"model_input_names": tokenizer.model_input_names})


def run_tokenizer(folder: Path) -> Any:
    """Reads only a few of the settings: the others can name files and classes."""
    with reading("the run's tokenizer"):
        saved = json.loads((folder / "tokenizer_config.json").read_bytes())
        kept = {name: saved[name] for name in (*_SPECIAL_TOKENS, "model_input_names") if saved.get(name)}
        if (template := folder / "chat_template.jinja").exists():
            kept["chat_template"] = template.read_text("utf-8")  # transformers renders it in Jinja's sandbox
        return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **kept)


def copy_tokenizer(source: Path, target: Path) -> None:
    """And the settings for generating with it."""
    for name in (*_TOKENIZER_FILES, GENERATION_CONFIG):
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def add_stop_tokens(folder: Path, taught: list[int]) -> None:
    """To an export's generation config, so that `generate` ends where training ended its answers."""
    if taught and (path := folder / GENERATION_CONFIG).exists():
        settings = json.loads(path.read_bytes())
        known = settings.get("eos_token_id")
        known = known if isinstance(known, list) else [] if known is None else [known]
        if not set(taught) <= set(known):
            _write_settings(path, settings | {"eos_token_id": list(dict.fromkeys([*taught, *known]))})


def config_for(task: Task, source: str) -> Any:
    config = load_config(source)
    config.update(settings := task.model_settings())
    for part in text_parts(config):  # a model reads some there, and some classes are given nothing else
        part.update({name: value for name, value in settings.items() if hasattr(part, name)})
    return config


def _check_offered(task: Task, config: Any) -> None:
    """transformers' own refusal lists every kind of model that it has."""
    if (offered := getattr(task.model_class, "_model_mapping", None)) is not None and type(config) not in offered:
        kind, needed = config.model_type, task.model_class.__name__
        raise UsageError(f"transformers has no {kind} model for the task {task.name}: choose one that {needed} opens")


def new_model(task: Task, config: Any) -> Any:
    _check_offered(task, config)
    torch.manual_seed(task.args.seed)
    with reading(f"a {config.model_type} model for the task {task.name}"):
        return task.model_class.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _loaded(task: Task, checkpoint: Checkpoint, config: Any, scheme: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    if quantisation := quantised.dequantising(checkpoint, scheme):
        config = copy.deepcopy(config)
        config.quantization_config = quantisation
    torch.manual_seed(task.args.seed)
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True, "trust_remote_code": False}
    options["use_kernels"] = False  # a trainer that wants them takes them once the model is on its device
    with reading(f"the model {checkpoint.source} for the task {task.name}"):
        model, report = task.model_class.from_pretrained(str(checkpoint.folder), config=config, **options)
    if model.can_generate():
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # transformers loads such settings, but would refuse to save the trained model with them
            model.generation_config = GenerationConfig.from_model_config(model.config)
    return model, report


def pretrained_model(
    task: Task, files: Files, config: Any, *, frozen: bool = False
) -> tuple[Any, list[str], Checkpoint]:
    """One that computes what the files hold, with the names of the weights that are new."""
    _check_offered(task, config)
    scheme = quantised.declared(files)
    checkpoint = Checkpoint.fetched(files, pickles=not frozen)
    dtype = frozen_precision(task.args) if frozen else torch.float32
    model, report = _loaded(task, checkpoint, config, scheme, dtype=dtype)
    new = new_weights(model, report, task, files.source)
    account_for_rest(model, report, task, checkpoint)
    return model, new, checkpoint


def frozen_model(task: Task, checkpoint: Checkpoint, config: Any, run_files: Path) -> Any:
    """The model under what is trained, from files that the founder has checked. Only their weights are read."""
    with reading(f"the generation config in {run_files}"):
        generation = GenerationConfig.from_pretrained(run_files) if (run_files / GENERATION_CONFIG).exists() else None
    options = {"dtype": frozen_precision(task.args), "generation_config": generation, "use_safetensors": True}
    model, report = _loaded(task, checkpoint, config, None, **options)
    new_weights(model, report, task, checkpoint.source)
    return model


def take_hub_kernels(model: Any, task: Task) -> None:
    """Those that transformers itself lists for the model's layers and device. A run's config cannot name others."""
    with reading("the Hub's kernels for use_kernels"):
        from kernels import Mode  # type: ignore[import-untyped]

        model.set_use_kernels(
            True, mode=Mode.TRAINING | Mode.TORCH_COMPILE if task.args.torch_compile else Mode.TRAINING
        )


def _write_settings(path: Path, settings: dict[str, Any]) -> None:
    kept = {key: value for key, value in _without_unsafe(settings).items() if not key.endswith("_file")}
    path.write_text(json.dumps(kept, indent=2), "utf-8")


def write_config(model: Any, folder: Path) -> None:
    _write_settings(folder / "config.json", config_settings(model.config))
    if model.can_generate():
        _write_settings(folder / GENERATION_CONFIG, json.loads(model.generation_config.to_json_string()))


def write_untied(model: Any, task: Task, folder: Path) -> None:
    """Which weights a checkpoint has kept apart although its config ties them, as FLAN-T5's does."""
    with torch.device("meta"):
        rebuilt = new_model(task, load_config(str(folder)))
    apart = dict(model.named_parameters()).keys() - dict(rebuilt.named_parameters()).keys()
    ours, theirs = config_settings(model.config), config_settings(rebuilt.config)
    if lost := sorted(key for key in ours if ours[key] != theirs.get(key) and not key.endswith("_file")):
        raise UsageError(f"the model config's {lost[0]} changes when it is saved, so peers would build another model")
    (folder / _UNTIED).write_text(json.dumps(sorted(apart)), "utf-8")


def freeze_as_built(model: Any, task: Task) -> None:
    """Loading weights thaws those that a model freezes itself, such as Marian's table of positions."""
    with torch.device("meta"):
        built = new_model(task, copy.deepcopy(model.config))
    for name, parameter in built.named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)


def untie(model: Any, folder: Path) -> None:
    with reading("the run's list of untied weights"):
        for name in json.loads((folder / _UNTIED).read_bytes()):
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, copy.deepcopy(model.get_parameter(name)))


def check_fit(model: Any, task: Task) -> None:
    rows = model.get_input_embeddings().weight.shape[0]
    if len(task.tokenizer) > rows:
        raise UsageError(f"the tokenizer has {len(task.tokenizer)} tokens, but the model's vocab_size is {rows}")
    check_length(model, task)


def check_length(model: Any, task: Task) -> None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(positions, int) and (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts from there
    if isinstance(positions, int) and 0 < positions < task.positions:
        needs = f", which takes {task.positions}" if task.positions != task.args.seq_length else ""
        raise UsageError(f"seq_length is {task.args.seq_length}{needs}, but the model has only {positions} positions")
