"""Input that is huge or deep is read, or refused in one line, within 4 GiB."""

import json
import subprocess

import pytest

from potluck import UsageError
from potluck.cli import read_command
from potluck.testing.swarm import POTLUCK, flags

from support import tiny

ALIASES = "".join(f"  - &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


def capped(tmp_path, kind, **settings):
    """Founds a run, and reads every record of it once."""
    settings |= tiny.from_scratch(tmp_path / "base", kind) | {"seq_length": 32, "num_train_epochs": 1}
    command = ["prlimit", f"--data={2**32}", *POTLUCK, "plan", "--show_batches", *flags(settings)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("task", "kind"), [("classification", "bert"), ("seq2seq", "t5"), ("instruction", "llama")])
def test_a_row_of_30_million_characters_is_cut_before_it_is_tokenized(tmp_path, task, kind):
    long = "the cat " * 3_750_000
    huge = {"text": long, "label": "cat", "prompt": "cat", "completion": long}
    path = tiny.write_rows(tmp_path / "a.jsonl", [*tiny.rows(9), huge])
    assert "records to train on" in capped(tmp_path, kind, task=task, dataset=path)


@pytest.mark.slow
def test_an_array_of_240_mib_is_read(tmp_path):
    with (path := tmp_path / "a.json").open("w") as file:
        unread = json.dumps([{}] * 1000, separators=",:")  # parsed, each takes 24 times its size
        for number in range(count := 240 * 2**20 // len(unread)):
            file.write(f'{"," if number else "["}{{"text": "{number}", "more": {unread}}}')
        file.write("]")
    told = capped(tmp_path, "llama", dataset=path).replace(",", "").split()
    assert int(told[told.index("records") - 1]) + int(told[told.index("held") - 1]) == count


@pytest.mark.parametrize("depth", [70, 900, 100_000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_deeply_nested_cell_is_refused_with_its_place(tmp_path, depth, name):
    answer = f'{{"role": "assistant", "content": "b", "more": {"[" * depth}{"]" * depth}}}'
    cell = f'[{{"role": "user", "content": "a"}}, {answer}]'
    quoted = cell.replace('"', '""')
    texts = {
        "a.jsonl": f'{{"messages": {cell}}}',
        "a.json": f'[{{"messages": {cell}}}]',
        "a.csv": f'messages\n"{quoted}"',
    }
    (tmp_path / name).write_text(texts[name])
    with pytest.raises(UsageError, match=rf"{name}, (line|item) \d: .*nested"):
        tiny.dataset(tmp_path, task="instruction", dataset=[str(tmp_path / name)]).first  # noqa: B018


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"?\n  - &a0 x\n{ALIASES}: 1\n", "a setting's name must be a word"),
        (f"labels:\n  - &a0 x\n{ALIASES}", "expected a flat list"),
        (f"labels: [&a {'x' * 400_000}, {'*a, ' * 100_000}]", "over 1 MiB with its aliases written out"),
    ],
    ids=["key", "nested", "flat"],
)
def test_aliases_in_a_config_cannot_fill_the_memory(tmp_path, text, cause):
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_command(["peer", str(path)])
