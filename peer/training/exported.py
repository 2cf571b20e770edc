"""Opening an exported model: for `potluck eval` and `merge`, and the end of `potluck local`."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import UsageError, reading
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.tasks.base import Sample, Task
from potluck.peer.tasks.causal import CausalLM
from potluck.peer.tasks.registry import find_task
from potluck.peer.training import lora, models, notes
from potluck.peer.training.blueprint import shelf_of, surveyed
from potluck.peer.training.evaluation import Score, evaluate
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.samples import Samples

_PROMPT_TOKENS, _SAMPLE_TOKENS = 24, 200


def _open(folder: Path, args: HFTrainerArguments, cache: Path | None) -> tuple[Task, Any]:
    models.quiet_transformers()
    kind = find_task(args).kind
    with tempfile.TemporaryDirectory() as scratch:  # as a run would have it, also if it comes from elsewhere
        tokenizer = models.load_tokenizer(str(folder), None)
        kind.prepare_tokenizer(tokenizer)
        models.write_tokenizer(tokenizer, Path(scratch))
        task = kind(args, models.run_tokenizer(Path(scratch)))
    if not notes.holds_adapters(folder):
        if args.model_name_or_path:
            raise UsageError(f"model_name_or_path is for the frozen weights under adapters, and {folder} holds none")
        model, new = models.pretrained_model(task, str(folder), models.config_for(task, str(folder), None), None)
        if new:
            raise UsageError(f"{folder} is not a whole model for the task {task.name}: it lacks {new[0]}")
        return task, model
    frozen = lora.Frozen.read(folder)
    with reading(f"the adapters in {folder}"):
        saved = lora.library().PeftConfig.from_pretrained(folder).base_model_name_or_path
        own = args.model_name_or_path or (saved if not frozen.repo and Path(saved).is_dir() else None)
        config = models.load_config(str(folder / lora.BASE_CONFIG), None)
        model, _ = models.frozen_model(task, frozen.locate(own, cache), config, folder)
        return task, lora.library().PeftModel.from_pretrained(model, folder)


def evaluate_folder(
    folder: Path, args: HFTrainerArguments, corpus: Corpus, cache: Path | None = None, *, with_sample: bool = False
) -> tuple[Score, str]:
    hardware = Hardware(args)
    with tempfile.TemporaryDirectory() as scratch:
        shelf = shelf_of(corpus, args, cache or Path(scratch))
        task, model = _open(folder, surveyed(args, shelf), cache)
        models.check_fit(model, task.tokenizer, args.seq_length)
        samples = Samples(task, shelf, args.seed).held_out()
    try:
        score = evaluate(task, model.to(hardware.device), samples, hardware)
    except torch.OutOfMemoryError:
        raise UsageError(
            f"{hardware.device} has too little memory for this model: try --bf16 or --device cpu"
        ) from None
    if not math.isfinite(score.loss):
        raise UsageError(f"the model in {folder} gives a loss that is not finite")
    return score, _write_sample(task, model, samples[0]) if with_sample and isinstance(task, CausalLM) else ""


@torch.no_grad()
def _write_sample(task: Task, model: Any, start: Sample) -> str:
    """Continues a held-out passage, seeing no more at once than the model was trained on."""
    ids = task.collate([start])["input_ids"][:, : min(_PROMPT_TOKENS, len(start["input_ids"]))]
    generator, window = torch.Generator().manual_seed(0), min(task.args.seq_length, 128)
    for _ in range(_SAMPLE_TOKENS if model.num_parameters() < 10**7 else _SAMPLE_TOKENS // 5):
        logits = model.eval()(input_ids=ids[:, -window:].to(model.device), use_cache=False).logits
        chances = (logits[:, -1, : len(task.tokenizer)].float().cpu() / 0.7).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(chances, 1, generator=generator)], dim=1)
    return str(task.tokenizer.decode(ids[0], skip_special_tokens=True))


def merge(folder: Path, args: HFTrainerArguments, target: Path) -> None:
    _, model = _open(folder, args, None)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        new = Path(scratch) / target.name
        model.merge_and_unload().save_pretrained(new)
        models.copy_tokenizer(folder, new)
        shutil.copyfile(folder / notes.NAME, new / notes.NAME)
        new.replace(target)
