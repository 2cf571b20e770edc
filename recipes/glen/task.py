"""What the two phases share: their data, and how they are measured."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from potluck import Task, UsageError
from potluck.recipes.glen import decoding
from potluck.recipes.glen.arguments import GlenArguments
from potluck.recipes.glen.collection import Collection, normal, token_ids
from potluck.recipes.glen.search import Index, figures
from potluck.tasks import Batch, Random, Record, Sample, check_texts

NO_QUERY = -1
_SPAN_WORDS = 64
_HELD_OUT = {"train": False, "generated": False, "dev": True, "validation": True, "test": True}


class Glen(Task):
    """Reads the documents and queries of both phases, and measures retrieval on the held-out queries.

    Every peer needs the whole collection. Documents are never held out.
    """

    version = 1
    model_class = AutoModelForSeq2SeqLM
    columns = ("query", "docid", "split")
    other_columns = (("query", "docid"), ("docid", "text"))
    mixes_layouts = reads_whole_corpus = True
    new_head = False
    peft_type = "SEQ_2_SEQ_LM"
    args: GlenArguments
    collection: Collection

    @classmethod
    def clean(cls, record: Record) -> Record:
        check_texts(record, *record)
        folded = {column: normal(record[column]) for column in ("query", "split") if column in record}
        if folded.get("split", "train") not in _HELD_OUT:
            raise ValueError(f"split is {record['split']!r}; expected one of {', '.join(_HELD_OUT)}")
        return record | folded | {"docid": record["docid"].strip()}

    @classmethod
    def split_by(cls, record: Record) -> bool | str:
        return _HELD_OUT[record["split"]] if "split" in record else record.get("query", False)

    @classmethod
    def prepare_tokenizer(cls, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None or tokenizer.pad_token_id is None:
            raise UsageError(f"{cls.name} needs a tokenizer with end-of-text and padding tokens, such as T5's")

    def model_settings(self) -> dict[str, Any]:
        return {"dropout_rate": self.args.dropout_rate}

    def check_model(self, model: Any) -> None:
        if model.config.model_type != "t5":
            raise UsageError(f"{self.name} needs a t5 model, and this is a {model.config.model_type}")

    def extend(self, model: Any) -> nn.Module | None:
        if self.args.freeze_encoder:
            for part in (model.encoder.block, model.encoder.final_layer_norm):
                part.requires_grad_(False)
        if self.args.freeze_embeds:
            for part in (model.shared, model.encoder.embed_tokens, model.decoder.embed_tokens):
                part.requires_grad_(False)
        return None

    @property
    def group_size(self) -> int:
        return self.args.per_device_train_batch_size

    @property
    def query_length(self) -> int:
        return self.args.seq_length

    def study(self, training: Iterable[Record], held_out: Iterable[Record]) -> None:
        self.collection = Collection(training, held_out, self.tokenizer, self.args.seq_length, self.args.keywords)

    def samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        self.complaints.add(f"none is an input that query_type, {self.args.query_type}, asks for")
        for record in records:
            for text, query in self._inputs(record, random):
                yield self.sample(text, self.collection.numbers[record["docid"]], query, random)

    def _inputs(self, record: Record, random: Random) -> Iterator[tuple[str, int]]:
        if "query" in record:
            number = self.collection.query_numbers[record["query"]]
            if self.takes(record) and not self.collection.queries[number].held_out:
                yield record["query"], number
            return
        words = record["text"].split()
        for kind, start in (("doc", 0), ("aug", random.randint(max(len(words) - _SPAN_WORDS, 0) + 1))):
            if self.args.takes(kind):
                yield " ".join(words[start : start + _SPAN_WORDS]), NO_QUERY

    def takes(self, query: Record) -> bool:
        return self.args.takes("qg" if query.get("split") == "generated" else "gtq")

    def held_out_samples(self, records: list[Record], random: Random) -> Iterable[Sample]:
        collection = self.collection
        if not any(query.held_out for query in collection.queries):
            raise UsageError("dataset: no query is held out: give some the split test, or raise eval_fraction")
        for record in records:
            document, query = collection.numbers[record["docid"]], collection.query_numbers[record["query"]]
            yield self.sample(record["query"], document, query, random)

    def sample(self, text: str, document: int, query: int, random: Random) -> Sample:
        return {"input_ids": token_ids(self.tokenizer, text, self.query_length), "document": document, "query": query}

    def weight(self, batch: Batch) -> int:
        return len(batch["document"])

    def show(self, batch: Batch, row: int) -> dict[str, str]:
        ids, document = batch["input_ids"][row][batch["attention_mask"][row].bool()], int(batch["document"][row])
        keywords = " ".join(self.spelt(self.collection.keywords[document]))
        return {"input": self.tokenizer.decode(ids), "docid": self.collection.docids[document], "words": keywords}

    def spelt(self, identifier: Iterable[int]) -> list[str]:
        tokens: list[str] = self.tokenizer.convert_ids_to_tokens([int(id) for id in identifier if id >= 0])
        return tokens

    def in_passes(self, model: Any, texts: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        size = self.args.per_device_eval_batch_size
        return (decoding.padded(texts[start : start + size], model.device) for start in range(0, len(texts), size))

    @abstractmethod
    def index(self, model: Any) -> Index: ...

    @abstractmethod
    def rankings(self, model: Any, index: Index, ids: Tensor, mask: Tensor) -> Iterator[list[int]]: ...

    @property
    def beam_width(self) -> int | None:
        return self.args.num_return_sequences if self.args.tree else None

    def retrieve(self, model: Any, index: Index, queries: Iterable[str]) -> list[list[int]]:
        texts = [token_ids(self.tokenizer, query, self.query_length) for query in queries]
        return [ranking for some in self.in_passes(model, texts) for ranking in self.rankings(model, index, *some)]

    def assess(self, model: Any, samples: Sequence[Sample]) -> dict[str, float]:
        queries = [self.collection.queries[number] for number in dict.fromkeys(sample["query"] for sample in samples)]
        index = self.index(model)
        rankings = self.retrieve(model, index, (query.text for query in queries))
        found = figures(rankings, [query.relevant for query in queries], self.args.num_return_sequences)
        return found | {"unique_identifiers": index.unique_share}
