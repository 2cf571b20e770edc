"""Chat templates with the habits of real ones, a tokenizer for them, and conversations."""

import json

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from support import tiny

_PROMPT = "{{- 'assistant: ' if add_generation_prompt -}}"
_CALLS = "{%- for c in m.tool_calls or [] -%}{{- c.function.name + c.function.arguments | tojson -}}{%- endfor -%}"
_LISTING = "{{- 'tools: ' + tools | tojson + '<|end|>' if tools -}}"


def each(body, before="", after=_PROMPT):
    return f"{before}{{%- for m in messages -%}}{body}{{%- endfor -%}}{after}"


SIMPLE = each("{{- m.role + ': ' + (m.content or '') + '<|end|>' -}}")  # as SmolLM2 and Llama 3.0
TOOLS = each("{{- m.role + ': ' + (m.content or '') -}}" + _CALLS + "{{- '<|end|>' -}}", _LISTING)  # as Qwen2.5
NO_END = each(  # as GLM-4.5
    "{{- {'user': '<|user|>', 'tool': '<|result|>'}.get(m.role, '<|bot|>') + m.content -}}" + _CALLS,
    _LISTING,
    "{{- '<|bot|>' if add_generation_prompt -}}",
)
DROPS_THINKING = each(  # as DeepSeek V3
    "{{- '<|user|>' + m.content + '<|bot|>' if m.role == 'user' "
    "else m.content.rpartition('</think>')[2] + eos_token -}}",
    after="",
)
THINKS_LAST = each(  # as Qwen3
    "{{- m.role + ': ' -}}{{- '<think>' + (m.reasoning_content or '') + '</think>' if loop.last and "
    "m.role == 'assistant' -}}{{- m.content + '<|end|>' -}}"
)
CALL_END = TOOLS.replace("{{- '<|end|>' -}}", "{{- '<|call|>' if m.tool_calls else '<|end|>' -}}")  # as gpt-oss

TIDE = {"type": "function", "function": {"name": "tide", "description": "High water"}}
MARKS = ["<|end|>", "<|user|>", "<|bot|>", "<|result|>", "<|call|>", "<think>", "</think>"]


def user(content):
    return {"role": "user", "content": content}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(port="Oban", *, quoted=False, **more):
    arguments = {"port": port}
    return {
        "type": "function",
        "function": {"name": "tide", "arguments": json.dumps(arguments) if quoted else arguments},
        **more,
    }


def tokenizer(template):
    """Of bytes, but for " A", which straddles the end of a prompt."""
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĠA"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(letters)}, [("Ġ", "A")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(MARKS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def task(template, seq_length=512):
    return tiny.task(tokenizer(template), task="instruction", seq_length=seq_length)


def shown(task, *records):
    """Each sample's text, with what is scored in «»."""
    texts = []
    for sample in task.samples(list(records), None):
        runs = np.split(sample["input_ids"], np.flatnonzero(np.diff(sample["labels"] != -100)) + 1)
        assert (sample["labels"] == sample["input_ids"])[sample["labels"] != -100].all()
        texts.append(
            "".join(("«{}»" if n % 2 else "{}").format(task.tokenizer.decode(run)) for n, run in enumerate(runs))
        )
    return texts


def trained_on(template, row):
    """What a row gives, if it passes the review without a warning."""
    made = task(template)
    record = made.clean(row)
    assert not list(made.review([record], [record]))
    return shown(made, record)


def samples(folder, template, rows, **settings):
    path = tiny.write_rows(folder / "chat.jsonl", rows)
    return tiny.samples(folder, tokenizer(template), dataset=[path], task="instruction", **settings)
