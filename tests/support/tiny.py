"""Tiny models, a tokenizer and data that they can learn in seconds."""

import json
import random

import tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from potluck import HFTrainerArguments, TrainingPeerArguments
from potluck.cli import read_command
from potluck.peer.data.corpus import Corpus
from potluck.peer.models import loading
from potluck.peer.tasks.datasets import open_dataset, surveyed
from potluck.peer.tasks.registry import find_task
from potluck.peer.training.new_run import NewRun
from potluck.peer.training.peer_config import PeerConfig
from potluck.peer.training.samples import Samples
from potluck.testing.swarm import flags

COLOURS, ANIMALS = ["red", "green", "blue", "pink"], ["cat", "dog", "fox", "owl"]
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
SPECIAL |= {"mask_token": "[MASK]", "eos_token": "[EOS]"}
WORDS = [*SPECIAL.values(), *COLOURS, *ANIMALS, "##ish", "##es", "the", "User", "Assistant", ":", *"0123456789"]
WORDS += [f"##{digit}" for digit in range(10)]
_SIZES = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 5, "eos_token_id": 5}
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "llama": _SIZES | _LAYERS,
    "bert": _SIZES | _LAYERS,
    "roberta": _SIZES | _LAYERS | {"max_position_embeddings": 34},
    "albert": _SIZES | _LAYERS | {"embedding_size": 32},
    "distilbert": _SIZES | {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2},
    "gpt2": _SIZES | {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "t5": _SIZES
    | {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}


def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: i for i, w in enumerate(WORDS)}, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL)


def config(kind, **more):
    return AutoConfig.for_model(kind, **CONFIGS[kind] | more)


def from_scratch(folder, kind):
    """The settings for a new model of this kind."""
    config(kind).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return {"model_config_path": str(folder), "tokenizer_path": str(folder)}


def pretrained(folder, model):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def rows(count, seed=0):
    """Every task's columns. Each colour goes with one animal."""
    generator = random.Random(seed)
    for number in range(count):
        colour, animal = COLOURS[choice := generator.randrange(4)], ANIMALS[choice]
        text = f"{number} the {colour}ish {animal}es"
        yield {"text": text, "label": animal, "prompt": f"{number} {colour}", "completion": f"the {animal}"}


def write_rows(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def task(with_tokenizer=None, **settings):
    args, chosen = HFTrainerArguments(**{"device": "cpu"} | settings), with_tokenizer or tokenizer()
    find_task(args).kind.prepare_tokenizer(chosen)
    return find_task(args).kind(args, chosen)


def dataset(cache, **settings):
    args = HFTrainerArguments(**settings)
    return open_dataset(Corpus.named_by(args), args, cache)


def samples(cache, with_tokenizer=None, **settings):
    found = dataset(cache, **settings)
    return Samples(task(with_tokenizer, **surveyed(HFTrainerArguments(**settings), found).stated()), found, 42)


def founding(folder, *config, **settings):
    """What `potluck peer` would found."""
    values = read_command(["peer", *config, *flags({"device": "cpu", "output_dir": folder} | settings)])[1]
    peer_config = PeerConfig.of(values, TrainingPeerArguments)
    return NewRun(peer_config.trainer_args, peer_config.sources, peer_config.corpus, folder / "files", folder / "cache")


def told(folder, *config, **settings):
    return "\n".join(finding.text for finding in founding(folder, *config, **settings).findings)


def model(task, kind, **more):
    built = config(kind, **more)
    built.update(task.model_settings())
    return loading.new_model(task, built)


def collection(folder):
    """For retrieval: a document for each colour and animal, and queries that name the two among digits."""
    generator, pairs = random.Random(0), [(colour, animal) for colour in COLOURS for animal in ANIMALS]
    documents = [{"docid": f"{c}-{a}", "text": f"the {c} {a} the {c} {n % 3}"} for n, (c, a) in enumerate(pairs)]
    queries = [
        {"query": f"{a} {generator.randrange(99)} {c}", "docid": f"{c}-{a}", "split": "train" if n else "test"}
        for c, a in pairs
        for n in range(8)
    ]
    return [write_rows(folder / "documents.jsonl", documents), write_rows(folder / "queries.jsonl", queries)]


def repeating(count):
    """Texts of 12 tokens. Only the context tells what a window starts with, and no even token of it does."""
    words = COLOURS + ANIMALS
    return [{"text": f"{words[n % 8]} the " * 6 + " " * (n // 8)} for n in range(count)]


def numbered(path, numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, ({"text": f"the cat {number}"} for number in numbers))
