"""Phase 1: generating a document's keywords from its queries and its text."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potluck import UsageError
from potluck.recipes.glen import decoding
from potluck.recipes.glen.arguments import PhaseOneArguments, keywords_in
from potluck.recipes.glen.collection import token_ids
from potluck.recipes.glen.keywords import ENDED
from potluck.recipes.glen.search import Floats, Index, Ints, by_depth
from potluck.recipes.glen.task import Glen
from potluck.tasks import Batch, Random, Sample

_VIEW_CHARACTERS = 100
_INPUT_DROPOUT = 0.1


class PhaseOne(Glen):
    """Trains the model to generate a document's keywords from its queries and its text: GLEN's first phase."""

    name = "glen-1"
    arguments = PhaseOneArguments
    args: PhaseOneArguments

    def check_model(self, model: Any) -> None:
        super().check_model(model)
        args = self.args
        if args.decoder_input == "doc_rep":
            args.refuse_if_stated("decoder_input is doc_rep", "length_penalty")
        if not args.aug_query:
            args.refuse_if_stated("aug_query is false", "Rdrop", "aug_query_type")
        if "id_class" in args.stated() and (count := keywords_in(args.id_class)) != args.keywords:
            raise UsageError(f"id_class has {count} keywords, so max_output_length must be {count + 2}, or left out")

    def initialise(self, model: Any) -> None:
        for name, pretrained in (("encoder", self.args.pretrain_encoder), ("decoder", self.args.pretrain_decoder)):
            if not pretrained:
                fresh = getattr(type(model)(model.config), name).state_dict()
                del fresh["embed_tokens.weight"]
                getattr(model, name).load_state_dict(fresh, strict=False)

    def learning_rate(self, parameter_name: str) -> float:
        in_decoder = {"decoder", "lm_head"} & set(parameter_name.split("."))
        return self.args.decoder_learning_rate if in_decoder else self.args.learning_rate

    def sample(self, text: str, document: int, query: int, random: Random) -> Sample:
        sample = super().sample(text, document, query, random)
        if not self.args.aug_query:
            return sample
        view = token_ids(self.tokenizer, self._second_view(text, document, random), self.query_length)
        return sample | {"view_ids": view, "view_mask": np.ones(len(view), int)}

    def _second_view(self, text: str, document: int, random: Random) -> str:
        asked = self.collection.asked.get(document, []) if self.args.aug_query_type == "aug_query" else []
        if others := [record["query"] for record in asked if self.takes(record) and record["query"] != text]:
            return str(others[random.randint(len(others))])
        longest = min(len(text), _VIEW_CHARACTERS)
        size = random.randint((longest + 1) // 2, longest + 1)
        start = random.randint(len(text) - size + 1)
        return text[start : start + size].strip() or text

    def loss(self, model: Any, batch: Batch) -> Tensor:
        args, ids, mask, documents = self.args, batch["input_ids"], batch["attention_mask"], batch["document"]
        if args.aug_query:
            ids, mask = _stacked(ids, batch["view_ids"]), _stacked(mask, batch["view_mask"])
            documents = documents.repeat(2)
        if model.training and args.input_dropout and torch.rand(()) < 0.5:
            ids = ids.masked_fill(
                torch.rand(ids.shape, device=ids.device) < _INPUT_DROPOUT, self.tokenizer.pad_token_id
            )
        targets = torch.from_numpy(self.collection.keywords[documents.cpu().numpy()]).to(ids.device)
        targets = targets[:, (targets != ENDED).any(0)]
        if args.decoder_input == "doc_rep":
            vectors = decoding.vectors(model, ids, mask, targets.shape[1])
        else:
            vectors = decoding.forced_vectors(model, decoding.encode(model, ids, mask), targets[:, :-1])
        scored = targets != ENDED
        loss = nn.functional.cross_entropy(decoding.logits(model, vectors[scored]), targets[scored])
        return loss + args.Rdrop * _contrast(vectors, documents)[scored].mean() if args.aug_query else loss

    def index(self, model: Any) -> Index:
        return Index(self.collection.keywords)

    def rankings(self, model: Any, index: Index, ids: Tensor, mask: Tensor) -> Iterator[list[int]]:
        args, penalty = self.args, self.args.length_penalty
        for log_chances in self._scorers(model, ids, mask, index.leaves.shape[1]):
            leaves, scores = index.best(log_chances, self.beam_width)
            if args.decoder_input == "doc_id":
                leaves = leaves[np.argsort(-scores / (index.leaves[leaves] != ENDED).sum(1) ** penalty, kind="stable")]
            yield [int(index.documents_of(leaf)[0]) for leaf in leaves[: args.num_return_sequences]]

    def _scorers(self, model: Any, ids: Tensor, mask: Tensor, steps: int) -> Iterator[Callable[[Ints], Floats]]:
        if self.args.decoder_input == "doc_rep":
            for chances in decoding.logits(model, decoding.vectors(model, ids, mask, steps)).log_softmax(-1).cpu():
                yield functools.partial(by_depth, chances.numpy())
            return
        encoded = decoding.encode(model, ids, mask)
        for row in range(len(ids)):
            yield functools.partial(self._after, model, {name: value[row] for name, value in encoded.items()})

    def _after(self, model: Any, encoded: dict[str, Tensor], prefixes: Ints) -> Floats:
        chances = []
        for some in torch.from_numpy(prefixes).to(model.device).split(self.args.per_device_eval_batch_size):
            repeated = {name: value.expand(len(some), *value.shape) for name, value in encoded.items()}
            chances.append(
                decoding.logits(model, decoding.forced_vectors(model, repeated, some)[:, -1]).log_softmax(-1)
            )
        return torch.cat(chances).cpu().numpy()


def _stacked(first: Tensor, second: Tensor) -> Tensor:
    return nn.utils.rnn.pad_sequence([*first, *second], batch_first=True)


def _contrast(vectors: Tensor, documents: Tensor) -> Tensor:
    """For each view and step: the loss on telling its other view from the views of other documents."""
    rows = torch.arange(len(vectors), device=vectors.device)
    partners, by_step = rows.roll(len(rows) // 2), vectors.transpose(0, 1)
    no_rivals = (documents[:, None] == documents) & (rows != partners[:, None])
    likeness = decoding.product(by_step, by_step.mT).masked_fill(no_rivals, -torch.inf)
    return -likeness.log_softmax(-1)[:, rows, partners].T
