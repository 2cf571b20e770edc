"""Files as people save them, the Hub's data sets, and the order of the samples."""

import bz2
import gzip
import itertools
import json
import lzma
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import datasets
import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck import Task, UsageError
from potluck.peer.data import cache, files
from potluck.peer.data.corpus import Corpus
from potluck.peer.data.order import DataOrder, shuffled
from potluck.peer.data.records import Cutting
from potluck.peer.data.sharing import Described, describe
from potluck.peer.errors import DamagedError
from potluck.peer.models import loading

from support import tiny
from support.hub_data import parquet, publish

TEXT = "".join(f"café number {number}\n" for number in range(900))
ROWS = [("NA", "007"), ('a, "b"; café\nc', "1"), ("2020-01-01", "None"), (" 12", "1")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
CSV = 'text,label\nNA,007\n"a, ""b""; café\nc",1\n2020-01-01,None\n 12,1\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
BYTES = loading.load_tokenizer("builtin:bytes")


def stored(found, held_out):
    return [json.loads(line) for line in found.first.lines(held_out=held_out)]


def read(tmp_path, name, data, **settings):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return tiny.dataset(tmp_path / "cache", **{"dataset": [str(tmp_path / name)], "task": "classification"} | settings)


def zstd(data):
    with fsspec.open("memory://data", "wb", compression="zstd") as file:
        file.write(data)
    return fsspec.filesystem("memory").cat("data")


SAME = {
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.CSV": 'id;Label;TEXT \n1;007;NA\n;;\n2;1.0;"a, ""b""; café\nc"\n\n3;None;2020-01-01\n4;1; 12;\n',
    "tabs.tsv": '\ntext\tlabel\nNA\t007\n"a, ""b""; café\nc"\t1\n2020-01-01\tNone \n 12\t1',
    "spaced.csv": 'text, label\nNA, 007\n"a, ""b""; café\nc", 1\n2020-01-01, None\n" 12", 1\n',
    "gaps.csv": CSV + "no label,\n,no text\n",
    "lines.jsonl": "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n").replace('"1"', "1"),
    "lines.json": JSONL + '{"text": null, "label": NaN}',
    "array [1].json": "\ufeff" + json.dumps(RECORDS, indent=2),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a.jsonl.zst": zstd(JSONL.encode()),
    "a [1].parquet": parquet(RECORDS),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
    "pandas.parquet.gzip": parquet(RECORDS),
    "classes.parquet": parquet(RECORDS, label=datasets.ClassLabel(names=["None", "1", "007"])),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_records_of_a_clean_one(tmp_path, name):
    clean, found = read(tmp_path, "clean.csv", CSV), read(tmp_path, name, SAME[name])
    assert sorted(stored(clean, False) + stored(clean, True), key=str) == sorted(RECORDS, key=str)
    assert (stored(found, False), stored(found, True)) == (stored(clean, False), stored(clean, True))
    assert found.first.contents.digest == clean.first.contents.digest
    assert found.first.contents.left_out == 2 * (name == "gaps.csv")


BAD = {
    "columns.csv": ("review;stars\na;1\n", "has the columns review, stars, but classification needs text and label"),
    "ragged.csv": ("text,label\nyes, really,1\n", "line 2: it has 3 cells where the heading has 2"),
    "short.csv": ("text,label\na,1\nb\n", "line 3: it has 1 cells"),
    "open.csv": ('text,label\na,1\n"b,1\nc,2\n', "line 3: unexpected end of data"),
    "quotes.tsv": ('text\tlabel\n"a\t1\nb\t1\nc"\t2\n', 'line 2: it opens a " that a later row closes'),
    "twice.csv": ("text,label,Text\na,1,b\n", "the column text twice"),
    "cp1252.csv": (CSV.encode("cp1252"), "is not utf-8 text"),
    "utf16.jsonl": ('{"text": "a"}'.encode("utf-16-le"), "NUL"),
    "cut.jsonl": (JSONL[:-9], "line 4: neither JSON Lines nor one array"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "ended before"),
    "cut.jsonl.zst": (zstd(JSONL.encode())[:-9], "ended before"),
    "later.jsonl": (JSONL + '{"txt": "a", "label": 1}', "line 5, has the columns txt, label"),
    "nested.json": (json.dumps({"data": RECORDS}), "has the columns data"),
    "list.jsonl": ('{"text": ["a"], "label": 1}', "line 1: text must be text, but is a list"),
    "tags.jsonl": ('{"text": "a", "label": [1, 2]}', "line 1: label is a list"),
    "strings.json": ('["a", "b"]', "item 1: expected an object"),
    "plain.txt": ("text,label", "is read as plain text"),
    "glue.tsv": ('text\tlabel\n" A , " she said .\ta\n', "pass --quoting false"),
    "comma.json": ('[{"text": "a", "label": 1},\n{"text": "b", "label": 1},\n]', "line 3: neither JSON Lines"),
    "unclosed.json": ('[{"text": "a", "label": 1}\n', "line 2: neither JSON Lines"),
    "two.json": ('[{"text": "a", "label": 1}]\n[]', "line 2: neither JSON Lines nor one array of objects: Extra"),
    "none.json": ("[ ]", "has no rows"),
    "paper.txt": ("%PDF-1.4\n1 0 obj", "is not text, but a PDF document"),
    "letter.rtf": ("{\\rtf1\\ansi hello}", "is not text, but an RTF document"),
    "book.csv": (b"PK\x03\x04\x14\x00\xff", "is not text, but a ZIP archive"),
    "packed.jsonl": (gzip.compress(JSONL.encode()), "is not text, but an archive or a compressed file"),
    "clone.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    "fake.parquet": (CSV, "cannot load"),
    "empty.csv": ("text,label\n", "has no rows"),
    "one.csv": ("text,label\na,1", "too little data"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name):
    with pytest.raises(UsageError) as refusal:
        read(tmp_path, name, BAD[name][0]).first  # noqa: B018
    assert name in str(refusal.value)
    assert BAD[name][1] in str(refusal.value)
    assert not list((tmp_path / "cache").glob("*.partial*"))


def test_a_table_whose_quotes_are_letters_is_read_when_told_so(tmp_path):
    found = read(tmp_path, "glue.tsv", 'text\tlabel\n" A , " she said .\ta\n"B\tb\n', quoting=False)
    assert sorted(record["text"] for record in found.every()) == ['" A , " she said .', '"B']


@given(st.lists(st.dictionaries(st.text(), st.none() | st.text() | st.floats(allow_nan=False))), st.integers(1, 9))
def test_an_array_is_read_the_same_wherever_its_pieces_end(items, size):
    text = json.dumps(items, indent=size % 3 or None)
    with mock.patch.object(files, "text_of", lambda *_: (text[at : at + size] for at in range(0, len(text), size))):
        assert [row for _, row in files.rows_of(Path("a.json"), "utf-8", bool)] == items


def test_the_index_of_a_changed_file_replaces_the_old_one(tmp_path):
    old = read(tmp_path, "a.csv", CSV).first
    assert sum(read(tmp_path, "a.csv", CSV + "more,1\n").first.contents.counts) == 5
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) in ([".records"], [".lock", ".records"])
    assert len(list(old.lines(held_out=False))) == 3  # for a peer that is still running


def test_a_row_past_the_limit_is_refused(tmp_path):
    with pytest.raises(UsageError, match="the limit for one row"):
        read(tmp_path, "long.jsonl.gz", gzip.compress(b"{" + b" " * files.MOST_ROW_CHARACTERS, 1)).first  # noqa: B018


def test_columns_are_named_and_joined_and_only_they_are_shared(tmp_path):
    table = "Task;Input;Output;Patient\nadd;1 2;3;Smith\ngreet;;héllo;Jones\n".encode("cp1252")
    settings = {"task": "seq2seq", "encoding": "cp1252", "columns": ["prompt=task+input", "completion=output"]}
    found = read(tmp_path, "alpaca.csv", table, **settings)
    described, paths = describe(found, True, 0, tmp_path / "run")
    corpus = Described.within(described).corpus([path.name for path in paths], tmp_path / "run", None)
    received = cache.DatasetCache(corpus, found.cutting, tmp_path / "other")
    assert received.first.contents.digest == described["data_digest"]
    assert sorted(stored(received, False) + stored(received, True), key=str) == [
        {"prompt": "add\n\n1 2", "completion": "3"},
        {"prompt": "greet", "completion": "héllo"},
    ]
    assert not any(b"Smith" in gzip.decompress(path.read_bytes()) for path in paths)


@pytest.mark.parametrize(
    ("name", "data", "encoding"),
    [
        ("clean.txt", TEXT.encode(), "utf-8"),
        ("windows.md", TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        ("wide.txt.gz", gzip.compress(TEXT.encode("utf-16")), "utf-16"),
    ],
    ids=["clean", "windows", "utf-16"],
)
def test_the_end_of_a_text_is_held_out(tmp_path, name, data, encoding):
    found = read(tmp_path, name, data, task="causal-lm", encoding=encoding, seq_length=16, eval_fraction=0.1)
    training, held_out = ("".join(record["text"] for record in stored(found, half)) for half in (False, True))
    assert training + held_out == TEXT
    assert len(held_out) == pytest.approx(len(TEXT) / 10, abs=20)
    assert held_out.startswith("café")
    assert all(record["continues"] for record in stored(found, False))
    assert len(stored(found, False)) > 5


def test_short_documents_stay_whole_and_are_found_through_links(tmp_path):
    (tmp_path / "notes").mkdir(), (tmp_path / "elsewhere").mkdir()
    for number in range(60):
        (tmp_path / ("notes", "elsewhere")[number % 2] / f"{number}.md").write_text(f"Note {number}.")
    (tmp_path / "notes" / "more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "notes")
    found = tiny.dataset(tmp_path / "cache", dataset=[str(tmp_path / "notes")])
    expected = [{"text": f"Note {number}."} for number in range(60)]
    assert sorted(stored(found, False) + stored(found, True), key=str) == sorted(expected, key=str)


def test_each_row_is_read_by_the_columns_that_it_fills(tmp_path):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [
        {"messages": chat, "prompt": None, "completion": None},
        {"messages": None, "prompt": "c", "completion": "d"},
    ]
    rows += [{"messages": None, "prompt": None, "completion": None, "id": 3}]
    found = read(tmp_path, "mixed.json", json.dumps(rows), task="instruction").first.contents
    assert (sum(found.counts), found.left_out) == (2, 1)
    assert read(tmp_path, "test.csv", CSV, eval_fraction=1).first.contents.counts == [0, 4]


def test_a_mistyped_name_for_an_optional_column_is_refused(tmp_path):
    table = "prompt,completion,rules\na,b,c\nd,e,f\n"
    assert read(tmp_path, "a.csv", table, task="instruction", columns=["system=rules"]).first
    with pytest.raises(UsageError, match=r"no row of \S+a.csv has the column rulse"):
        read(tmp_path, "a.csv", table, task="instruction", columns=["system=rulse"]).first  # noqa: B018
    with pytest.raises(UsageError, match="--columns completion=YOUR_COLUMN"):
        read(tmp_path, "b.csv", "prompt,reply\na,b\n", task="seq2seq").first  # noqa: B018


def test_shared_records_are_not_cleaned_twice(tmp_path):
    class Halving(Task):
        name, columns = "a", ("label",)

        @classmethod
        def clean(cls, record):
            return {"label": float(record["label"]) / 2}

    cutting, path = Cutting(Halving, 8, 0.5), tiny.write_rows(tmp_path / "a.jsonl", ({"label": n} for n in range(9)))
    described, paths = describe(cache.DatasetCache(Corpus("files", (path,)), cutting, tmp_path), True, 0, tmp_path)
    received = cache.DatasetCache(Corpus("shared", tuple(map(str, paths))), cutting, tmp_path)
    assert received.first.contents.digest == described["data_digest"]


@given(st.integers(1, 3000), st.integers())
def test_a_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffled(range(count), count, seed)) == list(range(count))


def numbers_in(samples):
    return [int(BYTES.decode(sample["input_ids"])) for sample in samples]


@pytest.mark.parametrize(("count", "workers"), [(30, 0), (9000, 2)])
def test_each_pass_reads_every_record_once_in_a_new_order_that_mixes_a_sorted_file(tmp_path, count, workers):
    path = tiny.write_rows(tmp_path / "a.jsonl", ({"text": n, "label": 2 * n // count} for n in range(count)))
    samples = tiny.samples(tmp_path, BYTES, dataset=[path], task="classification", dataloader_num_workers=workers)
    size, held_out = samples.count(), numbers_in(samples.held_out())
    read = numbers_in(samples.first(2 * size))
    assert sorted(read[:size] + held_out) == sorted(read[size:] + held_out) == list(range(count))
    assert read[:size] != read[size:]
    assert 0.25 < sum(number < count / 2 for number in read[:24]) / 24 < 0.75


def test_running_text_is_packed_whole_and_a_late_part_needs_no_earlier_one(tmp_path):
    (path := tmp_path / "a.txt").write_text(TEXT * 20)
    settings = {"dataset": [str(path)], "seq_length": 8, "dataloader_num_workers": 0}
    samples, late = (tiny.samples(tmp_path, BYTES, **settings) for _ in range(2))
    read = Counter(int(token) for sample in samples.first(samples.count()) for token in sample["labels"])
    del read[-100]  # the separators between pieces
    expected = Counter(BYTES("".join(record["text"] for record in stored(samples.dataset, False))).input_ids)
    assert (expected - read).total() <= 3  # a last block of one token, in each part
    assert not read - expected
    assert str(late.part(2).samples[:99]) == str(samples.part(2).samples[:99])
    assert list(late._parts) == [2]


def test_memory_does_not_grow_with_the_data(tmp_path):
    program = """if True:
        import resource, sys, types, pathlib
        from potluck.peer.data import cache, corpus, order, records
        schema = types.SimpleNamespace(name="a", columns=("text",), other_columns=(), running_text=True, clean=dict)
        schema.mixes_layouts = schema.numbers_documents = False
        schema.split_by, schema.openings_of = lambda record: None, lambda record: ()
        schema.optional_columns = ()
        cutting = records.Cutting(schema, 512, 0.05)
        for path in sys.argv[1:]:
            found = cache.DatasetCache(corpus.Corpus("files", (path,)), cutting, pathlib.Path(path).parent)
            assert order.DataOrder(found, 0).part(1).records
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    paths = [tmp_path / "small.txt", tmp_path / "large.txt"]
    for path, copies in zip(paths, (2000, 10_000), strict=True):
        path.write_text(TEXT * copies)
    output = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True, check=True)
    small, large = map(int, output.stdout.split())
    assert (large - small) * 1024 < 0.1 * paths[1].stat().st_size


def test_a_small_hub_data_set_is_read_like_a_file(tmp_path, hub):
    samples = tiny.samples(tmp_path, BYTES, **publish(hub))
    assert samples.task.args.labels == ["even", "last", "odd"]
    assert sorted(numbers_in(samples.first(samples.count()) + samples.held_out())) == list(range(600))


def test_a_long_stream_is_fetched_a_segment_at_a_time_from_where_a_peer_joins(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(cache, "SEGMENT_BYTES", 2000)
    card = "---\ndataset_info:\n  splits:\n  - name: train\n    num_examples: 600\n---\n"
    samples = tiny.samples(tmp_path / "founder", BYTES, **publish(hub, card), dataloader_num_workers=0)
    assert samples.task.args.labels == ["even", "last", "odd"]
    assert samples.count() == pytest.approx(570, rel=0.1)
    parts = list(itertools.accumulate(range(11), lambda number, _: samples.part(number).next, initial=0))
    read = [number for part in parts for number in numbers_in(samples.part(part).samples)]
    assert len(set(read[:550])) == 550
    assert len(list((tmp_path / "founder").glob("*.records"))) <= 5

    late = parts[5]
    corpus = Described.within(describe(samples.dataset, False, 0, tmp_path)[0]).corpus([], tmp_path, None)
    joiner = cache.DatasetCache(corpus, samples.dataset.cutting, tmp_path / "joiner")
    texts = [int(record["text"]) for record in DataOrder(joiner, 42).part(late).records]
    assert sorted(texts) == sorted(numbers_in(samples.part(late).samples))
    assert len(list((tmp_path / "joiner").glob("*.records"))) == 1


def test_a_run_cannot_use_a_volunteers_hub_token_or_files(tmp_path, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "member")
    founders = tiny.dataset(tmp_path, **publish(hub))
    described = Described.within(describe(founders, False, 0, tmp_path)[0])
    for own, token in ((None, ""), (founders.corpus, "member")):
        hub.requests.clear()
        assert cache.DatasetCache(described.corpus([], tmp_path, own), founders.cutting, tmp_path / f"c{token}").first
        assert {used for _, used in hub.requests} == {token}

    (secret := tmp_path / "secret.csv").write_text(CSV)
    settings = publish(hub, f"---\nconfigs:\n- config_name: default\n  data_files: {secret}\n---\n")
    with pytest.raises(UsageError, match="names files outside its repository"):
        tiny.dataset(tmp_path, **settings)
    with pytest.raises(DamagedError, match="neither built in, shared nor a Hub data set"):
        Described(str(secret), "", 0, hub_revision="a" * 40, hub_segment_rows=1).corpus([], tmp_path, None)


def test_a_hub_data_set_can_be_part_of_a_mixture(tmp_path, hub):
    path = tiny.write_rows(tmp_path / "a.jsonl", ({"review": n, "label": "odd"} for n in range(1000, 1050)))
    settings = publish(hub) | {"dataset": ["lab/data", path], "dataset_weights": [1, 1]}
    read = numbers_in(tiny.samples(tmp_path, BYTES, **settings).first(600))
    assert sum(number < 1000 for number in read) == pytest.approx(300, abs=15)


def test_a_card_of_nested_aliases_is_refused(tmp_path, hub):
    levels = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    with pytest.raises(UsageError, match="over 1,000,000 values in its YAML"):
        tiny.dataset(tmp_path, **publish(hub, f"---\na0: &a0 x\n{levels}configs: *a11\n---\n"))
    assert tiny.dataset(tmp_path, **publish(hub, "---\ntags: &a [x]\nlanguage: *a\n---\n")).first


def test_a_mistyped_path_is_not_taken_for_a_hub_data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("data/trian", "dtaa/train.csv", "notes"):
        with pytest.raises(UsageError, match="does not exist"):
            Corpus.named_by(tiny.HFTrainerArguments(dataset=[name]))
