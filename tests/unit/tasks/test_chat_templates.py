"""What a chat template makes of a conversation, what is refused before a run, and where its model stops."""

import json
import re

import peft
import pytest
import transformers

from potluck import UsageError
from potluck.peer.models import loading

from support import chatting, tiny
from support.alone import Alone, command
from support.chatting import (
    CALL_END,
    DROPS_THINKING,
    NO_END,
    SIMPLE,
    THINKS_LAST,
    TIDE,
    TOOLS,
    bot,
    call,
    each,
    shown,
    trained_on,
    user,
)

PLAIN = {"prompt": "Count", "completion": "Done"}
TWO = {"messages": [user("a"), bot("b"), user("c"), bot("d")]}
THINK = {"prompt": "Riddle", "completion": "<think>It whistles</think>A kettle"}
REASONED = {"messages": [user("Riddle"), bot("A kettle", thinking="It whistles")]}
RESULT = {"role": "tool", "content": "6", "tool_call_id": "call_of_openai"}
CALLING = {"messages": [user("Port"), bot(None, tool_calls=[call(id="call_of_openai")]), RESULT, bot("Six")]}
OBAN = 'tide{"port": "Oban"}'
CALLED = f"user: Port<|end|>assistant: «{OBAN}<|end|>»tool: 6<|end|>assistant: «Six<|end|>»"
BOTH = "user: a<|end|>assistant: «b<|end|>»user: c<|end|>assistant: «d<|end|>»"
DONE = "user: Count<|end|>assistant: «Done<|end|>»"
ALTERNATING = SIMPLE.replace(
    "{{- m.role", "{{- raise_exception('Take turns') if loop.index0 and m.role == loop.previtem.role -}}{{- m.role"
)


def prompting(opening):
    return SIMPLE.replace("'assistant: ' if", f"'assistant: {opening}' if")


