"""Conversations in a tokenizer's chat template: where each answer starts and ends, and whether anything was lost."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from potluck.peer.data.records import Record
from potluck.peer.errors import one_line
from potluck.peer.tasks.chats import INSTRUCTING, MARK, Chat, Shape, Style

Span = tuple[int, int]
Render = Callable[..., str]
_BLOCK = 16  # answers. Each is rendered after one or two blocks of those before it, so that time is linear
_SHAPES_KEPT = 4096
_COMPARED = 1000  # characters at each end of a text that a template has changed
_CLOSING = re.compile(r"(</[^<>]+>|<\w+\|>|<\|END_\w+\|>)\s*$")
_DAY = datetime(2025, 1, 15, 12, tzinfo=UTC)
# Every peer must render the same text on every day, and transformers passes no function to a template.
_FIXED_CLOCK = "{%% macro strftime_now(format) %%}{{ format%s }}{%% endmacro %%}\n" % "".join(  # noqa: UP031
    f".replace('%{code}', '{_DAY.strftime(f'%{code}')}')" for code in (*"aAbBcdDeFHIjmMpRSTxXyYzZ", "-d", "-m")
)
_USER, _RESULT = ("user", True, False, 0, False, False), ("tool", True, False, 0, False, False)
_ANSWER, _CALL = ("assistant", True, False, 0, True, False), ("assistant", False, False, 1, True, False)
_TWO_CALLS = ("assistant", False, False, 2, True, False)


class UnwrittenError(ValueError):
    """The template does not write this conversation rightly."""


class RefusedError(UnwrittenError):
    """It raises an error."""


class UnsuitedError(UnwrittenError):
    """It would not write any conversation of this shape."""


class Ending(NamedTuple):
    token: str
    lacking: str = ""  # the text up to and with the token, if the template does not write it after the last answer
    is_foreign: bool = False  # whether the template does not write it at all


class Text(NamedTuple):
    text: str
    answers: list[Span]  # each with the token that ends it
    unmet: str = ""  # the end of the generation prompt, if an answer is not written after that


def _common(*texts: str) -> str:
    if texts[1].startswith(texts[0]):
        return texts[0]
    return os.path.commonprefix(texts)  # noqa: RUF071 - these are no paths


class ChatTemplate:
    """Writes conversations in a tokenizer's chat template, and finds where each answer starts and ends.

    It refuses a conversation of which the template would lose a piece. Once it is made it encodes nothing, so threads
    can share it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = tokenizer.chat_template
        self._fixed = _FIXED_CLOCK * ("strftime_now" in self._source) + self._source
        self._fault_in = functools.lru_cache(_SHAPES_KEPT)(self._try_marked)
        self._parts, needs_tools, header = self._basics()
        eos = tokenizer.eos_token or ""
        self._opener = self._added_tokens(header)[-1:]
        self._header = header[header.rindex(self._opener[0]) :] if self._opener else header
        usual = self._ending(Shape((_USER, _ANSWER, _USER), needs_tools), None)
        self.answer_end = usual or Ending(eos, eos, is_foreign=True)
        calling = (Shape((_USER, turn, _RESULT), has_tools=True) for turn in (_CALL, _TWO_CALLS))
        one, two = (self._ending(shape, self.answer_end) for shape in calling)
        self.call_end = one if one and two in (one, None) else self.answer_end  # else it ends a call, and not the turn
        self.stops = [token for token in dict.fromkeys((self.answer_end.token, self.call_end.token)) if token]

    def texts(self, chat: Chat, *, lenient: bool = False) -> list[Text]:
        """Usually one. A template that rewrites the earlier turns gives one for each answer.

        If it is `lenient`, what the template leaves out is no fault.
        """
        turns = [turn._replace(text=self._unended(turn.text)) if turn.scored else turn for turn in chat.turns]
        chat = chat._replace(turns=turns)
        shape = chat.shape()
        unsuited, unwritten = [], []
        for style in chat.styles(self._source, parts=self._parts):
            if fault := self._fault_in(shape, style):
                unsuited.append(fault)
                continue
            try:
                return self._texts(chat, style)
            except UnwrittenError as error:
                unwritten.append(str(error))
        for style in chat.styles(self._source, parts=self._parts) if lenient else ():
            with contextlib.suppress(UnwrittenError):
                return self._texts(chat, style, checks=False)
        if unwritten:
            raise UnwrittenError(unwritten[0])
        is_refused, cause = min(unsuited, key=lambda fault: fault[0])  # what is lost says more than Jinja's errors
        raise (UnwrittenError if is_refused and not chat.takes_turns else UnsuitedError)(cause)

    def _unended(self, answer: str) -> str:
        """Data that was made for another trainer may end each answer itself."""
        for token in (self.answer_end.token, self._tokenizer.eos_token):
            if token and answer.rstrip().endswith(token):
                return answer.rstrip().removesuffix(token)
        return answer

    def _try_marked(self, shape: Shape, style: Style) -> tuple[bool, str] | None:
        try:
            self._texts(shape.marked(), style, is_marked=True)
        except UnwrittenError as error:
            return isinstance(error, RefusedError), str(error)
        return None

    def _renderer(self, chat: Chat, style: Style) -> Render:
        messages, tools = chat.messages(style), chat.listed_tools(style)

        def render(turns: Iterable[int], *, asking: bool = False) -> str:
            some = [message for index in turns if (message := messages[index])]
            options = {"chat_template": self._fixed, "tokenize": False, "add_generation_prompt": asking}
            try:
                return str(self._tokenizer.apply_chat_template(some, tools=tools, **options, **chat.variables))
            except Exception as error:  # a template is a program, and can raise anything
                raise RefusedError(f"the chat template refuses a conversation: {one_line(error)}") from error

        return render

    def _basics(self) -> tuple[bool, bool, str]:
        """Whether it needs content in parts, whether it needs tools, and what it puts between question and answer."""
        for parts, has_tools in itertools.product((False, True), repeat=2):
            with contextlib.suppress(RefusedError):
                chat = Shape((_USER, _ANSWER), has_tools).marked()
                render = self._renderer(chat, next(chat.styles(self._source, parts=parts)))
                question, answer = (turn.text for turn in chat.turns)
                between, found, _ = render(range(2)).partition(question)[2].partition(answer)
                if found:
                    asked = render(range(1), asking=True).partition(question)[2]
                    return parts, has_tools, _whole_marks(_common(asked, between), asked)
        return False, False, ""

    def _ending(self, shape: Shape, usual: Ending | None) -> Ending | None:
        """Found from what follows an answer, at the end of a conversation and before the next turn."""
        chat = shape.marked()
        mark, next_mark = (max(text for _, text in turn.pieces()) for turn in chat.turns[1:])  # the last in each
        for style in chat.styles(self._source, parts=self._parts):
            with contextlib.suppress(RefusedError):
                render = self._renderer(chat, style)
                _, found, last = render(range(2)).rpartition(mark)
                if found:
                    between = render(range(3), asking=True).rpartition(mark)[2].partition(next_mark)[0]
                    return self._ending_in(last, between, usual)
        return None

    def _ending_in(self, last: str, between: str, usual: Ending | None) -> Ending | None:
        shared, eos = _common(last, between), self._tokenizer.eos_token
        if usual and not usual.lacking and usual.token in last:
            return usual
        if eos and eos in shared:
            return Ending(eos)
        if (tokens := self._added_tokens(last)) and not (usual and usual.lacking):
            if tokens[-1:] == self._opener:  # it always goes on with the generation prompt
                return Ending(tokens[0])
            return Ending(next((t for t in reversed(tokens) if t != eos), eos))  # Phi's eos closes a whole conversation
        following = between.removeprefix(shared)  # the next speaker's mark ends the answer
        return next((Ending(t, "".join(following.partition(t)[:2])) for t in self._added_tokens(following)), None)

    def _added_tokens(self, text: str) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        tokens = [added[n].content for n in self._tokenizer.encode(text, add_special_tokens=False) if n in added]
        return [token for token in tokens if token.strip() and token in text]

    def _texts(self, chat: Chat, style: Style, *, is_marked: bool = False, checks: bool = True) -> list[Text]:
        render = self._renderer(chat, style)
        answers = chat.answers
        texts = list[Text]()
        instructions = [index for index, turn in enumerate(chat.turns[: answers[0]]) if turn.role in INSTRUCTING]
        for number, (index, before) in enumerate(zip(answers, _contexts(chat, instructions), strict=True)):
            text, [(start, _)], unmet = new = self._answered(chat, render, before, index)
            since = range(answers[number - 1] + 1 if number else 0, index)
            if checks:
                _check_answer(chat.turns[index].pieces(), text, start, is_marked=is_marked)
                _check(_prompt_pieces(chat, {*instructions, *since}), text[:start])
            if texts and text.startswith(texts[-1].text) and start >= len(texts[-1].text):
                texts[-1] = Text(text, texts[-1].answers + new.answers, texts[-1].unmet or unmet)
            else:
                texts.append(new)
        if len(answers) > 2 * _BLOCK:
            return _joined(texts, self._answered(chat, render, range(answers[-1]), answers[-1]).text)
        return texts

    def _answered(self, chat: Chat, render: Render, before: Iterable[int], index: int) -> Text:
        """The prompt that the model would be given for an answer, and that answer."""
        asked, text = render(before, asking=True), render([*before, index])
        start, header = len(_common(asked, text)), self._header
        if header and start < (ours := asked.rfind(header)) and start <= (theirs := text.rfind(header)):
            text = asked[:ours] + text[theirs:]  # Mistral's has a system prompt only while it is asking
            start = len(_common(asked, text))
        start = len(_whole_marks(asked[:start], asked))
        ending = self.call_end if chat.turns[index].calls else self.answer_end
        text += ending.lacking
        if not ending.token or (stop := text.rfind(ending.token, start)) < 0:
            raise UnwrittenError("the chat template ends an answer with no token that generation could stop at")
        if early := next((token for token in self.stops if text.find(token, start, stop) >= 0), None):
            raise UnwrittenError(f"{early}, at which generation stops, would be taught in the middle of an answer")
        answer = text[start : stop + len(ending.token)]
        closing = _CLOSING.search(asked, start)
        if closing and closing[1] not in answer and not chat.turns[index].reasoning:
            start = len(asked)  # Gemma 4's prompts end with an empty thought, which its answers lack
        return Text(asked[:start] + answer, [(start, start + len(answer))], asked[-40:] if asked[start:] else "")


