"""A checkpoint's files, and whether a model that was loaded from them computes what they hold."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from transformers.modeling_utils import load_state_dict

from potluck.peer.errors import UsageError, reading
from potluck.peer.models.downloads import Files
from potluck.peer.tasks.base import Task
from potluck.peer.telemetry.console import logger

SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")  # torch reads these without running code
WEIGHT_FILE = re.compile(r"\w[\w.-]*\.safetensors(\.index\.json)?")
_PICKLE_FILE = re.compile(r"\w[\w.-]*\.bin")
_CONFIGS = {"config.json", "generation_config.json"}
_ADAPTERS = "adapter_config.json"

TOWER = re.compile(r"(^|\.)(vision_\w+|visual|audio_\w+|multi_modal_projector|embed_(vision|audio)|vqmodel)(?=\.)")
_LOOKS_AHEAD = re.compile(r"(^|\.)mtp\w*(?=\.)")  # multi-token prediction, which only speeds up generating
_PRETRAINING_HEAD = re.compile(r"(^|\.)(pooler|seq_relationship|sop_classifier)\.")
_OTHER_HEAD = re.compile(r"(classifier|score|qa_outputs|multiple_choice_head|v_head)\.")
# Older releases of transformers saved these, and a model now derives them. FP8's are for activations, kept whole here.
_DERIVED = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.(masked_)?bias|causal_mask|inv_freq|(cos|sin)_cached|position_ids"
    r"|token_type_ids|_float_tensor|version|(activation|input)_scale)$"
)


def weight_files(files: Files, *, pickles: bool = False) -> list[str]:
    """Those that transformers reads."""
    if _ADAPTERS in files.names:  # transformers would put them on the weights, or fetch another model to put them on
        raise UsageError(f"{files.setting}: {files.source} holds adapters: merge them first, or name their base model")
    first = next((name for name in SAFETENSORS + _PICKLES * pickles if name in files.names), None)
    if not first:
        raise files.lacks(SAFETENSORS[0])
    if not first.endswith(".json"):
        return [first]
    with reading(str(index := files.fetch([first]) / first)):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    if not all(map((WEIGHT_FILE if first in SAFETENSORS else _PICKLE_FILE).fullmatch, names)):
        raise UsageError(f"{index} names files that are not weights beside it")
    return [first, *names]


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user knows it
    folder: Path
    names: list[str]

    @classmethod
    def fetched(cls, files: Files, *, pickles: bool) -> Self:
        names = weight_files(files, pickles=pickles)
        return cls(files.source, files.fetch([*names, *_CONFIGS.intersection(files.names)]), names)

    def tensors(self) -> dict[str, Tensor]:
        """Without their values."""
        with reading(f"the weights of {self.source}"):
            paths = [self.folder / name for name in self.names if not name.endswith(".json")]
            return {name: value for path in paths for name, value in load_state_dict(path, "meta").items()}


def new_weights(model: Any, report: dict[str, Any], task: Task, source: str) -> list[str]:
    """Those of a head that the checkpoint lacks, or has in another size. Anything else is refused."""
    sizes = {name: (list(theirs), list(ours)) for name, theirs, ours in report["mismatched_keys"]}
    new = sorted({*report["missing_keys"], *sizes})
    for name in new:
        in_base = model.base_model is model or name.startswith(f"{model.base_model_prefix}.")
        if task.new_head and not (in_base and not _PRETRAINING_HEAD.search(name)):
            continue
        if name in sizes:
            theirs, ours = sizes[name]
            raise UsageError(f"{source} has {name} as {theirs}, but its config makes that {ours}: mend the config")
        raise UsageError(f"{source} is not a whole model for the task {task.name}: it lacks {name}")
    return new


def account_for_rest(model: Any, report: dict[str, Any], task: Task, checkpoint: Checkpoint) -> None:
    """Refuses a tensor that was not loaded unless it is no part of what is trained, and names what a user may miss."""
    source = checkpoint.source
    resized = {name.partition(".")[0] for name, *_ in report["mismatched_keys"]}
    replaced = resized | {name.partition(".")[0] for name in report["missing_keys"]}
    loaded = {name.partition(".")[0] for each in (model, model.base_model) for name in each.state_dict()}
    loaded -= replaced - {model.base_model_prefix}
    own = _parts(model.state_dict())
    missed = _parts(checkpoint.tensors()) - own  # a class may drop these without a word
    for name in sorted(report["unexpected_keys"]):
        top = name.partition(".")[0]
        if _DERIVED.search(name) or _PRETRAINING_HEAD.search(name) or _parts([name]) - own:
            continue
        if _is_leftover(name, model.config):
            continue
        if _is_layer_that_looks_ahead(name, model.config.get_text_config()):
            missed.add("multi-token prediction")
        elif top in loaded or not (task.new_head or _OTHER_HEAD.match(name)):
            raise UsageError(
                f"{source} holds {name}, which transformers' {model.config.model_type} model would ignore, and so "
                "compute something else: mend its config, or use a checkpoint that was made for transformers"
            )
        elif _OTHER_HEAD.match(name):
            missed.add(top)
    if missed:
        text = ", ".join(sorted(missed))
        logger.warning("%s", f"The task {task.name} does not use these parts of {source}, and leaves them out: {text}")
    if resized:
        logger.warning("%s", f"The {min(resized)} of {source} has another number of outputs, so it starts anew")


def _parts(names: Iterable[str]) -> set[str]:
    found = (pattern.search(name) for name in names for pattern in (TOWER, _LOOKS_AHEAD))
    return {match[0].lstrip(".") for match in found if match}


def _is_leftover(name: str, config: Any) -> bool:
    """Published checkpoints hold these, but what they compute does not depend on them."""
    if config.model_type == "electra":
        return bool(re.search(r"(^|\.)embeddings_project\.", name)) and config.embedding_size == config.hidden_size
    if config.model_type in ("deberta", "deberta-v2"):
        # Version 3 adds each _weight to its generator's embeddings, and saves the sum as the weight.
        is_summand = name.endswith(("word_embeddings._weight", "position_embeddings._weight"))
        return is_summand or (name.endswith("position_embeddings.weight") and not config.position_biased_input)
    return False


def _is_layer_that_looks_ahead(name: str, config: Any) -> bool:
    """DeepSeek and its like number these on from the last layer."""
    layer, count = re.search(r"\blayers\.(\d+)\.", name), getattr(config, "num_nextn_predict_layers", None)
    return bool(layer and count and 0 <= int(layer[1]) - config.num_hidden_layers < count)
