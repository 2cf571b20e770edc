"""Held-out loss, a sample of text, and `potluck eval`."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from potluck.peer.errors import UsageError
from potluck.peer.settings.arguments import HFTrainerArguments
from potluck.peer.storage.events import Events
from potluck.peer.training import models
from potluck.peer.training.corpus import Corpus
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.samples import Samples

_PROMPT_TOKENS, _SAMPLE_TOKENS = 24, 200


@dataclass(frozen=True)
class Score:
    loss: float
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    def __str__(self) -> str:
        return f"held-out loss {self.loss:.4f}, perplexity {self.perplexity:.2f}, on {self.tokens} tokens"


def held_out_samples(corpus: Corpus, tokenizer: Any, cache: Path, args: HFTrainerArguments) -> Samples:
    return Samples.load(
        corpus,
        tokenizer,
        cache,
        seq_length=args.seq_length,
        eval_fraction=args.eval_fraction,
        held_out=True,
        workers=args.dataloader_num_workers,
    )


def report(events: Events, step: int, score: Score) -> None:
    events.emit("eval", f"At step {step}: {score}", step=step, loss=score.loss, perplexity=score.perplexity)


@torch.no_grad()
def evaluate(model: Any, samples: Samples, args: HFTrainerArguments, hardware: Hardware) -> Score:
    training, total, tokens = model.training, 0.0, 0
    model.eval()
    indices, size = samples.spread(args.max_eval_samples), args.per_device_eval_batch_size
    for start in range(0, len(indices), size):
        batch = samples.batch(indices[start : start + size], args.pad_to_multiple_of)
        total += float(hardware.loss(model, batch)) * batch.scored_tokens
        tokens += batch.scored_tokens
    model.train(training)
    return Score(total / tokens, tokens)


@torch.no_grad()
def write_sample(model: Any, tokenizer: Any, samples: Samples, seq_length: int) -> str:
    """Continues a held-out passage, seeing no more at once than the model was trained on."""
    ids = samples.batch([samples.count // 2]).input_ids[:, :_PROMPT_TOKENS]
    generator = torch.Generator().manual_seed(0)
    for _ in range(_SAMPLE_TOKENS):
        logits = model.eval()(input_ids=ids[:, -min(seq_length, 128) :].to(model.device), use_cache=False).logits
        chances = (logits[:, -1, : len(tokenizer)].float().cpu() / 0.7).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(chances, 1, generator=generator)], dim=1)
    return str(tokenizer.decode(ids[0], skip_special_tokens=True))


def evaluate_folder(
    folder: Path, args: HFTrainerArguments, corpus: Corpus, *, with_sample: bool = False
) -> tuple[Score, str]:
    models.quiet_transformers()
    hardware = Hardware(args)
    model = models.pretrained_model(str(folder), None).to(hardware.device)
    with tempfile.TemporaryDirectory() as cache:
        tokenizer = models.load_tokenizer(str(folder), Path(cache))
        models.check_fit(model, tokenizer, args.seq_length)
        samples = held_out_samples(corpus, tokenizer, Path(cache), args)
        score = evaluate(model, samples, args, hardware)
        if not math.isfinite(score.loss):
            raise UsageError(f"the model in {folder} gives a loss that is not finite")
        return score, write_sample(model, tokenizer, samples, args.seq_length) if with_sample else ""