def _whole_marks(start: str, asked: str) -> str:
    """Of the `start` that a prompt shares with another text. <think> and </think> share no token, but a character."""
    if len(start) == len(asked):
        return start
    return start[: max(start.rfind(end) for end in " \n>]:") + 1]


def _contexts(chat: Chat, instructions: list[int]) -> Iterator[list[int]]:
    """For each answer, the turns to render before it."""
    answers = chat.answers
    opening, first = list[int](), 0
    for number, index in enumerate(answers):
        if number > _BLOCK and not number % _BLOCK:
            passed, first = range(first, answers[number - _BLOCK]), answers[number - _BLOCK]
            questions = [each for each in (*opening, *passed) if chat.turns[each].role == "user"]
            opening = instructions + questions[-1:]
        yield [*opening, *range(first, index)]


def _joined(texts: list[Text], whole: str) -> list[Text]:
    """Gives the answers of a long conversation their whole context back, if the template leaves them as they were."""
    if not whole.startswith(texts[0].text):
        return texts
    spans = list(texts[0].answers)
    for text, answers, _ in texts[1:]:
        start = max(answers[0][0] - 16, 0)  # with the end of its header
        if (at := whole.find(text[start:], max(spans[-1][1] - 16, 0))) < 0:
            return texts
        spans += [(first + at - start, last + at - start) for first, last in answers]
    return [Text(whole, spans, texts[0].unmet)]


