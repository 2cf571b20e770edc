"""Predicting the next token of running text."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potluck.peer.data.records import CONTINUES, Record
from potluck.peer.errors import UsageError, reading
from potluck.peer.tasks.base import IGNORED, Batch, Random, Sample, Task, check_texts

_RECORDS_AT_ONCE = 16  # tokenizers take over a hundred times their input in memory


def encodings(tokenizer: Any, records: list[Record]) -> Iterator[tuple[Any, bool]]:
    """Each text's tokens, and whether its document ends with it."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # a text that mentions the end-of-text token does not end there
    for start in range(0, len(records), _RECORDS_AT_ONCE):
        some = records[start : start + _RECORDS_AT_ONCE]
        encoded = backend.encode_batch([record["text"] for record in some], add_special_tokens=False)
        yield from zip(encoded, (not record.get(CONTINUES) for record in some), strict=True)


@torch.no_grad()
def sees_later_tokens(model: Any) -> bool:
    with reading(f"a working {model.config.model_type} model"):
        first, second = (model.eval()(input_ids=torch.tensor([[3, 4, last]])).logits[0].float() for last in (5, 6))
    rounding = 1e-6 if model.dtype == torch.float32 else 1e-2
    return bool(
        (first - second)[:2].abs().max() > 1e-4 * (first - second)[2].abs().max() + rounding * first.abs().max()
    )


class NextToken(Task):
    """What the tasks of a causal model share."""

    new_head = False
    peft_type = "CAUSAL_LM"

    def check_model(self, model: Any) -> None:
        """transformers also builds encoders such as BERT as causal models. They learn to copy the answer."""
        if sees_later_tokens(model):
            kind = model.config.model_type
            raise UsageError(f"this {kind} model sees later tokens, so it is not causal: set is_decoder, or the task")

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """Computed here, since some models' own losses do not shift the labels."""
        # Padding comes last, where a causal model cannot see it, and attention is faster without a mask.
        output = model(input_ids=batch["input_ids"], use_cache=False)
        targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        loss = nn.functional.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED)
        if model.training and isinstance(balance := output.get("aux_loss"), Tensor):  # a mixture of experts' routing
            loss = loss + getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0) * balance
        return loss


class CausalLM(NextToken):
    name = "causal-lm"
    running_text = True

    @classmethod
    def clean(cls, record: Record) -> Record:
        return check_texts(record, "text")

    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        separator = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        texts = encodings(self.tokenizer, records)
        tokens = np.concatenate([np.array(text.ids + separator * ends, np.int32) for text, ends in texts])
        # A model whose tokenizer starts every input with a token can fail badly without it.
        begin = [id for id in self.tokenizer("a").input_ids[:1] if id == self.tokenizer.bos_token_id]
        room = self.args.seq_length - len(begin)
        for start in range(0, len(tokens) + len(begin) - 1, room):  # a last block of one token would score nothing
            block = np.concatenate([np.array(begin, np.int32), tokens[start : start + room]])
            yield {"input_ids": block, "labels": block}
