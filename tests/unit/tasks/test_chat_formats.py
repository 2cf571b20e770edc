"""The formats that conversations are read from."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from potluck import UsageError
from potluck.peer.tasks.instruction import Instruction

from support import chatting, tiny
from support.chatting import SIMPLE, TIDE, TOOLS, bot, call, shown, user

RIDDLE, KETTLE = user("Riddle"), bot("A kettle")
PLAIN = "user: Riddle<|end|>assistant: «A kettle<|end|>»"
SOFTLY = f"system: Speak softly<|end|>{PLAIN}"
UNSCORED = f"user: Hm<|end|>assistant: No<|end|>{PLAIN}"
CALLED = 'user: Riddle<|end|>assistant: «tide{"port": "Oban"}<|end|>»'
LISTED = f"tools: {json.dumps([TIDE])}<|end|>{CALLED}"
RESULT = 'tool: {"at": 6}<|end|>assistant: «A kettle<|end|>»'


def turns(**said):
    return [{"from": role, "value": value} for role, value in said.items()]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ROWS = {
    "messages": ({"messages": [RIDDLE, KETTLE, user("Thanks")]}, PLAIN),
    "a cell": ({"messages": json.dumps([RIDDLE, KETTLE])}, PLAIN),
    "texts": ({"prompt": "Riddle", "completion": "A kettle", "input": "Riddle"}, PLAIN),
    "a context": ({"prompt": "Riddle", "completion": "A kettle", "context": "Hm"}, PLAIN.replace("e<", "e\n\nHm<", 1)),
    "lists as pandas writes them": ({"prompt": str([RIDDLE]), "completion": str([KETTLE])}, PLAIN),
    "a list in one cell": ({"prompt": json.dumps([RIDDLE]), "completion": "A kettle"}, PLAIN),
    "NaN for null": ({"messages": [RIDDLE, bot(float("nan"), tool_calls=[call()])]}, CALLED),
    "lists": ({"prompt": [RIDDLE], "completion": [KETTLE]}, PLAIN),
    "lists in cells": ({"prompt": json.dumps([RIDDLE]), "completion": json.dumps([KETTLE])}, PLAIN),
    "a repeated prompt": ({"prompt": "Riddle", "completion": [RIDDLE, KETTLE]}, PLAIN),
    "an answer in the prompt": ({"prompt": [user("Hm"), bot("No"), RIDDLE], "completion": [KETTLE]}, UNSCORED),
    "weights": ({"messages": [user("Hm"), bot("No", weight=0), RIDDLE, bot("A kettle", weight=1)]}, UNSCORED),
    "parts": ({"messages": [user(parts("Rid", "dle")), bot(parts("A kettle"))]}, PLAIN),
    "an end of its own": ({"prompt": "Riddle", "completion": "A kettle<|end|>\n"}, PLAIN),
    "a refusal": ({"messages": [RIDDLE, bot(None, refusal="A kettle")]}, PLAIN),
    "sharegpt": ({"conversations": turns(system="Speak softly", human="Riddle", gpt="A kettle")}, SOFTLY),
    "a system column": ({"system": "Speak softly", "prompt": "Riddle", "completion": "A kettle"}, SOFTLY),
    "a system column and turn": (
        {"system": "Speak softly", "conversations": turns(system="Speak softly", human="Riddle", gpt="A kettle")},
        SOFTLY,
    ),
    "a developer": ({"messages": [{"role": "developer", "content": "Speak softly"}, RIDDLE, KETTLE]}, SOFTLY),
    "alpaca": ({"instruction": "Riddle", "input": "", "output": "A kettle"}, PLAIN),
    "alpaca with more": (
        {"instruction": "Riddle", "input": "me", "output": "A kettle", "history": [["Hm", "No"]]},
        "user: Hm<|end|>assistant: «No<|end|>»user: Riddle\n\nme<|end|>assistant: «A kettle<|end|>»",
    ),
    "listed": ({"tools": [TIDE], "messages": [RIDDLE, bot("", tool_calls=[call()])]}, LISTED),
    "null": ({"messages": [RIDDLE, bot(None, tool_calls=[call()])]}, CALLED),
    "quoted": ({"messages": [RIDDLE, bot("", tool_calls=[call(quoted=True)])]}, CALLED),
    "legacy functions": (
        {
            "functions": [TIDE["function"]],
            "messages": [
                *(RIDDLE, bot(None, function_call=call(quoted=True)["function"])),
                *({"role": "function", "name": "tide", "content": {"at": 6}}, KETTLE),
            ],
        },
        LISTED + RESULT,
    ),
    "sharegpt's calls": (
        {
            "tools": json.dumps([TIDE["function"]]),
            "conversations": turns(
                human="Riddle", function_call=json.dumps(call()["function"]), observation='{"at": 6}', gpt="A kettle"
            ),
        },
        LISTED + RESULT,
    ),
}


def all_shown(samples):
    records = [record for side in (False, True) for record in samples.dataset.records(held_out=side)]
    return sorted(shown(samples.task, *records))


@pytest.mark.parametrize("name", ROWS)
def test_each_format_is_read_with_no_flag(tmp_path, name):
    row, text = ROWS[name]
    assert all_shown(chatting.samples(tmp_path, TOOLS, [row], eval_fraction=1)) == [text]


def test_formats_mix_in_a_folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for number in range(3):
        tiny.write_rows(folder / f"{number}.jsonl", [row for row, _ in ROWS.values()][number::3])
    samples = tiny.samples(
        tmp_path, chatting.tokenizer(TOOLS), dataset=[str(folder)], task="instruction", eval_fraction=1
    )
    assert all_shown(samples) == sorted(text for _, text in ROWS.values())
    records = list(samples.dataset.records(held_out=True))
    assert not list(samples.task.review(records, records))


def test_the_nulls_that_parquet_fills_in_are_not_learnt(tmp_path):
    moon = {"type": "function", "function": {"name": "moon", "parameters": {"required": ["day"]}}}
    asked = {"type": "function", "function": {"name": "moon", "arguments": {"day": None, "year": 1}}}
    rows = [ROWS["listed"][0], {"tools": [moon], "messages": [RIDDLE, bot(None, tool_calls=[asked])]}]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "chat.parquet")
    first, second = all_shown(
        tiny.samples(tmp_path, chatting.tokenizer(TOOLS), dataset=[str(path)], task="instruction", eval_fraction=1)
    )
    assert second == LISTED
    assert first.startswith(f"tools: {json.dumps([moon])}")
    assert json.loads(first.partition("«moon")[2].removesuffix("<|end|>»")) == {"day": None, "year": 1}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "hello"}, "must be a list"),
        ({"messages": "[{'role': user}]"}, "must be JSON"),
        ({"messages": [RIDDLE]}, "no answer"),
        ({"messages": [RIDDLE, bot(None)]}, "needs a role and a content, but has role"),
        ({"conversations": turns(human="a", narrator="b")}, "the role 'narrator'"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a"}}]), KETTLE]}, "type image_url, but only"),
        ({"messages": [user([{"type": "input_audio"}]), KETTLE]}, "type input_audio, but only"),
        ({"messages": [RIDDLE, KETTLE], "images": ["a.png"]}, "has images, but only text"),
        ({"messages": [RIDDLE, KETTLE], "tools": [{"tide": 1}]}, "a tool must be"),
        ({"prompt": "Riddle", "completion": "A cat", "label": False}, "a completion to avoid"),
        ({"prompt": "Riddle", "chosen": "A kettle", "rejected": "A cat"}, "name yours as in --columns"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_named(tmp_path, row, cause):
    with pytest.raises(UsageError, match=f"chat.jsonl, line 2.*{cause}"):
        chatting.samples(tmp_path, SIMPLE, [{"messages": [RIDDLE, KETTLE]}, row])


@pytest.mark.parametrize(
    ("columns", "text"),
    [
        (["label=none"], SOFTLY),
        (["label=none", "system=none"], PLAIN),
        (["label=none", "prompt=system+prompt"], PLAIN.replace("Riddle", "Speak softly\n\nRiddle")),
    ],
)
def test_columns_can_be_ignored_or_joined(tmp_path, columns, text):
    row = ROWS["a system column"][0] | {"label": False}
    assert all_shown(chatting.samples(tmp_path, SIMPLE, [row], columns=columns, eval_fraction=1)) == [text]


@pytest.mark.parametrize(
    ("row", "record"),
    [
        (
            {"prompt": "[1]", "completion": "b"},
            '[{"role": "user", "content": "[1]"}, {"role": "assistant", "content": "b"}]',
        ),
        (
            {
                "messages": [
                    {"Content": 7, "from": "x", "value": "y", "ROLE": " User", "name": None},
                    bot("", weight=0.5, tool_calls=[{"id": None, "arguments": "{"}], refusal="no"),
                ]
            },
            '[{"content": "7", "from": "x", "value": "y", "role": "user"}, {"role": "assistant", "content": "", '
            '"weight": 0.5, "tool_calls": [{"id": null, "arguments": "{"}], "refusal": "no"}]',
        ),
    ],
)
def test_rows_that_the_first_release_read_give_the_records_that_it_hashed(row, record):
    assert json.dumps(Instruction.clean(row)) == f'{{"messages": {record}}}'


def test_parts_and_branches_of_a_conversation_have_one_opening():
    def opening(*messages, system="Speak softly"):
        return next(Instruction.openings_of(Instruction.clean({"messages": list(messages), "system": system})), None)

    assert opening(RIDDLE, KETTLE) == opening(RIDDLE, bot("A pot"), user("No"), KETTLE) != opening(user("Hm"), KETTLE)
    assert opening(RIDDLE, KETTLE) != opening(RIDDLE, KETTLE, system="Another passage")
    assert opening(user("Hello!"), bot("Yes?"), RIDDLE, KETTLE) != opening(
        user("Hello!"), bot("Yes?"), user("Hm"), KETTLE
    )
    assert opening(KETTLE, KETTLE) is None
    first, second = (Instruction.clean({"prompt": n, "completion": "a", "conversation_id": "7"}) for n in "bc")
    assert Instruction.split_by(first) == Instruction.split_by(second) is not None


def test_a_released_run_goes_on_with_what_its_template_writes(tmp_path):
    task = chatting.task(SIMPLE)
    record = task.clean({"messages": [RIDDLE, bot("A kettle", reasoning_content="It whistles")]})
    assert shown(task, record) == []
    task.is_released = True
    assert shown(task, record) == [PLAIN]
