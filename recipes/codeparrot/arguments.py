"""The settings of a run, and of each command."""

import os
from dataclasses import dataclass
from typing import ClassVar, Literal

from potluck import HFTrainerArguments, UsageError
from potluck.commands import CommandGroup, Scope, Settings, Subcommand, setting

_CORPUS = "Folders or files of Python source; JSON Lines, JSON, CSV or Parquet files; or a Hub data set"
_MODEL = "The model: a folder or a Hub id"
_PUSH = "Also upload it, to a private Hub repository of the folder's name"


@dataclass(kw_only=True)
class TrainingArguments(HFTrainerArguments):
    """CodeParrot"""

    aliases: ClassVar = {
        "model_ckpt": "model_name_or_path",
        "save_dir": "output_dir",
        "dataset_name_train": "dataset",
        "train_batch_size": "per_device_train_batch_size",
        "valid_batch_size": "per_device_eval_batch_size",
        "num_warmup_steps": "warmup_steps",
        "max_train_steps": "total_steps",
        "save_checkpoint_steps": "save_steps",
    }
    refused: ClassVar = {
        "dataset_name_valid": "a run holds out eval_fraction of its files. Measure others with codeparrot perplexity",
        "max_eval_steps": "batches differ between peers: give max_eval_samples",
        "shuffle_buffer": "all the data is shuffled, by seed",
        "resume_from_checkpoint": "the same command resumes, or name a backup with state_path",
    }

    seq_length: int = setting(1024, "Tokens in a block", Scope.RUN, least=2, most=2**24)
    learning_rate: float = setting(2e-4, "Learning rate at the end of the warm-up", Scope.RUN, above=0)


@dataclass(kw_only=True)
class _CorpusArguments(Settings):
    dataset_name: list[str] = setting(["codeparrot-clean"], _CORPUS)
    text_column: str = setting("content", "The column that holds a file's text")


@dataclass(kw_only=True)
class PreprocessingArguments(_CorpusArguments):
    """Cleaning"""

    dataset_name: list[str] = setting(["codeparrot"], _CORPUS)
    output_dir: str = setting("codeparrot-clean", "The folder for the shards")
    num_workers: int | None = setting(None, "Processes; unset means one for each core", least=1, most=1024)
    samples_per_file: int = setting(100_000, "Files in one shard", least=1)
    line_max: float = setting(1000.0, "Drop a file with a longer line", above=0)
    line_mean: float = setting(100.0, "Drop a file whose lines are longer on average", above=0)
    alpha_frac: float = setting(0.25, "Drop a file with a lower share of letters and digits", least=0, most=1)


@dataclass(kw_only=True)
class TokenizerArguments(_CorpusArguments):
    """Tokenizer"""

    base_tokenizer: str = setting("openai-community/gpt2", "A byte-level one, whose rules and special tokens are kept")
    vocab_size: int = setting(32_768, "Tokens, with the 256 bytes and the special ones", least=257, most=2**22)
    n_examples: int = setting(200_000, "Learn from this many files at most, the first ones", least=1)
    tokenizer_name: str = setting("./codeparrot-tokenizer", "The folder to write")
    push_to_hub: bool = setting(False, _PUSH)


@dataclass(kw_only=True)
class InitializationArguments(Settings):
    """New model"""

    config_name: str = setting("openai-community/gpt2-large", "Its config: a file, a Hub id, or builtin:small-gpt2")
    tokenizer_name: str = setting("./codeparrot-tokenizer", "Its tokenizer: a folder or a Hub id")
    model_name: str = setting("codeparrot-model", "The folder to write")
    seed: int = setting(1, "Seeds the weights", least=0, below=2**32)
    push_to_hub: bool = setting(False, _PUSH)


