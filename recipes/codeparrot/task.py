"""Predicting the next token of source files, and `potluck codeparrot perplexity`."""

from typing import Any

from potluck.commands import model_folder
from potluck.recipes.codeparrot.arguments import EvaluationArguments, TrainingArguments
from potluck.tasks import CausalLM, Exported, Record, check_texts

_ALL = 10**12


class CodeParrot(CausalLM):
    """Trains a model to predict the next token of source files."""

    name = "codeparrot"
    version = 1
    arguments = TrainingArguments
    columns = ("content",)
    other_columns = (("text",),)
    optional_columns = ()
    reads_special_tokens = False  # code that mentions the end-of-text token does not end there

    @classmethod
    def clean(cls, record: Record) -> Record:
        (text,) = check_texts(record, *record).values()
        return {"text": text}


def perplexity(args: EvaluationArguments) -> None:
    stated: dict[str, Any] = {
        "task": CodeParrot.name,
        "device": args.device,
        "per_device_eval_batch_size": args.batch_size,
        "max_eval_samples": min(args.max_eval_steps * args.batch_size, _ALL) if args.max_eval_steps > 0 else _ALL,
    }
    stated |= {"dataset": args.dataset_name, "eval_fraction": 1} if args.dataset_name else {}
    stated |= {"seq_length": args.seq_length} if args.seq_length else {}
    with Exported(model_folder("model_ckpt", args.model_ckpt), stated) as exported:
        print(exported.evaluate())
