"""Building a causal language model and its tokenizer: from a founder's settings, or from a run's files."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
import transformers.modeling_layers  # here, not at the first model, to be among the slow imports
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from potluck.peer.errors import PotluckError, UsageError, one_line
from potluck.peer.training.sources import BYTES, Sources

_END_OF_TEXT = "<|endoftext|>"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# Through these a config could have transformers fetch and run code, or tell others of the founder's folders.
_UNSAFE_KEYS = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "quantization_config",
    "configuration_files",
    "name_or_path",
)


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except PotluckError:
        raise
    except Exception as error:  # transformers and the libraries under it raise every kind
        raise UsageError(f"cannot load {what}: {one_line(error)}") from error


def _without_unsafe(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_unsafe(item) for key, item in value.items() if not any(word in key for word in _UNSAFE_KEYS)}


def _config_in(path: Path) -> Any:
    settings = _without_unsafe(json.loads(path.read_text("utf-8-sig")))
    if not isinstance(settings, dict) or "model_type" not in settings:
        raise UsageError(f"{path} is not a transformers model config: it has no model_type")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(settings), "utf-8")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def load_config(source: str, cache: Path | None) -> Any:
    with reading(f"the model config {source}"):
        path = Path(source) / "config.json" if Path(source).is_dir() else Path(source)
        if path.is_file():
            return _config_in(path)
        return AutoConfig.from_pretrained(source, cache_dir=cache, trust_remote_code=False)


def config_settings(config: Any) -> dict[str, Any]:
    """What decides how a model computes."""
    settings: dict[str, Any] = _without_unsafe(json.loads(config.to_json_string(use_diff=False)))
    return {
        key: value for key, value in settings.items() if key not in ("transformers_version", "architectures", "dtype")
    }


def _byte_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT)


def load_tokenizer(source: str, cache: Path) -> Any:
    with reading(f"the tokenizer {source}"):
        if source == BYTES:
            return _byte_tokenizer()
        tokenizer = AutoTokenizer.from_pretrained(source, cache_dir=cache, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(
            f"{source} holds no tokenizer that can be saved as a tokenizer.json, the form that peers share"
        )
    return tokenizer


def run_tokenizer(folder: Path) -> Any:
    """Reads only tokenizer.json and the end-of-text token: the other settings can name files and classes."""
    with reading("the run's tokenizer"):
        end = json.loads((folder / "tokenizer_config.json").read_bytes()).get("eos_token")
        return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token=end)


def new_model(config: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    with reading(f"a causal language model of type {config.model_type}"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def pretrained_model(source: str, cache: Path | None) -> Any:
    with reading(f"the model {source}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, cache_dir=cache, trust_remote_code=False, output_loading_info=True
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{source} is not a whole causal language model: it lacks {missing[0]}")
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads such settings, but would refuse to save the trained model with them
        model.generation_config = GenerationConfig.from_model_config(model.config)
    return model


def founding_model(sources: Sources, seed: int, cache: Path) -> tuple[Any, Any]:
    assert sources.config and sources.tokenizer
    tokenizer = load_tokenizer(sources.tokenizer, cache)
    weights = sources.weights
    model = pretrained_model(weights, cache) if weights else new_model(load_config(sources.config, cache), seed)
    check_causal(model)
    return model, tokenizer


@torch.no_grad()
def check_causal(model: Any) -> None:
    """transformers also builds encoders such as BERT as causal models. They learn to copy the answer."""
    with reading(f"a working {model.config.model_type} model"):
        first, second = (
            model.eval()(input_ids=torch.tensor([[3, 4, last]]), use_cache=False).logits[0] for last in (5, 6)
        )
    if (first - second)[:2].abs().max() > 1e-4 * (first - second)[2].abs().max() + 1e-6 * first.abs().max():
        raise UsageError(f"this {model.config.model_type} model sees later tokens, so it is not causal: set is_decoder")


def run_model(folder: Path, seed: int) -> Any:
    with reading("the run's model config"):
        model = new_model(_config_in(folder / "config.json"), seed)
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def run_model_with(shards: Iterable[Mapping[str, torch.Tensor]], folder: Path, seed: int) -> Any:
    quiet_transformers()
    model = run_model(folder, seed)
    for shard in shards:
        model.load_state_dict(shard, strict=False)
    return model


def export(model: Any, run_files: Path, target: Path) -> None:
    model.save_pretrained(target)
    for name in _TOKENIZER_FILES:
        if (run_files / name).exists():
            shutil.copyfile(run_files / name, target / name)


def write_run_files(model: Any, tokenizer: Any, folder: Path) -> list[str]:
    """Writes what a joiner needs to build both, and returns the files' names."""
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer.save_pretrained(folder)
    for name, settings in (
        ("config.json", config_settings(model.config)),
        ("generation_config.json", json.loads(model.generation_config.to_json_string())),
        ("tokenizer_config.json", json.loads((folder / "tokenizer_config.json").read_bytes())),
    ):
        kept = {key: value for key, value in _without_unsafe(settings).items() if not key.endswith("_file")}
        (folder / name).write_text(json.dumps(kept, indent=2), "utf-8")
    return sorted(path.name for path in folder.iterdir() if path.is_file())


def check_fit(model: Any, tokenizer: Any, seq_length: int) -> None:
    rows = model.get_input_embeddings().weight.shape[0]
    if len(tokenizer) > rows:
        raise UsageError(f"the tokenizer has {len(tokenizer)} tokens, but the model's vocab_size is {rows}")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < seq_length:
        raise UsageError(f"seq_length is {seq_length}, but the model has only {positions} positions")
