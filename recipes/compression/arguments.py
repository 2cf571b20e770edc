"""The settings of a run, and of the commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from potluck import HFTrainerArguments, UsageError
from potluck.commands import CommandGroup, Scope, Settings, Subcommand, setting

RUN = Scope.RUN
_REFUSED = {
    "dtype": "precision is each machine's own: use precision",
    "device_map": "a process computes on one device: use device",
    "use_flash_attention_2": "torch takes its own flash attention wherever it can",
}


def _check_ratio(text: str) -> None:
    if not (text.isascii() and text.isdecimal() and 0 < int(text) < 2**20):
        raise ValueError(f"expected whole numbers, such as 2 4 8, got {text!r}")


@dataclass(kw_only=True)
class CompressionArguments(HFTrainerArguments):
    """Context compression"""

    aliases: ClassVar = {"dataset_list": "dataset"}
    refused: ClassVar = _REFUSED

    seq_length: int = setting(
        4096, "Most tokens in one sample, with those that are compressed", RUN, least=2, most=2**24
    )
    learning_rate: float = setting(1e-4, "Learning rate at the end of the warm-up", RUN, above=0)
    dataset_save_dir: str | None = setting(
        None, "The folder in which dataset's names lie. They may be joined by commas"
    )
    super_tokenizer_name_or_path: str | None = setting(
        None, "The compressor to start from: a run's model, as a folder or a Hub id. Unset means the decoder's layers"
    )
    super_tokenizer_num_hidden_layers: int = setting(8, "Layers that the compressor copies", RUN, least=1)
    super_tokenizer_max_length: int = setting(4096, "Most tokens that the compressor reads at once", RUN, least=1)
    is_model_frozen: bool = setting(True, "With false, the decoder is trained and exchanged too", RUN)
    compression_ratios: list[str] = setting(
        ["2", "4", "8", "16", "32"], "Tokens to a vector. Each sample draws one of these", RUN, check=_check_ratio
    )
    window_size: int = setting(
        512, "Tokens that the decoder reads as they are, after the compressed ones", RUN, least=2
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        folder, listed = Path(self.dataset_save_dir or "").expanduser().absolute(), self.dataset
        names = [name.strip() for each in listed for name in ([each] if (folder / each).exists() else each.split(","))]
        self.dataset = [str(folder / name) if self.dataset_save_dir else name for name in names if name]

    @property
    def freezes_base(self) -> bool:
        return self.is_model_frozen

    @property
    def ratios(self) -> list[int]:
        return sorted(set(map(int, self.compression_ratios)))


@dataclass(kw_only=True)
class _ModelArguments(Settings):
    refused: ClassVar = _REFUSED

    super_tokenizer_name_or_path: str = setting("./outputs/model", "A run's model: a folder or a Hub id")
    model_name_or_path: str | None = setting(None, "Your copy of the frozen decoder, if the run's is not at hand")
    device: str = setting("auto", "Where to compute: cpu, cuda, cuda:1, mps")
    precision: Literal["auto", "bf16", "fp16", "float32"] = setting("auto", "auto is bf16 where it is native")
    bf16: bool | None = setting(None, "The same as precision bf16; false means float32")
    encoding: str = setting("utf-8", "Encoding of the files")


@dataclass(kw_only=True)
class GenerationArguments(_ModelArguments):
    """Generation"""

    context: str | None = setting(None, "The text file to compress")
    question: str | None = setting(None, "What to ask about it. Without one, the text is continued")
    compression_ratio: int | None = setting(None, "Unset means the lowest that leaves a quarter of max_length", least=1)
    do_sample: bool = setting(False, "Sample, instead of taking the likeliest token")
    num_return_sequences: int = setting(1, "Texts to generate", least=1, most=1024)
    max_length: int = setting(1024, "Most positions, of the compressed context, the question and the result", least=2)
    seed: int = setting(42, "Seeds the sampling", least=0, below=2**32)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.context:
            raise UsageError("name the text to compress, as in: --context notes.txt")
        if self.num_return_sequences > 1 and not self.do_sample:
            raise UsageError("num_return_sequences is above 1, but without do_sample they would all be the same")


@dataclass(kw_only=True)
class PerplexityArguments(_ModelArguments):
    """Perplexity"""

    aliases: ClassVar = {"dataset_list": "dataset"}

    dataset: list[str] = setting([], "Texts to measure on, all of them; unset means the run's held-out ones")
    columns: list[str] = setting([], "Your names for their columns, as in text=body")
    max_eval_samples: int = setting(512, "Most samples. Unless stated, the run's", least=2)
    per_device_eval_batch_size: int = setting(1, "Samples in one pass. Unless stated, the run's", least=1)


COMMANDS = CommandGroup(
    "Generate from compressed context, and measure what it is worth",
    {
        "generate": Subcommand(
            "Continue a text, or answer a question about it", GenerationArguments, f"{__package__}.commands:generate"
        ),
        "perplexity": Subcommand(
            "Print the perplexity of the same tokens after their own compressed context, and after others",
            PerplexityArguments,
            f"{__package__}.commands:perplexity",
        ),
    },
)