HABITS = {
    "no template": (None, TWO, ["User:\na\nAssistant:\n«b</s>»\nUser:\nc\nAssistant:\n«d</s>»"]),
    "no end": (NO_END, TWO, ["<|user|>a<|bot|>«b<|user|>»c<|bot|>«d<|user|>»"]),
    "no end to calls": (NO_END, CALLING, [f"<|user|>Port<|bot|>«{OBAN}<|result|>»6<|bot|>«Six<|user|>»"]),
    "an end for calls": (CALL_END, CALLING, [CALLED.replace("}<|end|>", "}<|call|>")]),
    "an end to it all": (SIMPLE + "{{ eos_token if not add_generation_prompt }}", TWO, [BOTH]),
    "always prompts": (
        each("{{ m.content }}<|end|>", after="<|bot|>").replace("{{ m", "{{ '<|bot|>' if m.role != 'user' }}{{ m"),
        TWO,
        ["a<|end|><|bot|>«b<|end|>»c<|end|><|bot|>«d<|end|>»"],
    ),
    "trims": (
        SIMPLE.replace("(m.content or '')", "m.content | trim"),
        {"prompt": "Count ", "completion": " Done\n"},
        [DONE],
    ),
    "takes parts": (SIMPLE.replace("(m.content or '')", "m.content[0].text"), TWO, [BOTH]),
    "masks too much": (each("{% generation %}{{ m.role }}: {{ m.content }}<|end|>{% endgeneration %}"), TWO, [BOTH]),
    "adds arguments to a text": (TOOLS.replace("arguments | tojson", "arguments"), CALLING, [CALLED]),
    "prints arguments": (
        TOOLS.replace(" + c.function.arguments | tojson", " ~ c.function.arguments"),
        CALLING,
        [CALLED],
    ),
    "wants short ids": (
        TOOLS.replace(
            "{{- m.role",
            "{{- raise_exception('Id') if m.tool_call_id and (m.tool_call_id | length != 9 "
            "or m.tool_call_id != loop.previtem.tool_calls[0].id or not m.name) -}}{{- m.role",
        ),
        CALLING,
        [CALLED],
    ),
    "has a developer": (
        SIMPLE + "{# developer #}",
        {"messages": [{"role": "developer", "content": "Hush"}, *TWO["messages"]]},
        [f"developer: Hush<|end|>{BOTH}"],
    ),
    "takes one system prompt": (
        ALTERNATING,
        {"system": "Hush", "messages": [{"role": "system", "content": "Rhyme"}, *TWO["messages"]]},
        [f"system: Hush\n\nRhyme<|end|>{BOTH}"],
    ),
    "has a system prompt only while it asks": (
        each(
            "{{ messages[0].content + '; ' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
            "{{ {'user': m.content + '<|bot|>', 'assistant': m.content + eos_token}[m.role] }}",
            after="",
        ),
        TWO | {"system": "Hush"},
        ["Hush; a<|bot|>«b</s>»", "a<|bot|>b</s>Hush; c<|bot|>«d</s>»"],
    ),
    "knows no reasoning": (SIMPLE, THINK, [f"user: Riddle<|end|>assistant: «{THINK['completion']}<|end|>»"]),
    "takes reasoning apart": (THINKS_LAST, THINK, [f"user: Riddle<|end|>assistant: «{THINK['completion']}<|end|>»"]),
    "has a channel for reasoning": (
        SIMPLE.replace("': ' +", "': ' + ('(' + m.thinking + ')' if m.thinking else '') +"),
        THINK,
        ["user: Riddle<|end|>assistant: «(It whistles)A kettle<|end|>»"],
    ),
    "takes reasoning as a part": (
        SIMPLE.replace(
            "(m.content or '')",
            "(m.content if m.content is string else m.content[0].thinking + '[/THINK]' + m.content[1].text)",
        ),
        REASONED,
        ["user: Riddle<|end|>assistant: «It whistles[/THINK]A kettle<|end|>»"],
    ),
    "takes reasoning in tags": (
        SIMPLE + "{# </think> #}",
        REASONED,
        ["user: Riddle<|end|>assistant: «<think>\nIt whistles\n</think>\n\nA kettle<|end|>»"],
    ),
    "forgets earlier reasoning": (
        THINKS_LAST,
        {"messages": [user("a"), bot("b", reasoning_content="x"), user("c"), bot("<think>y</think>d")]},
        [
            "user: a<|end|>assistant: «<think>x</think>b<|end|>»",
            "user: a<|end|>assistant: b<|end|>user: c<|end|>assistant: «<think>y</think>d<|end|>»",
        ],
    ),
    "prompts with an empty thought": (prompting("<think></think>"), PLAIN, [DONE.replace("«", "<think></think>«")]),
    "has variables": ("{{ mood }}" + SIMPLE, PLAIN | {"chat_template_kwargs": '{"mood": "Glad. "}'}, [f"Glad. {DONE}"]),
    "tells the date": ("{{ strftime_now('%d %b %Y. ') }}" + SIMPLE, PLAIN, [f"15 Jan 2025. {DONE}"]),
}


@pytest.mark.parametrize("habit", HABITS)
def test_only_answers_are_scored_each_after_its_prompt_and_with_its_end(habit):
    template, row, texts = HABITS[habit]
    assert trained_on(template, row) == texts


def test_a_token_that_would_straddle_the_prompts_end_is_parted():
    task, messages = chatting.task(SIMPLE), [user("Riddle"), bot("A kettle")]
    [sample] = task.samples([{"messages": messages}], None)
    prompt = task.tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    assert "ĠA" in task.tokenizer.tokenize("assistant: A kettle")
    assert sample["input_ids"][sample["labels"] == -100].tolist() == prompt


def test_a_token_between_two_calls_does_not_stop_the_model():
    closed = TOOLS.replace("arguments | tojson", "arguments | tojson + '<|call|>'")
    task = chatting.task(closed.replace("{{- '<|end|>' -}}", "{{- '<|end|>' if m.tool_calls | length != 1 -}}"))
    assert task.tokenizer.decode(task.stop_tokens()) == "<|end|>"


