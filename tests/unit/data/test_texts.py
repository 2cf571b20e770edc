"""Documents, rows of tokens, mixtures, and what a tokenizer does to them."""

import itertools
from collections import Counter

import datasets
import numpy as np
import pytest

from potluck import UsageError
from potluck.peer.data.cache import DatasetCache
from potluck.peer.data.sharing import Described, describe
from potluck.peer.models import loading
from potluck.peer.training.samples import Samples

from support import tiny

BYTES = loading.load_tokenizer("builtin:bytes")
END = BYTES.eos_token_id


def made(task, *records):
    return list(task.samples([task.clean(record) for record in records], np.random.RandomState(0)))


def tokens(samples, column="input_ids"):
    return [sample[column].tolist() for sample in samples]


@pytest.mark.parametrize("task", ["causal-lm", "masked-lm"])
def test_no_sample_runs_from_one_document_into_another(tmp_path, task):
    (tmp_path / "notes").mkdir()
    for word in tiny.COLOURS + tiny.ANIMALS:
        (tmp_path / "notes" / f"{word}.txt").write_text(f"{word} " * 3000)
    samples = tiny.samples(tmp_path, dataset=[str(tmp_path / "notes")], task=task, seq_length=64)
    joints = 0
    for sample in samples.first(samples.count()):
        original = np.where(sample["labels"] >= 0, sample["labels"], sample["input_ids"])
        words = [tiny.WORDS[token] for token, _ in itertools.groupby(original)]
        assert all(first.startswith("[") or second.startswith("[") for first, second in itertools.pairwise(words))
        assert not {3, 5} & set(sample["labels"])  # none of the documents ends here
        joints += len(set(words) & {*tiny.COLOURS, *tiny.ANIMALS}) > 1
    assert joints > 20


def test_an_end_of_text_token_in_a_text_ends_a_document():
    tales = {"text": "A cat sat.<|endoftext|>" * 100}
    (sample,) = made(tiny.task(BYTES, seq_length=4096), tales)
    assert tokens([sample], "labels") == [[*BYTES("A cat sat.").input_ids, END] * 100]
    (sample,) = made(tiny.task(), {"text": "cat<|endoftext|>dog[EOS]"}, {"text": "[CLS]fox"})
    assert tiny.tokenizer().convert_ids_to_tokens(sample["input_ids"]) == [
        "cat",
        "[EOS]",
        "dog",
        "[EOS]",
        "[CLS]",
        "fox",
        "[EOS]",
    ]


def test_documents_are_set_apart_by_a_tokenizer_with_no_end_token():
    plain = loading.load_tokenizer("builtin:bytes")
    plain.eos_token = None
    (sample,) = made(tiny.task(plain), {"text": "a"}, {"text": "b<|endoftext|>c"})
    assert plain.decode(sample["input_ids"]) == "a\n\nb<|endoftext|>c\n\n"


@pytest.mark.parametrize(
    ("row", "inputs", "labels"),
    [
        ({"input_ids": [6, 7, 8, 9, 10, 11]}, [[6, 7, 8, 9], [10, 11]], [[6, 7, 8, 9], [10, 11]]),
        ({"input_ids": "[6, 7, 8]", "labels": "[-100, -100, 8]"}, [[6, 7, 8]], [[-100, -100, 8]]),
        ({"text": "red", "input_ids": [6, 7], "labels": [-100, 7]}, [[6, 7]], [[-100, 7]]),
        ({"text": "red", "input_ids": [99, 98], "labels": "1"}, [[6, 5]], [[6, 5]]),
        ({"input_ids": [0, 6, 7], "labels": [0, 6, 7], "attention_mask": [0, 1, 1]}, [[6, 7]], [[6, 7]]),
        ({"input_ids": [6, 7, 8, 9, 10], "completion_mask": [0, 0, 1, 1, 1]}, [[6, 7, 8, 9]], [[-100, -100, 8, 9]]),
    ],
)
def test_rows_of_tokens_are_trained_on_as_they_are(row, inputs, labels):
    samples = made(tiny.task(seq_length=4), row)
    assert (tokens(samples), tokens(samples, "labels")) == (inputs, labels)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [6, 7, 8], "labels": [7, 8, 9]}, "line 41: each of labels must be the token in its place"),
        ({"input_ids": [6, 7, 8], "labels": [7]}, "labels has 1 numbers, and input_ids has 3"),
        ({"input_ids": [[6, 7]]}, "input_ids must be a list of whole numbers"),
        ({"input_ids": [6, -7]}, "negative"),
        ({"input_ids": [6, 50256]}, "has the token 50256, but the model's tokenizer has"),
    ],
)
def test_tokens_that_cannot_be_right_are_refused(tmp_path, row, cause):
    path = tiny.write_rows(tmp_path / "a.jsonl", [*({"input_ids": [6, n]} for n in range(40)), row])
    with pytest.raises(UsageError, match=cause):
        tiny.told(tmp_path, dataset=path, **tiny.from_scratch(tmp_path / "base", "llama"))


