"""The settings of both phases, and of the commands."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal

from potluck import HFTrainerArguments, UsageError
from potluck.commands import CommandGroup, Scope, Settings, Steps, Subcommand, setting

RUN, INHERITED = Scope.RUN, Scope.INHERITED
Reranking = Literal["cosine", "mse", "random"]
QUERY_TYPES = ("gtq", "doc", "aug", "qg")

_RESULTS = "Documents to retrieve for a query, and the width of the beam"
_TREE = "Beam-search the prefix tree of identifiers; false scores every identifier"
_RERANKING = "How documents that share an identifier are ordered"


def _check_query_type(text: str) -> None:
    if not set(text.split("_")) <= set(QUERY_TYPES):
        raise ValueError(f"expected some of {', '.join(QUERY_TYPES)}, joined by _, got {text!r}")


def keywords_in(id_class: str) -> int:
    if not (match := re.fullmatch(r"t5_bm25_truncate_([1-9]\d?)", id_class)):
        raise ValueError(f"expected t5_bm25_truncate_N, for N keywords, got {id_class!r}")
    return int(match[1])


@dataclass(kw_only=True)
class GlenArguments(HFTrainerArguments):
    """GLEN, both phases"""

    aliases: ClassVar = {
        "dataset_name": "dataset",
        "max_input_length": "seq_length",
        "load_pretrained_st5_checkpoint": "model_name_or_path",
        "config_name": "model_config_path",
        "tokenizer_name": "tokenizer_path",
        "project_name": "wandb_project",
    }
    refused: ClassVar = {
        "negatives_x_device": "peers share no negatives: raise per_device_train_batch_size, with grad_cache",
        **dict.fromkeys(("test100", "small_set"), "name smaller files in dataset, or lower max_eval_samples"),
        **dict.fromkeys(("gen_method", "early_stopping"), "search is a beam over the index: see num_return_sequences"),
        "metric_for_best_model": "a run ends with its last weights: keep others with save_steps and backups",
        "negative_passage_no_shuffle": "negatives come from the documents, and from no list: see negative_passage_type",
        "val_check_interval": "intervals count steps: give eval_steps, or a ratio of the run",
        **dict.fromkeys(
            ("num_layers", "num_decoder_layers", "d_ff", "d_model", "num_heads", "d_kv", "tie_word_embeddings"),
            "the model's own config says this",
        ),
    }

    seq_length: int = setting(156, "Most tokens of a document, or of an input in phase 1", RUN, least=2, most=2**24)
    per_device_train_batch_size: int = setting(
        128, "Queries in one pass. They are each other's negatives, so no peer may differ", RUN, least=2, most=2**16
    )
    query_type: str = setting(
        "gtq_doc_aug_qg",
        "The inputs, joined by _: gtq real queries, qg generated ones, doc a document's start, aug a span of it",
        RUN,
        check=_check_query_type,
    )
    id_class: str = setting("t5_bm25_truncate_3", "Its last number is an identifier's keywords", RUN, check=keywords_in)
    dropout_rate: float = setting(0.1, "Dropout in the model", RUN, least=0, below=1)
    freeze_encoder: bool = setting(False, "Neither train nor exchange the encoder's layers", RUN)
    freeze_embeds: bool = setting(False, "The same for the embeddings", RUN)
    num_return_sequences: int = setting(100, _RESULTS, INHERITED, least=1, most=10_000)
    tree: bool = setting(True, _TREE, INHERITED)

    @property
    def keywords(self) -> int:
        return keywords_in(self.id_class)

    def refuse_if_stated(self, why: str, *names: str) -> None:
        """A founder's, since a joiner has all the run's settings."""
        if idle := sorted(self.stated().keys() & set(names)):
            raise UsageError(f"{idle[0]} has no effect, since {why}")

    def takes(self, query_type: str) -> bool:
        return query_type in self.query_type.split("_")


@dataclass(kw_only=True)
class PhaseOneArguments(GlenArguments):
    """GLEN, phase 1"""

    learning_rate: float = setting(2e-4, "For the encoder and the embeddings", RUN, above=0)
    max_output_length: int | None = setting(
        None, "Most tokens in an identifier: its keywords, a counter and the end", RUN, least=3, most=101
    )
    decoder_learning_rate: float = setting(1e-4, "For the rest", RUN, above=0)
    decoder_input: Literal["doc_rep", "doc_id"] = setting(
        "doc_rep", "What a decoder step reads: the last hidden state, or the last token", RUN
    )
    length_penalty: float = setting(0.8, "doc_id: divide scores by length to this power", RUN)
    Rdrop: float = setting(0.15, "Weight of the contrastive loss between an input's two views", RUN, least=0)
    aug_query: bool = setting(True, "Give each input a second view", RUN)
    aug_query_type: Literal["corrupted_query", "aug_query"] = setting(
        "corrupted_query", "That view: a piece of the input, or another query for its document", RUN
    )
    input_dropout: bool = setting(True, "In half the passes, replace a tenth of the tokens with padding", RUN)
    pretrain_encoder: bool = setting(True, "With false, start from an encoder with random weights", RUN)
    pretrain_decoder: bool = setting(True, "The same for the decoder", RUN)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_r and not (self.pretrain_encoder and self.pretrain_decoder):
            raise UsageError("lora_r adapts pretrained weights, so pretrain_encoder and pretrain_decoder must be true")

    @property
    def keywords(self) -> int:
        return self.max_output_length - 2 if self.max_output_length else super().keywords


@dataclass(kw_only=True)
class PhaseTwoArguments(GlenArguments):
    """GLEN, phase 2"""

    learning_rate: float = setting(5e-5, "Learning rate at the end of the warm-up", RUN, above=0)
    query_type: str = setting("gtq", "As in phase 1", RUN, check=_check_query_type)
    q_max_len: int = setting(32, "Most tokens of a query", RUN, least=2)
    p_max_len: int | None = setting(None, "Most tokens of a document in training; unset means seq_length", RUN, least=2)
    num_multi_vectors: int = setting(3, "Tokens in a learned identifier", RUN, least=1, most=64)
    train_n_passages: int = setting(9, "Documents for each query: its own, and negatives", RUN, least=1, most=1024)
    negative_passage_type: Literal["self", "random"] = setting(
        "self", "self takes those whose identifiers share the longest prefix with the right one", RUN
    )
    untie_encoder: bool = setting(False, "Give documents a T5 of their own", RUN)
    mask_special_tokens_for_decoding: bool = setting(True, "Keep special tokens out of identifiers", RUN)
    softmax_temperature: float = setting(1.0, "Divides the scores in the first two losses", RUN, above=0)
    infonce_loss: float = setting(1.0, "Weight of the ranking loss", RUN, least=0)
    q_to_docid_loss: float = setting(0.5, "Weight of the loss on generating the document's identifier", RUN, least=0)
    cosine_point_loss: float = setting(0.25, "Weight of the loss on matching its tokens' weights", RUN, least=0)
    docid_temperature: float = setting(1.0, "How soft a document's identifier is at first", RUN, above=0)
    docid_temperature_min: float = setting(1e-5, "And at the least", RUN, least=1e-12)
    do_docid_temperature_annealing: bool = setting(True, "Let that temperature fall", RUN)
    docid_temperature_steps: Steps = setting(
        0.033, "Steps, or a ratio of the run, in which it falls by a factor of e", RUN, above=0
    )
    grad_cache: bool = setting(False, "Save memory by encoding in chunks, twice. The gradients are the same", INHERITED)
    gc_q_chunk_size: int = setting(128, "grad_cache: queries in a chunk", INHERITED, least=1)
    gc_p_chunk_size: int = setting(128, "grad_cache: documents in a chunk", INHERITED, least=1)
    reranking: Reranking = setting("cosine", _RERANKING, INHERITED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.infonce_loss or self.q_to_docid_loss or self.cosine_point_loss):
            raise UsageError(
                "infonce_loss, q_to_docid_loss and cosine_point_loss are all 0, so nothing would be learnt"
            )


@dataclass(kw_only=True)
class _ModelArguments(Settings):
    aliases: ClassVar = {"dataset_name": "dataset", "max_input_length": "seq_length"}
    refused: ClassVar = {"infer_ckpt": "name the model's folder with infer_dir", "logs_dir": "use res1_save_path"}

    infer_dir: str = setting("./outputs/model", "The model of either phase, or any T5: a folder or a Hub id")
    task: Literal["glen-1", "glen-2"] | None = setting(None, "Keyword or learned identifiers; unset means the run's")
    seq_length: int | None = setting(None, "Most tokens of a text; unset means the run's", least=2)
    device: str = setting("auto", "Where to compute: cpu, cuda, cuda:1, mps")
    per_device_eval_batch_size: int = setting(64, "Texts in one pass", least=1, most=2**20)


@dataclass(kw_only=True)
class _DataArguments(_ModelArguments):
    dataset: list[str] = setting([], "Files of documents and of queries; unset means the run's")
    columns: list[str] = setting([], "Your names for their columns, as in text=body")
    encoding: str = setting("utf-8", "Their encoding")


@dataclass(kw_only=True)
class _SearchArguments(_ModelArguments):
    tree: bool = setting(True, f"{_TREE}. Unless stated, the run's")
    reranking: Reranking = setting("cosine", f"{_RERANKING}. Unless stated, the run's")


@dataclass(kw_only=True)
class IndexArguments(_DataArguments):
    """Indexing"""

    docid_file_name: str = setting("index.json", "The index to write")


@dataclass(kw_only=True)
class SearchArguments(_SearchArguments):
    """Searching"""

    query: list[str] = setting([], "One query or more, each in quotes")
    docid_file_name: str = setting("index.json", "The index to search")
    num_return_sequences: int = setting(100, _RESULTS, least=1, most=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.query or not all(map(str.strip, self.query)):
            raise UsageError('give a query, as in: --query "who wrote the first compiler"')


@dataclass(kw_only=True)
class EvaluateArguments(_DataArguments, _SearchArguments):
    """Evaluation"""

    eval_fraction: float | None = setting(
        None,
        "Share to measure of the queries that name no split; unset means the run's, or all of dataset",
        above=0,
        most=1,
    )
    num_return_sequences: int = setting(100, _RESULTS, least=1, most=10_000)
    res1_save_path: str | None = setting(None, "Write each query's ranking to this file, as JSON Lines")


COMMANDS = CommandGroup(
    "Index and search with a generative retrieval model",
    {
        "index": Subcommand("Give each document its identifier", IndexArguments, f"{__package__}.commands:index"),
        "search": Subcommand("Print the documents for a query", SearchArguments, f"{__package__}.commands:search"),
        "evaluate": Subcommand(
            "Print recall and MRR on held-out queries, beside BM25's",
            EvaluateArguments,
            f"{__package__}.commands:evaluate",
        ),
    },
)
