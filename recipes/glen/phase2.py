"""Phase 2: the model chooses the identifiers, so that a query's best ones are its documents'."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from potluck import UsageError
from potluck.commands import in_steps
from potluck.recipes.glen import decoding
from potluck.recipes.glen.arguments import PhaseTwoArguments
from potluck.recipes.glen.keywords import ENDED, special_ids
from potluck.recipes.glen.search import Floats, Index, Ints, by_depth
from potluck.recipes.glen.task import NO_QUERY, Glen
from potluck.tasks import Batch, Random, Record, Sample

Encoder = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


class PhaseTwo(Glen):
    """Trains the model to choose identifiers that rank a query's own documents first: GLEN's second phase."""

    name = "glen-2"
    arguments = PhaseTwoArguments
    args: PhaseTwoArguments

    def check_model(self, model: Any) -> None:
        super().check_model(model)
        if not self.args.do_docid_temperature_annealing:
            why = "do_docid_temperature_annealing is false"
            self.args.refuse_if_stated(why, "docid_temperature_steps", "docid_temperature_min")
        elif self.args.total_steps is None and isinstance(self.args.docid_temperature_steps, float):
            raise UsageError("docid_temperature_steps is a ratio, but this run ends by samples: give it in steps")
        if self.args.train_n_passages == 1:
            self.args.refuse_if_stated("train_n_passages is 1", "negative_passage_type")
        if (self.args.p_max_len or 0) > self.args.seq_length:
            raise UsageError(f"p_max_len is above seq_length, {self.args.seq_length}, at which documents are indexed")

    def extend(self, model: Any) -> nn.Module | None:
        super().extend(model)
        return copy.deepcopy(model) if self.args.untie_encoder else None

    @property
    def query_length(self) -> int:
        return self.args.q_max_len

    @property
    def temperature(self) -> float:
        args = self.args
        if not args.do_docid_temperature_annealing:
            return args.docid_temperature
        falls = self.step / in_steps(args.docid_temperature_steps, args.total_steps)
        return max(args.docid_temperature_min, args.docid_temperature * math.exp(-falls))

    def study(self, training: Iterable[Record], held_out: Iterable[Record]) -> None:
        super().study(training, held_out)
        # Until this peer has seen a document, its keywords are the best guess: phase 1 has taught them.
        steps = self.args.num_multi_vectors
        keywords = self.collection.keywords
        self.last_seen: Ints = np.pad(keywords, ((0, 0), (0, steps)), constant_values=ENDED)[:, :steps].copy()

    def sample(self, text: str, document: int, query: int, random: Random) -> Sample:
        return super().sample(text, document, query, random) | {"lot": int(random.randint(2**31))}

    def negatives(self, document: int, relevant: set[int], lot: int, *, by_prefix: bool) -> list[int]:
        seen = self.last_seen
        nearness = Random(lot).random_sample(len(seen))
        if by_prefix:
            nearness += (seen == seen[document]).cumprod(1).sum(1)
        nearness[list(relevant)] = -1
        count = min(self.args.train_n_passages - 1, len(seen) - len(relevant))
        return sorted(np.argpartition(-nearness, count)[:count].tolist())

    def _candidates(self, batch: Batch, *, training: bool) -> tuple[list[int], Tensor, Tensor]:
        """The documents of a pass, the place of each query's own, and a mask of its other relevant ones."""
        positives, device = batch["document"].tolist(), batch["document"].device
        relevant = [
            {document} if query == NO_QUERY else self.collection.queries[query].relevant
            for document, query in zip(positives, batch["query"].tolist(), strict=True)
        ]
        # Only while training, so that the held-out loss is the same at every peer.
        by_prefix = training and self.args.negative_passage_type == "self"
        drawn = zip(positives, relevant, batch["lot"].tolist(), strict=True)
        documents = sorted({*positives, *(n for each in drawn for n in self.negatives(*each, by_prefix=by_prefix))})
        own = [documents.index(document) for document in positives]
        others = [[n != one and n in right for n in documents] for one, right in zip(positives, relevant, strict=True)]
        return documents, torch.tensor(own, device=device), torch.tensor(others, device=device)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        args = self.args
        (documents, own, also_right) = self._candidates(batch, training=model.training)
        length = args.p_max_len or args.seq_length
        end = self.tokenizer.eos_token_id
        texts = [np.append(self.collection.tokens[document][:-1][: length - 1], end) for document in documents]
        encode_queries, encode_documents = (functools.partial(f, model) for f in (self._of_queries, self._of_documents))
        (vectors,) = self._cached(encode_queries, batch["input_ids"], batch["attention_mask"], args.gc_q_chunk_size)
        soft, identifiers, weights = self._cached(
            encode_documents, *decoding.padded(texts, model.device), args.gc_p_chunk_size
        )
        if model.training:
            self.last_seen[documents] = identifiers.cpu().numpy()

        scores = decoding.product(vectors.flatten(1), soft.flatten(1).T) / args.num_multi_vectors
        scores = scores.masked_fill(also_right, -torch.inf)
        logits, wanted = self._logits(model, vectors), identifiers[own]
        ranking = nn.functional.cross_entropy(scores / args.softmax_temperature, own)
        generating = nn.functional.cross_entropy(logits.flatten(0, 1) / args.softmax_temperature, wanted.flatten())
        matching = 1 - torch.cosine_similarity(logits.gather(2, wanted[..., None])[..., 0], weights[own]).mean()
        return args.infonce_loss * ranking + args.q_to_docid_loss * generating + args.cosine_point_loss * matching

    def _cached(self, encode: Encoder, ids: Tensor, mask: Tensor, size: int) -> tuple[Tensor, ...]:
        """Gradient caching. A checkpoint keeps only its chunk's results, and replays the chunk with the same dropout
        once the whole batch's loss has given them their gradients."""
        if not self.args.grad_cache:
            return encode(ids, mask)
        chunks = zip(ids.split(size), mask.split(size), strict=True)
        results = [checkpoint(encode, *chunk, use_reentrant=False) for chunk in chunks]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    def _of_queries(self, model: Any, ids: Tensor, mask: Tensor) -> tuple[Tensor]:
        return (decoding.vectors(model, ids, mask, self.args.num_multi_vectors),)

    def _of_documents(self, model: Any, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings of their soft identifiers, the identifiers, and those tokens' logits."""
        model = model.addition if self.args.untie_encoder else model
        logits = self._logits(model, *self._of_queries(model, ids, mask))
        weights, identifiers = logits.max(-1)
        table = model.lm_head.weight[: len(self.tokenizer)]
        return decoding.product((logits / self.temperature).softmax(-1), table), identifiers, weights

    @functools.cached_property
    def _special(self) -> Tensor:
        return torch.tensor(sorted(special_ids(self.tokenizer)) if self.args.mask_special_tokens_for_decoding else [])

    def _logits(self, model: Any, vectors: Tensor) -> Tensor:
        logits = decoding.logits(model, vectors)[..., : len(self.tokenizer)]
        return logits.index_fill(-1, self._special.long().to(logits.device), -torch.inf)

    def index(self, model: Any) -> Index:
        passes = [self._of_documents(model, *some)[1:] for some in self.in_passes(model, self.collection.tokens)]
        return Index(*(torch.cat(parts).cpu().numpy() for parts in zip(*passes, strict=True)))

    def rankings(self, model: Any, index: Index, ids: Tensor, mask: Tensor) -> Iterator[list[int]]:
        most = self.args.num_return_sequences
        for logits in self._logits(model, *self._of_queries(model, ids, mask)).cpu():
            leaves, _ = index.best(functools.partial(by_depth, logits.log_softmax(-1).numpy()), self.beam_width)
            yield [int(n) for leaf in leaves[:most] for n in self.reranked(index, leaf, logits.numpy())][:most]

    def reranked(self, index: Index, leaf: int, logits: Floats) -> Ints:
        """The documents that share an identifier, by how well their tokens' weights match the query's."""
        assert index.weights is not None
        documents = index.documents_of(leaf)
        theirs, ours = index.weights[documents], logits[np.arange(len(logits)), index.leaves[leaf]]
        if self.args.reranking == "cosine":
            distances = -(theirs @ ours) / np.linalg.norm(theirs, axis=1).clip(1e-12)
        elif self.args.reranking == "mse":
            distances = np.square(theirs - ours).mean(1)
        else:
            distances = np.random.default_rng(leaf).random(len(documents))
        return documents[np.argsort(distances, kind="stable")]
