"""A model's completions of a function."""

import re
import sys

import torch
from transformers import GenerationConfig

from potluck import UsageError
from potluck.commands import model_folder
from potluck.recipes.codeparrot.arguments import HumanEvalArguments
from potluck.tasks import Exported

_STOPS = ["\nclass", "\ndef", "\n#", "\n@", "\nprint", "\nif"]  # unindented, so the function has ended


def first_block(completion: str) -> str:
    return re.split("|".join(_STOPS), completion)[0].rstrip()


class Writer:
    """Has a model complete functions. Only the command's settings decide how, and none that came with the model."""

    def __init__(self, args: HumanEvalArguments, prompts: list[str]) -> None:
        device = "auto" if args.device_int is None else "cpu" if args.device_int < 0 else f"cuda:{args.device_int}"
        stated = {"device": device, "task": "causal-lm", "seq_length": 2}
        with Exported(model_folder("model_ckpt", args.model_ckpt), stated, data=False) as exported:
            self._args = args
            self._model = exported.model
            self._tokenizer = exported.task.tokenizer
        if (end := self._tokenizer.eos_token_id) is None:
            raise UsageError(f"model_ckpt: the tokenizer of {args.model_ckpt} has no end-of-text token")
        self._settings = {"eos_token_id": end, "pad_token_id": end, "do_sample": args.do_sample, "stop_strings": _STOPS}
        if args.do_sample:
            self._settings |= {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
        self._model.generation_config = GenerationConfig()  # a penalty of the model's own would change the figures
        longest = max(len(self._ids(prompt)) for prompt in prompts)
        if longest + args.max_new_tokens > (
            most := getattr(self._model.config, "max_position_embeddings", sys.maxsize)
        ):
            raise UsageError(
                f"a prompt of {longest} tokens and max_new_tokens, {args.max_new_tokens}, are more than the "
                f"model's {most} positions"
            )
        torch.manual_seed(args.seed)

    def _ids(self, prompt: str) -> list[int]:
        return [self._tokenizer.eos_token_id, *self._tokenizer(prompt, add_special_tokens=False).input_ids]

    def completions(self, prompt: str) -> list[str]:
        args = self._args
        tokenizer = self._tokenizer
        texts = list[str]()
        ids = self._ids(prompt)
        count = args.n_samples if args.do_sample else 1
        for done in range(0, count, args.batch_size):
            inputs = torch.tensor([ids] * min(args.batch_size, count - done), device=self._model.device)
            written = self._model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=args.max_new_tokens,
                tokenizer=tokenizer,
                **self._settings,
            )
            # With the prompt, since some tokenizers drop a text's first space.
            given, *whole = tokenizer.batch_decode([ids, *written.tolist()], skip_special_tokens=True)
            texts += [first_block(text[len(given) :]) for text in whole]
        return texts
