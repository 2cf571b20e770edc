"""What a conversation says, and the ways in which that can be handed to a chat template."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from potluck.peer.data.records import Record
from potluck.peer.tasks.chat_formats import MEDIA, REASONING, decoded, listed, prompted, without_nulls

INSTRUCTING = ("system", "developer")
MARK = re.compile(r"zq\w+?qz")
_READ = {"role", "content", "tool_calls", "function_call", "weight", "train", *REASONING}
_IN_TURN = re.compile(r"[sd]*(u(at+)*a)*u(at+)*a")
_WAYS_TO_REASON = {"</think>": ("apart", "tagged"), "[/THINK]": ("part", "apart", "given")}
_MESSAGES_AS_JSON = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


class Call(NamedTuple):
    name: str
    arguments: Record
    id: str = ""


class Turn(NamedTuple):
    role: str
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    scored: bool = False
    tagged: str = ""  # the reasoning with its tags, if it was given in the content
    others: tuple[tuple[str, Any], ...] = ()  # the message's other keys, which are the template's business

    def pieces(self) -> Iterator[tuple[str, str]]:
        """What it says, each with its name for the user."""
        if self.role != "assistant":
            yield {"user": "a user's turn", "tool": "a tool's result"}.get(self.role, "the system prompt"), self.text
            return
        for call in self.calls:
            texts = (call.name, *call.arguments, *(each for each in call.arguments.values() if isinstance(each, str)))
            yield from (("tool calls" if call is self.calls[0] else "several tool calls at once", t) for t in texts)
        yield "the text beside a tool call" if self.calls else "an answer", self.text
        if self.scored:  # templates rightly forget that of earlier answers
            yield "an answer's reasoning", self.reasoning


class Style(NamedTuple):
    """Templates differ in what they take."""

    reasoning: str  # "apart" in a key of its own, "tagged" in the content, as a "part" of that, or as "given"
    one_system: bool  # whether instructions have the system's role, and those in a row are one message
    quoted: bool  # whether arguments are JSON in a string
    strict: bool  # whether calls have ids of nine characters, and tools have every key
    bare: bool  # whether a call that has no text has no content either
    parts: bool  # whether content is a list of parts


class Chat(NamedTuple):
    """Holds one conversation, with at least one answer to score, and gives it in the styles that templates expect."""

    turns: list[Turn]
    tools: list[Record]
    variables: Record  # for the template

    @classmethod
    def of(cls, record: Record) -> Self:
        """Raises ValueError for what makes no sense."""
        messages, tools = record["messages"], record.get("tools", [])
        cells = [message["content"] for message in messages[-2:]]
        # A lone answer that is a list of messages may be meant as text.
        if len(messages) <= 3 and messages[-1]["role"] == "assistant" and _MESSAGES_AS_JSON.match(cells[0]):
            cells = [decoded(cell, "a list of messages") if _MESSAGES_AS_JSON.match(cell) else cell for cell in cells]
            messages = messages[:-2] + prompted(*cells)  # a table's prompt and completion
        turns = [_turn(message, tools, is_first=not index) for index, message in enumerate(messages)]
        if not any(turn.scored for turn in turns):
            raise ValueError("each of its answers is empty or has the weight 0")
        return cls(turns, tools, record.get("chat_template_kwargs", {}))

    @property
    def answers(self) -> list[int]:
        return [index for index, turn in enumerate(self.turns) if turn.scored]

    @property
    def takes_turns(self) -> bool:
        return bool(_IN_TURN.fullmatch("".join(turn.role[0] for turn in self.turns[: self.answers[-1] + 1])))

    def shape(self) -> "Shape":
        turns = ((t.role, bool(t.text), bool(t.reasoning), len(t.calls), t.scored, bool(t.tagged)) for t in self.turns)
        return Shape(tuple(turns), bool(self.tools))

    def styles(self, template: str, *, parts: bool) -> Iterator[Style]:
        """Those that make a difference to this conversation, the likeliest first."""
        roles = [turn.role for turn in self.turns if turn.role in INSTRUCTING]
        calls, thinks = any(turn.calls for turn in self.turns), any(t.reasoning or t.tagged for t in self.turns)
        lacks_role = "developer" in roles and "developer" not in template

        def either(matters: object) -> tuple[bool, ...]:
            return (False, True) if matters else (False,)

        known = (ways for mark, ways in _WAYS_TO_REASON.items() if mark in template)
        reasoning = next(known, ("apart", "given")) if thinks else ("given",)
        one_system = (True,) if lacks_role else either(roles not in ([], ["system"]))
        ways = (reasoning, one_system, either(calls), either(calls or self.tools), either(calls), (parts,))
        return itertools.starmap(Style, itertools.product(*ways))

    def messages(self, style: Style) -> list[Record | None]:
        """One for each turn. None stands for a turn that has been joined to the one before it."""
        messages: list[Record | None] = []
        waiting: list[tuple[Call, str]] = []  # the calls without a result, and the id that each has here
        numbers = itertools.count(1)
        last = Record()
        for turn in self.turns:
            message = {**dict(turn.others), "role": turn.role, "content": turn.text}
            if turn.role in INSTRUCTING and style.one_system:
                if last.get("role") == "system":
                    last["content"] += f"\n\n{turn.text}"
                    messages.append(None)
                    continue
                message["role"] = "system"
            elif turn.role == "assistant":
                waiting = [(c, c.id if c.id and not style.strict else f"call{next(numbers):05}") for c in turn.calls]
                message |= _reasoning(turn, style)
                message |= {"tool_calls": [_call(*each, style) for each in waiting]} if waiting else {}
                if turn.calls and style.bare and not message["content"]:
                    del message["content"]
            elif turn.role == "tool" and waiting:
                given = str(message.get("tool_call_id"))
                call, own = waiting.pop(next((n for n, (call, _) in enumerate(waiting) if call.id == given), 0))
                message = {"name": call.name} | message | {"tool_call_id": own}
            messages.append(last := message)
        for each in messages if style.parts else ():
            if each and isinstance(each.get("content"), str):
                each["content"] = [{"type": "text", "text": each["content"]}]
        return messages

    def listed_tools(self, style: Style) -> list[Record] | None:
        if not style.strict:
            return self.tools or None
        least = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        return [tool | {"function": least | tool["function"]} for tool in self.tools] or None


class Shape(NamedTuple):
    """All of a conversation but its words."""

    turns: tuple[tuple[str, bool, bool, int, bool, bool], ...]
    has_tools: bool

    def marked(self) -> Chat:
        """With a different mark for each text. Short texts, such as "4", could be found in a rendering by chance."""
        turns = []
        for index, (role, has_text, has_reasoning, count, scored, is_tagged) in enumerate(self.turns):
            text, reasoning = f"zqtext{index}qz" * has_text, f"zqthought{index}qz" * has_reasoning
            calls = tuple(Call("zqtoolqz", {"zqkeyqz": f"zqvalue{index}x{n}qz"}) for n in range(count))
            turns.append(Turn(role, text, reasoning, calls, scored, _tagged(reasoning) * is_tagged))
        properties = {"zqkeyqz": {"type": "string", "description": "A key"}}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": "zqtoolqz", "description": "zqpurposeqz", "parameters": parameters}
        return Chat(turns, [{"type": "function", "function": function}] * self.has_tools, {})


def kind_of(record: Record) -> object:
    """Far cheaper and coarser than a shape: which kinds of message follow which."""
    kinds = [
        (m["role"], bool(m["content"]), "</think>" in m["content"], *(_key(*item) for item in m.items() if item[1]))
        if len(m) > 2
        else (m["role"], bool(m["content"]), "</think>" in m["content"])
        for m in record["messages"]
    ]
    return frozenset(itertools.pairwise([None, *kinds])), "tools" in record


def _key(name: str, value: Any) -> object:
    return (name, isinstance(value, list) and len(value) > 1) if name in _READ or name in MEDIA else None


def _turn(message: Record, tools: list[Record], *, is_first: bool) -> Turn:
    role, text = message["role"], message["content"]
    if media := next((name for name in MEDIA if message.get(name)), None):
        raise ValueError(f"a message has {media}, but only text is trained on")
    others = tuple(item for item in message.items() if item[0] not in _READ)
    if role != "assistant":
        return Turn(role, text, others=others)
    reasoning = next((message[name] for name in REASONING if message.get(name)), "")
    tagged = ""
    if not isinstance(reasoning, str):
        raise ValueError("an answer's reasoning must be text")
    thought, closed, rest = text.partition("</think>")
    if closed and not reasoning and "<think>" not in (inner := thought.lstrip().removeprefix("<think>")):
        reasoning, tagged, text = inner.strip(), text[: len(text) - len(rest.lstrip())], rest.lstrip()
    given = listed(message.get("tool_calls") or message.get("function_call"), "tool_calls")
    calls = tuple(_read_call(call, tools) for call in given)
    weight = str(message.get("weight", message.get("train", 1))).casefold()
    if weight not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise ValueError(f"an answer has the weight {weight[:20]}, which must be 0 or 1")
    scored = weight[0] in "1t" and not is_first and bool(text.strip() or reasoning or calls)
    return Turn(role, text, reasoning, calls, scored, tagged, others)


def _read_call(given: Any, tools: list[Record]) -> Call:
    call = decoded(given, "a tool call")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
        raise ValueError(
            'a tool call must be such as {"type": "function", "function": {"name": ..., "arguments": ...}}'
        )
    arguments = function.get("arguments") or function.get("parameters") or function.get("args") or {}
    if isinstance(arguments, dict):
        required = _required(name, tools)
        arguments = {key: without_nulls(it) for key, it in arguments.items() if it is not None or key in required}
    for _ in range(2):  # some exports have encoded them twice
        arguments = decoded(arguments, f"the arguments of a call of {name}")
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call of {name} must be an object")
    return Call(name, arguments, str(call.get("id") or ""))


def _required(name: str, tools: list[Record]) -> list[str]:
    schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    return required if isinstance(schema, dict) and isinstance(required := schema.get("required"), list) else []


def _tagged(reasoning: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n"


def _reasoning(turn: Turn, style: Style) -> Record:
    if turn.reasoning and style.reasoning == "part":
        return {"content": [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.text}]}
    if turn.tagged and style.reasoning != "apart":
        return {"content": turn.tagged + turn.text}
    if turn.reasoning and style.reasoning == "tagged":
        return {"content": _tagged(turn.reasoning) + turn.text}
    return dict.fromkeys(REASONING, turn.reasoning) if turn.reasoning else {}


def _call(call: Call, own_id: str, style: Style) -> Record:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if style.quoted else call.arguments
    return {"id": own_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
