"""`potluck compression generate` and `perplexity`."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from potluck import UsageError
from potluck.commands import model_folder, printable, table, text_of
from potluck.recipes.compression.arguments import GenerationArguments, PerplexityArguments
from potluck.recipes.compression.task import Compression, with_other_contexts
from potluck.tasks import Exported

_CHARACTERS_PER_TOKEN = 64  # at the most, so that a file that cannot fit need not be read whole


def _positions(model: Any) -> float:
    return getattr(model.config, "max_position_embeddings", None) or math.inf


def _context_ids(task: Compression, args: GenerationArguments) -> list[int]:
    text = ""
    most = args.max_length * task.args.ratios[-1]
    for piece in text_of(Path(str(args.context)).expanduser(), args.encoding):
        if len(text := text + piece) > most * _CHARACTERS_PER_TOKEN:
            raise UsageError(f"context: {args.context} has far over {most:,} tokens, the most that max_length can hold")
    if not text.strip():
        raise UsageError(f"context: {args.context} is empty")
    return task.ids(text)


def _ratio_for(task: Compression, args: GenerationArguments, context: int, question: int) -> int:
    def length(ratio: int) -> int:
        return 1 + sum(divmod(context, ratio)) + question

    ratios = task.args.ratios
    if args.compression_ratio not in (None, *ratios):
        raise UsageError(f"compression_ratio: this compressor was trained at {', '.join(map(str, ratios))}")
    ratio = args.compression_ratio or next((k for k in ratios if length(k) <= 0.75 * args.max_length), ratios[-1])
    if length(ratio) >= args.max_length:
        raise UsageError(
            f"context: at a ratio of {ratio}, its {context:,} tokens and the question take {length(ratio):,} "
            f"positions, and max_length is {args.max_length}"
        )
    return ratio


def prompt_embeddings(task: Compression, model: Any, context: list[int], question: list[int], ratio: int) -> Tensor:
    """What the ratio leaves over stays as tokens."""
    ids = torch.tensor([context + question], device=model.device)
    compressed = len(context) // ratio * ratio
    vectors = task.compressor_outputs(model, ids[:, : max(compressed, 1)])[:, ratio - 1 : compressed : ratio]
    return task.begun(model, torch.cat([vectors, model.get_input_embeddings()(ids[:, compressed:])], 1))


@torch.no_grad()
def generate(args: GenerationArguments) -> None:
    with _opened(args) as exported:
        task, model = exported.task, exported.model
        if args.max_length > _positions(model):
            raise UsageError(f"max_length is {args.max_length}, but the model has only {_positions(model)} positions")
        context, question = _context_ids(task, args), task.question_ids(args.question) if args.question else []
        ratio = _ratio_for(task, args, len(context), len(question))
        torch.manual_seed(args.seed)
        with exported.hardware.computing({}):
            prompt = prompt_embeddings(task, model, context, question, ratio)
            written = model.generate(
                inputs_embeds=prompt,
                attention_mask=torch.ones(prompt.shape[:2], dtype=torch.long, device=model.device),
                do_sample=args.do_sample,
                num_return_sequences=args.num_return_sequences,
                max_new_tokens=args.max_length - prompt.shape[1],
                eos_token_id=task.tokenizer.eos_token_id,
                pad_token_id=task.tokenizer.eos_token_id,
            )
    print(f"{len(context) + len(question):,} tokens in {prompt.shape[1]:,} positions, at a ratio of {ratio}")
    for text in task.tokenizer.batch_decode(written, skip_special_tokens=True):
        print("", *map(printable, text.splitlines()), sep="\n")


def _opened(args: GenerationArguments | PerplexityArguments, **more: Any) -> Exported:
    stated = args.stated() | more | {"super_tokenizer_name_or_path": None}
    folder = model_folder("super_tokenizer_name_or_path", args.super_tokenizer_name_or_path)
    return Exported(folder, stated, data=isinstance(args, PerplexityArguments), kind=Compression)


@torch.no_grad()
def perplexity(args: PerplexityArguments) -> None:
    with _opened(args, **{"eval_fraction": 1} if args.dataset else {}) as exported:
        task, model, samples = exported.task, exported.model, exported.held_out
        if not with_other_contexts(samples):
            raise UsageError("dataset: the samples are all from one document, and the comparison needs two")
        at = [
            [sample | {"ratio": k, "first": sample["first"] // k * k} for sample in samples] for k in task.args.ratios
        ]
        with exported.hardware.computing({}):
            rows = {
                "Its own, compressed": [task.perplexity(model, some) for some in at],
                "Another document's, compressed": [task.perplexity(model, with_other_contexts(some)) for some in at],
                "None": [task.perplexity(model, samples, "none")] * len(at),
                "Its last tokens, in as many positions": [task.perplexity(model, some, "truncated") for some in at],
            }
            if task.args.seq_length <= _positions(model):
                rows["All its tokens"] = [task.perplexity(model, samples, "full")] * len(at)
            model.addition = task.extend(model).to(model.device).eval()
            rows["Its own, by an untrained compressor"] = [task.perplexity(model, some) for some in at]
    documents, tokens = {sample["document"] for sample in samples}, task.weight(task.collate(samples))
    print(f"Perplexity of {tokens:,} tokens, in {len(samples)} samples from {len(documents)} documents")
    cells = [[name, *(f"{value:.2f}" for value in values)] for name, values in rows.items()]
    print("\n".join(table(["Context", *(f"Ratio {ratio}" for ratio in task.args.ratios)], cells)))
