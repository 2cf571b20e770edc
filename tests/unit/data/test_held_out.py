"""What is held out stays held out."""

import hashlib
import json
import random
import re

import msgspec
import pytest

from potluck import HFTrainerArguments, UsageError
from potluck.peer.data.corpus import Corpus
from potluck.peer.models import export_metadata
from potluck.peer.tasks.datasets import open_dataset

from support import tiny
from support.alone import Alone, command

SCRATCH = {"model_config_path": "builtin:tiny-llama", "tokenizer_path": "builtin:bytes", "seq_length": 16}


def texts(found, held_out):
    return [record["text"] for record in found.records(held_out=held_out)]


def write_notes(folder, count, size):
    folder.mkdir()
    generator = random.Random(0)
    for number in range(count):
        (folder / f"{number}.txt").write_text("".join(generator.choices("abcde \n", k=size)))
    return [str(folder)]


@pytest.mark.parametrize(("count", "size"), [(60, 3000), (3, 3000), (4, 20_000)])
def test_the_split_does_not_depend_on_seq_length(tmp_path, count, size):
    dataset = write_notes(tmp_path / "notes", count, size)
    splits = {
        tuple(
            "".join(texts(tiny.dataset(tmp_path, dataset=dataset, seq_length=length), side)) for side in (False, True)
        )
        for length in (64, 128, 4096)
    }
    ((training, held_out),) = splits
    assert len(training) + len(held_out) == count * size
    assert 0 < len(held_out) < len(training)


def test_a_released_run_keeps_its_split_at_any_seq_length(tmp_path):
    """It held out the end of a file of over 32 times its seq_length, and knew no validation files."""
    dataset = write_notes(tmp_path / "notes", 3, 3000)
    (tmp_path / "notes" / "0.txt").rename(tmp_path / "notes" / "validation.txt")
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    corpus = {"kind": "files", "sources": dataset}
    saved = {"format_version": 1, "step": 1, "evaluation": {"seq_length": 64}, "corpus": corpus}
    (model / export_metadata.NAME).write_text(json.dumps(saved))
    args = export_metadata.settings_of(model, {"seq_length": 128})
    held_out = texts(open_dataset(export_metadata.corpus_of(model, args), args, tmp_path), True)
    files = [path.read_text() for path in sorted((tmp_path / "notes").iterdir())]
    assert [text.endswith(end) and 150 <= len(end) < 350 for text, end in zip(files, held_out, strict=True)] == [
        True
    ] * 3


def test_rows_with_one_prompt_stay_together_except_in_a_released_run(tmp_path):
    rows = [{"prompt": f"{n // 3}", "completion": f"{n}"} for n in range(600)]
    args = HFTrainerArguments(task="seq2seq", dataset=[tiny.write_rows(tmp_path / "a.jsonl", rows)])
    found = open_dataset(corpus := Corpus.named_by(args), args, tmp_path)
    training, held_out = ({record["prompt"] for record in found.records(held_out=side)} for side in (False, True))
    assert held_out
    assert not training & held_out

    released = open_dataset(msgspec.structs.replace(corpus, released_length=512), args, tmp_path)
    lots = [int.from_bytes(hashlib.sha256(msgspec.json.encode(row)).digest()[:6]) / 2**48 for row in rows]
    assert list(released.records(held_out=True)) == [row for row, lot in zip(rows, lots, strict=True) if lot < 0.05]


def chat(*texts, **more):
    return {
        "messages": [{"content": text, "role": ("user", "assistant")[n % 2]} for n, text in enumerate(texts)]
    } | more


@pytest.mark.parametrize("opening", [(), ("Tell a joke",), ("Like this?", "Yes", "Tell a joke")])
def test_conversations_are_split_whole_even_if_all_open_alike(tmp_path, opening):
    words = [[*opening, *(f"{n} {turn}" for turn in range(6 - len(opening)))] for n in range(200)]
    rows = [chat(*each[:turns]) for each in words for turns in ((6,) if opening[1:] else (2, 4, 6))]
    found = tiny.dataset(tmp_path, task="instruction", dataset=[tiny.write_rows(tmp_path / "a.jsonl", rows)])
    training, held_out = (
        {record["messages"][-1]["content"].split()[0] for record in found.records(held_out=side)}
        for side in (False, True)
    )
    assert not training & held_out
    assert (len(training | held_out), 2 < len(held_out) < 25) == (200, True)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_of_a_few_long_rows_or_short_files_the_ends_are_held_out(tmp_path, count):
    books = tiny.write_rows(tmp_path / "books.jsonl", ({"text": f"book {n}\n" * 9000} for n in range(count)))
    for dataset in ([books], write_notes(tmp_path / "notes", count, 5000)):
        training, held_out = tiny.dataset(tmp_path, dataset=dataset).first.contents.sizes
        assert 0.04 < held_out / (training + held_out) < 0.1


