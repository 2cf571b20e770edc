"""What a task of your own, and its commands, may need beside `potluck.Task`."""

from potluck.peer.data.records import Record
from potluck.peer.models.loading import load_config, load_tokenizer, quiet_transformers
from potluck.peer.models.task_modules import load_addition
from potluck.peer.tasks.base import IGNORED, Batch, Finding, Random, Sample, check_texts
from potluck.peer.tasks.causal import CausalLM, encodings
from potluck.peer.tasks.next_token import NextToken
from potluck.peer.training.exported_model import Exported

__all__ = [
    "IGNORED",
    "Batch",
    "CausalLM",
    "Exported",
    "Finding",
    "NextToken",
    "Random",
    "Record",
    "Sample",
    "check_texts",
    "encodings",
    "load_addition",
    "load_config",
    "load_tokenizer",
    "quiet_transformers",
]