@dataclass(kw_only=True)
class EvaluationArguments(Settings):
    """Perplexity"""

    refused: ClassVar = {"seed": "the blocks are the same each time, so that models can be compared"}

    model_ckpt: str = setting("./outputs/model", _MODEL)
    dataset_name: list[str] = setting([], "Files or a Hub data set, all measured; unset means the run's held-out files")
    batch_size: int = setting(2, "Blocks in one pass", least=1, most=2**20)
    max_eval_steps: int = setting(-1, "Most passes; -1 means all the data", least=-1, most=10**6)
    seq_length: int | None = setting(None, "Tokens in a block; unset means the run's, or 1024", least=2, most=2**24)
    device: str = setting("auto", "Where to compute: cpu, cuda, cuda:1, mps")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.max_eval_steps:
            raise UsageError("max_eval_steps is 0, which would measure nothing")


@dataclass(kw_only=True)
class HumanEvalArguments(Settings):
    """HumanEval"""

    HF_ALLOW_CODE_EVAL: bool = setting(False, "Your consent to run generated code here, in a sandbox")
    completions: Literal["model", "canonical", "empty"] = setting(
        "model", "The other two check the harness: all of the first must pass, and none of the second"
    )
    model_ckpt: str = setting("./outputs/model", _MODEL)
    num_tasks: int | None = setting(None, "Take only the first problems", least=1, most=164)
    n_samples: int = setting(200, "Completions for each problem", least=1, most=10**5)
    do_sample: bool = setting(True, "With false, take the likeliest token, and make one completion")
    temperature: float = setting(0.2, "For sampling", above=0)
    top_k: int = setting(0, "Sample among this many tokens; 0 means all", least=0)
    top_p: float = setting(0.95, "Sample among the tokens that hold this much of the chance", above=0, most=1)
    max_new_tokens: int = setting(256, "Most tokens in a completion", least=1)
    batch_size: int = setting(10, "Completions made at once", least=1)
    seed: int = setting(1, "Seeds the sampling", least=0, below=2**32)
    device_int: int | None = setting(None, "The GPU's number, or -1 for the CPU; unset takes the fastest", least=-1)
    num_workers: int | None = setting(None, "Programs run at once; unset means one for each core", least=1, most=1024)
    timeout: int = setting(3, "Seconds of processor time for a program", least=1, most=3600)
    memory_limit: int = setting(1024, "Its memory, in MiB", least=128, most=2**20)
    output_file: str = setting("eval_results.json", "Where to write the figures and the completions")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.HF_ALLOW_CODE_EVAL or os.environ.get("HF_ALLOW_CODE_EVAL") == "1"):
            raise UsageError(
                "this runs generated code on your machine, in a sandbox: consent with --HF_ALLOW_CODE_EVAL 1"
            )
        sampling = {"n_samples", "temperature", "top_k", "top_p", "batch_size", "seed"}
        modelled = {"model_ckpt", "do_sample", "max_new_tokens", "device_int", *sampling}
        if self.completions != "model" and (idle := modelled & self.stated().keys()):
            raise UsageError(f"{min(idle)} is for a model's completions, but completions is {self.completions}")
        if not self.do_sample and (idle := sampling & self.stated().keys()):
            raise UsageError(f"{min(idle)} is for sampling, but do_sample is false")


COMMANDS = CommandGroup(
    "Prepare and measure a code model. Train it with: potluck peer codeparrot",
    {
        "clean": Subcommand(
            "Drop copies and poor files, and write shards", PreprocessingArguments, f"{__package__}.clean:clean"
        ),
        "tokenizer": Subcommand("Train a tokenizer", TokenizerArguments, f"{__package__}.prepare:train_tokenizer"),
        "init": Subcommand("Make a model with random weights", InitializationArguments, f"{__package__}.prepare:init"),
        "perplexity": Subcommand("Print a model's perplexity", EvaluationArguments, f"{__package__}.task:perplexity"),
        "humaneval": Subcommand("Print a model's pass@k", HumanEvalArguments, f"{__package__}.humaneval:humaneval"),
    },
)