def test_no_part_or_copy_of_a_measured_conversation_is_trained_on(tmp_path):
    measured = [{"prompt": "0", "completion": "a"}, chat("1", "a", "b", "c", "d", "e"), chat("2", "a", "b", "c", id=9)]
    tiny.write_rows(tmp_path / "train.jsonl", (chat(f"{n}", "a", "b", "c", conversation_id=n) for n in range(9)))
    tiny.write_rows(tmp_path / "validation.jsonl", measured)
    found = tiny.dataset(tmp_path, task="instruction", dataset=[str(tmp_path / "*.jsonl")])
    assert [record["conversation_id"] for record in found.records(held_out=False)] == list("345678")


@pytest.mark.parametrize("test", ["id,text\n1,a\n", "text,label\na,\n"])
def test_a_test_file_without_labels_is_passed_over(tmp_path, test):
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(f"{n},a\n" for n in range(50)))
    (tmp_path / "test.csv").write_text(test)
    contents = tiny.dataset(tmp_path, task="classification", dataset=[str(tmp_path / "*.csv")]).first.contents
    assert (sum(contents.counts), contents.measured) == (50, [])


@pytest.mark.parametrize(
    ("trained", "measured", "unread"),
    [
        (["train.jsonl"], ["validation.jsonl"], ["test.jsonl"]),
        (["a/Train-00000-of-00002.jsonl", "more.jsonl"], ["a/test-00000-of-00001.jsonl"], []),
        (["train/0.jsonl"], ["dev/0.jsonl"], ["test/0.jsonl"]),
        (["chats.jsonl", "unit-test-prompts.jsonl", "contest.jsonl"], ["chats_val.jsonl"], []),
        (["wiki.train.raw"], ["wiki.valid.raw"], ["wiki.test.raw"]),
        (["a.txt", "dev notes.txt", "test/b.py", "test.py"], ["validation.txt"], []),
        (["train_data/0.txt"], ["validation_data/0.txt", "validation_data/dog training.txt"], ["test_data/0.txt"]),
        (["childes.train"], ["childes.dev"], ["childes.test"]),
        (["trainset.jsonl"], ["valset.jsonl"], ["testset.jsonl"]),
        (["marathon training.md", "dev setup.md", "blood test.md"], ["val.txt"], []),
        (["train_val.jsonl"], ["test_2024.jsonl"], []),
    ],
)
def test_files_for_validation_and_testing_are_never_trained_on(tmp_path, trained, measured, unread):
    root = tmp_path / "test" / "data"  # a name above the user's folder means nothing
    for name in (*trained, *measured, *unread):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)
    for dataset in ([root], [root / "*"], [root / name for name in (*trained, *measured, *unread)]):
        found = tiny.dataset(tmp_path, dataset=list(map(str, dataset)))
        assert (sorted(texts(found, False)), texts(found, True)) == (sorted(trained), measured)


def test_copies_of_validation_rows_are_left_out_and_the_user_is_told(tmp_path):
    for name, numbers in (("train", range(50)), ("validation", range(45, 55)), ("test", range(2))):
        tiny.numbered(tmp_path / "data" / f"{name}.jsonl", numbers)
    told = tiny.told(tmp_path, dataset=tmp_path / "data", **SCRATCH)
    assert re.match(
        r"43 records to train on, and 10 held out: those of \S+validation.jsonl. Never .*test.jsonl\n", told
    )
    assert "Left out 7 records, which are also in the data for measuring" in told
    with pytest.raises(UsageError, match=r"eval_fraction is set, but \S+validation.jsonl is held out"):
        tiny.founding(tmp_path, dataset=tmp_path / "data", eval_fraction=0.3, **SCRATCH)
    assert (
        sum(tiny.dataset(tmp_path, dataset=[str(tmp_path / "data" / "validation.jsonl")]).first.contents.counts) == 10
    )


def test_an_eval_dataset_replaces_the_split_and_is_not_trained_on(tmp_path):
    tiny.numbered(tmp_path / "data" / "a.jsonl", range(50))
    settings = {
        "dataset": tmp_path / "data",
        "eval_dataset": tiny.numbered(tmp_path / "data" / "b.jsonl", range(45, 55)),
    }
    founding = tiny.founding(tmp_path, **settings, **SCRATCH)
    assert (texts(founding.dataset, False), texts(founding.dataset, True)) == ([f"the cat {n}" for n in range(45)], [])
    assert "samples from 10 records" in founding.findings[-1].text
    with pytest.raises(UsageError, match="leave out eval_fraction"):
        tiny.founding(tmp_path, **settings, **SCRATCH, eval_fraction=0.1)


def test_eval_measures_all_of_a_file_and_says_how_many_records(tmp_path, capsys):
    settings = tiny.from_scratch(tmp_path / "base", "llama") | {"seq_length": 2, "max_eval_samples": 4}
    model = Alone(tmp_path, dataset=tiny.numbered(tmp_path / "a.jsonl", range(50)), **settings).export()
    path = tiny.write_rows(tmp_path / "test.jsonl", [{"text": "the red cat"}] * 600)
    command("eval", model, dataset=path, device="cpu", per_device_eval_batch_size=500)
    assert re.match(r"loss .* on 1200 tokens of all 600 records in \S+test.jsonl", capsys.readouterr().out)
    command("eval", model, dataset=path, device="cpu", max_eval_samples=7)
    assert "on 7 tokens of 7 samples in" in capsys.readouterr().out