def test_a_folder_of_save_to_disk_is_read_with_its_splits(tmp_path):
    halves = {"train": [[6, 7], [8, 9]], "test": [[10, 11]]}
    saved = {name: datasets.Dataset.from_dict({"input_ids": rows}) for name, rows in halves.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "data")
    samples = tiny.samples(tmp_path, dataset=[str(tmp_path / "data")])
    assert {*map(tuple, tokens(samples.first(256)))} == {(6, 7), (8, 9)}
    assert tokens(samples.held_out()) == halves["test"]


def test_a_mixture_gives_each_data_set_its_share_also_to_those_it_is_sent_to(tmp_path):
    counts = {"a": 9000, "b": 40, "c": 500}
    dataset = [
        tiny.write_rows(tmp_path / f"{name}.jsonl", ({"text": f"{name}{n}", "label": name} for n in range(count)))
        for name, count in counts.items()
    ]
    samples = tiny.samples(tmp_path, BYTES, dataset=dataset, dataset_weights=[2, 1, 1], task="classification")
    first = samples.first(4000)
    for some in (first[:300], first):
        shares = Counter(sample["labels"] for sample in some)
        assert [shares[label] / len(some) for label in range(3)] == pytest.approx([0.5, 0.25, 0.25], abs=0.07)
    largest = [str(sample["input_ids"]) for sample in first if sample["labels"] == 0]
    assert len(set(largest)) == len(largest)

    described, paths = describe(samples.dataset, True, 0, tmp_path / "run")
    corpus = Described.within(described).corpus([path.name for path in paths], tmp_path / "run", None)
    received = DatasetCache(corpus, samples.dataset.cutting, tmp_path / "other")
    assert received.digest == described["data_digest"] != samples.dataset.first.contents.digest
    assert Samples(samples.task, received, 42).first(100) == first[:100]


def test_running_text_is_mixed_by_its_length(tmp_path):
    (tmp_path / "long.txt").write_text("aaaa\n" * 40_000)
    short = tiny.write_rows(tmp_path / "short.jsonl", ({"text": "b" * (60 + n)} for n in range(100)))
    settings = {"dataset": [str(tmp_path / "long.txt"), short], "dataset_weights": [0.25, 0.75], "seq_length": 64}
    letters = Counter(BYTES.decode(np.concatenate(tokens(tiny.samples(tmp_path, BYTES, **settings).first(3000)))))
    assert letters["b"] / (letters["a"] + letters["\n"] + letters["b"]) == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize(
    ("names", "weights", "cause"),
    [
        ("ab", [1], "has 1 numbers, and dataset names 2"),
        ("ab", [1, 0], "above 0"),
        ("aa", [1, 1], "no record of its own"),
    ],
)
def test_weights_that_make_no_mixture_are_refused(tmp_path, names, weights, cause):
    dataset = [tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.rows(50)) for name in names]
    with pytest.raises(UsageError, match=cause):
        tiny.dataset(tmp_path, dataset=dataset, dataset_weights=weights).first  # noqa: B018


def test_unknown_tokens_and_cut_completions_are_told_before_the_run(tmp_path):
    rows = [{"prompt": f"{n} cat", "completion": "{ cat }" + " dog" * 20 * (n % 2)} for n in range(60)]
    settings = {"task": "seq2seq", "dataset": tiny.write_rows(tmp_path / "a.jsonl", rows), "seq_length": 12}
    told = tiny.told(tmp_path, **settings, **tiny.from_scratch(tmp_path / "base", "t5")).splitlines()
    assert len(told) == 3
    assert told[1].endswith("% of the completions lose their end, since seq_length is 12")
    assert "% of the scored tokens are [UNK]: the tokenizer lacks some of the data's characters" in told[2]
    assert "{ }" in told[2]