def test_a_template_for_tools_reaches_every_peer(tmp_path):
    task = chatting.task({"default": SIMPLE + "\n", "tool_use": TOOLS.replace("tools: ", "have: "), "rag": "unused"})
    loading.write_tokenizer(task.tokenizer, tmp_path)
    joiner = tiny.task(loading.run_tokenizer(tmp_path), task="instruction")
    rows = (TWO, CALLING | {"tools": [TIDE]})
    assert shown(joiner, *map(task.clean, rows)) == [BOTH, f"have: {json.dumps([TIDE])}<|end|>{CALLED}"]
    with pytest.raises(UsageError, match="rag, but no default"):
        chatting.task({"rag": SIMPLE})


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (DROPS_THINKING, THINK, "cannot write an answer's reasoning"),
        (SIMPLE, REASONED, "cannot write an answer's reasoning"),
        (SIMPLE, CALLING, "cannot write tool calls"),
        (SIMPLE, PLAIN | {"tools": [TIDE]}, "cannot write the list of tools"),
        (
            TOOLS.replace("or []", "and m.tool_calls[:1] or []"),
            {"messages": [user("a"), bot("", tool_calls=[call(), call()])]},
            "cannot write several tool calls",
        ),
        (TOOLS.replace("in messages", "in messages if m.role != 'tool'"), CALLING, "cannot write a tool's result"),
        (TOOLS.replace("arguments | tojson", "arguments | tojson | tojson"), CALLING, "as JSON exactly once"),
        (
            SIMPLE.replace("in messages", "in messages if m.role != 'system'"),
            PLAIN | {"system": "t"},
            "the system prompt",
        ),
        (
            "{{ raise_exception('No system') if messages[0].role == 'system' }}" + SIMPLE,
            PLAIN | {"system": "a"},
            "No system",
        ),
        ("{{ 1 // 0 if tools }}" + TOOLS, PLAIN | {"tools": [TIDE]}, "refuses a conversation: .*by zero"),
        ("{% if %}", PLAIN, "refuses a conversation: Expected an expression"),
    ],
)
def test_one_row_that_the_template_cannot_write_is_refused_before_the_run_and_skipped_in_it(template, row, cause):
    task = chatting.task(template)
    usual, rare = task.clean(PLAIN), task.clean(row)
    with pytest.raises(UsageError, match=f"{cause}.*, as in the conversation that starts .*--tokenizer_path"):
        list(task.review([usual], [usual] * 500 + [rare]))
    assert not shown(task, rare)
    [complaint] = task.complaints
    assert re.search(f"{cause}.*--tokenizer_path", complaint)


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (ALTERNATING, [user("a"), user("b"), bot("c")], "Take turns"),
        (SIMPLE, [user("a"), bot("b<|end|>c")], "in the middle of an answer"),
        (SIMPLE, [user("a"), bot("")], "empty or has the weight 0"),
        (SIMPLE, [user("a"), bot("b", weight=0.5)], "must be 0 or 1"),
        (SIMPLE, [user("a") | {"images": ["a.png"]}, bot("b")], "only text"),
        (
            SIMPLE.replace("(m.content or '')", "m.content[:20]"),
            [user("a"), bot("long " * 9 + "last")],
            "write an answer",
        ),
        (TOOLS, [user("a"), bot("", tool_calls=[{"name": "tide", "arguments": "{"}])], "tide must be JSON"),
        (TOOLS, [user("a"), bot("", tool_calls=[7])], "a tool call must be"),
        (TOOLS, [user("a"), bot("", tool_calls=[{"name": "tide", "arguments": '{"a": "\\ud800"}'}])], "In the"),
    ],
)
def test_a_faulty_conversation_is_left_out_unless_most_are(template, messages, cause):
    task = chatting.task(template)
    usual, faulty = task.clean(PLAIN), task.clean({"messages": messages})
    [finding] = task.review([usual, faulty], [])
    assert finding.text.startswith("Some conversations are left out. In the conversation that starts 'a'")
    assert cause in finding.text
    assert shown(task, faulty, usual) == [DONE]
    with pytest.raises(UsageError, match=f"most conversations give no sample.*{cause}"):
        list(task.review([usual, faulty, faulty], []))


@pytest.mark.parametrize(
    ("template", "row", "warning", "text"),
    [
        (
            prompting("<think>"),
            {"prompt": "a", "completion": "<b>"},
            "assistant: <think>', but",
            "assistant: «<b><|end|>»",
        ),
        (SIMPLE.replace("<|end|>", "\n"), PLAIN, "so </s> is added", "assistant: «Done\n</s>»"),
    ],
)
def test_what_differs_from_the_template_is_said(template, row, warning, text):
    task = chatting.task(template)
    [finding] = task.review([record := task.clean(row)], [])
    assert warning in finding.text
    assert shown(task, record)[0].endswith(text)