def _prompt_pieces(chat: Chat, turns: set[int]) -> Iterator[tuple[str, str]]:
    for index in sorted(turns):
        yield from chat.turns[index].pieces()
    for tool in chat.tools:
        function: Record = tool["function"]
        yield from (("the list of tools", str(function.get(key) or "")) for key in ("name", "description"))


def _check(pieces: Iterable[tuple[str, str]], text: str, fault: str = "cannot write {}") -> None:
    """Templates trim, escape and take out switches such as /no_think, so a piece need only have kept its words."""
    for name, piece in pieces:
        if piece.strip() in text:
            continue
        words = set(re.findall(r"\w+", f"{piece[:_COMPARED]} {piece[-_COMPARED:]}"))
        if not all(word in text or json.dumps(word)[1:-1] in text for word in words):
            raise UnwrittenError(f"the chat template {fault.format(name)}")


def _check_answer(given: Iterable[tuple[str, str]], text: str, start: int, *, is_marked: bool) -> None:
    pieces, scored = list(given), text[start:]
    _check(pieces, text)
    _check(pieces, scored, "writes {} before its generation prompt ends")
    if is_marked and set(MARK.findall(scored)) - {piece for _, piece in pieces}:
        raise UnwrittenError("the chat template moves other turns when an answer is added, so they would be scored")
    if is_marked and re.search(r"""(\{'|\\")zqkeyqz""", scored):
        raise RefusedError("the chat template does not write a call's arguments as JSON exactly once")