@pytest.mark.parametrize(("long_ones", "share"), [(60, "100%"), (15, "25%")])
def test_the_share_of_answers_that_are_cut_is_shown_before_the_run(long_ones, share):
    rows = [{"prompt": f"Count {n}", "completion": "one more " * 12 * (n < long_ones) + "last"} for n in range(60)]
    task = chatting.task(SIMPLE, seq_length=48)
    [finding] = task.review(list(map(task.clean, rows)), [])
    assert f"seq_length, 48, cuts {share} of the answers" in finding.text


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "seq_length, 2, may be"), ("{{ raise_exception('No users') }}", "refuses .*: No users")],
)
def test_data_that_gives_no_sample_says_why(tmp_path, template, cause):
    rows = ({"prompt": f"{n} " * 2000, "completion": "cat"} for n in range(24))
    with pytest.raises(UsageError, match=cause):
        chatting.samples(tmp_path, template, rows, seq_length=2).first(1)


def counted(task, name, size):
    """The sizes of what a method of the tokenizer is given."""
    sizes, method = [], getattr(task.tokenizer, name)
    setattr(
        task.tokenizer, name, lambda *given, **named: sizes.append(size(*given, **named)) or method(*given, **named)
    )
    return sizes


def test_a_huge_answer_is_not_tokenized_whole():
    task = chatting.task(SIMPLE, seq_length=32)
    sizes = counted(task, "_encode_plus", lambda text, **_: len(text))
    assert shown(task, task.clean({"prompt": "a", "completion": "b" * 30_000_000})) == [
        f"user: a<|end|>assistant: «{'b' * 13}»"
    ]
    assert max(sizes) <= 128 * 32


@pytest.mark.parametrize("template", [SIMPLE, THINKS_LAST])
def test_work_grows_no_faster_than_the_turns(template):
    def rendered(count):
        task = chatting.task(template, seq_length=2**15)
        sizes = counted(task, "apply_chat_template", lambda messages, **_: len(messages))
        messages = [turn for n in range(count) for turn in (user(f"q{n % 5}"), bot(f"a{n % 5}", weight=int(n != 40)))]
        texts = shown(task, task.clean({"system": "Hush", "messages": messages}))
        assert sum(text.count("«") for text in texts) == count - 1
        assert all(text.startswith("system: Hush<|end|>user: q") for text in texts)
        if template == SIMPLE:
            exchanges = [f"user: q{n % 5}<|end|>assistant: «a{n % 5}<|end|>»" for n in range(count)]
            exchanges[40] = exchanges[40].replace("«", "").replace("»", "")
            assert texts == ["system: Hush<|end|>" + "".join(exchanges)]
        return sum(sizes)

    assert rendered(160) < 2.4 * rendered(80)


@pytest.mark.parametrize(
    ("template", "lora_r", "ends"),
    [(CALL_END, 0, ("<|end|>", "<|call|>")), (NO_END, 8, ("<|user|>", "<|result|>"))],
)
def test_the_exported_model_stops_where_it_was_taught_to(tmp_path, template, lora_r, ends):
    tokenizer, asked = chatting.tokenizer(template), {"name": "f", "arguments": {}}
    config = tiny.config("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    rows = [{"messages": [user(f"{n}a"), bot("Done")]} for n in range(20)]
    rows += [{"messages": [user(f"{n}b"), bot(None, tool_calls=[asked])]} for n in range(20)]
    settings = {"lora_r": lora_r, "lora_target_modules": ["lm_head", "v_proj", "up_proj"]} if lora_r else {}
    settings |= {"dataset": tiny.write_rows(tmp_path / "a.jsonl", rows), "learning_rate": 0.01, "seq_length": 32}
    run = Alone(tmp_path, task="instruction", model_name_or_path=base, per_device_train_batch_size=8, **settings)
    folder = run.train(120).export()
    opened = []
    if lora_r:
        stopping = transformers.GenerationConfig.from_pretrained(folder)  # peft would take the base model's
        opened.append(peft.AutoPeftModelForCausalLM.from_pretrained(folder, generation_config=stopping))
        command("merge", folder)
    opened.append(transformers.AutoModelForCausalLM.from_pretrained(f"{folder}-merged" if lora_r else folder))
    for model in opened:
        for question, answer in (("7a", "Done" + ends[0]), ("7b", "f{}" + ends[1])):
            prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
            written = model.generate(**prompt, max_new_tokens=12)[0, prompt.input_ids.shape[1] :]
            assert tokenizer.decode(written) == answer
