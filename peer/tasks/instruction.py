"""Instruction tuning: a conversation in the model's chat template, with only the answers scored."""

import bisect
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from potluck.peer.data.records import Record
from potluck.peer.errors import UsageError, one_line
from potluck.peer.tasks import chat_formats
from potluck.peer.tasks.base import IGNORED, Finding, Random, Sample, clipped
from potluck.peer.tasks.chat_template import ChatTemplate, Text, UnsuitedError
from potluck.peer.tasks.chats import Chat, kind_of
from potluck.peer.tasks.next_token import NextToken

_PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_GREETING = re.compile(r"\W*(hi|hello|hey)?( there)?\W*", re.IGNORECASE)
_MOST_KINDS = 1000
_USUAL_CHARACTERS_IN_A_TOKEN = 8  # or fewer
_UNSURE_TOKENS = 32  # at the end of a text that has been cut
_OTHER = "pass --tokenizer_path with a copy of the tokenizer that has another chat_template.jinja"


class _Made(NamedTuple):
    """Of one record."""

    samples: list[Sample]
    answers: int
    whole: int  # of those, how many end within seq_length
    unmet: str  # as a text's


class Instruction(NextToken):
    """Trains a model on conversations in its own chat template. Only the answers are scored."""

    name = "instruction"
    columns, other_columns = chat_formats.LAYOUTS[0], chat_formats.LAYOUTS[1:]
    optional_columns = chat_formats.OPTIONAL

    @classmethod
    def clean(cls, record: Record) -> Record:
        return chat_formats.read(record)

    @classmethod
    def split_by(cls, record: Record) -> str | None:
        return f"conversation {record['conversation_id']}" if "conversation_id" in record else None

    @classmethod
    def openings_of(cls, record: Record) -> Iterator[str]:
        """What comes before the first answer that is no greeting's, and then up to each later answer."""
        digest = hashlib.sha256()
        has_asked, has_begun = False, False
        for message in record["messages"]:
            role, text = message["role"], message["content"].strip()
            if role == "assistant" and has_asked and not has_begun:
                has_begun = True
                yield digest.hexdigest()
            has_asked = has_asked or (role == "user" and not _is_greeting(text))
            digest.update(msgspec.json.encode([role, text, message.get("tool_calls") or None], order="sorted"))
            if role == "assistant" and has_begun:
                yield digest.hexdigest()

    @classmethod
    def prepare_tokenizer(cls, tokenizer: Any) -> None:
        if not (tokenizer.chat_template or tokenizer.eos_token):
            raise UsageError("instruction needs a tokenizer with a chat template or an end-of-text token")
        given = tokenizer.chat_template or _PLAIN_TEMPLATE
        tokenizer.chat_template = _one_template(given) if isinstance(given, dict) else given

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def stop_tokens(self) -> list[int]:
        return list(self.tokenizer.convert_tokens_to_ids(self._template.stops))

    def review(self, drawn: list[Record], every: Iterable[Record]) -> Iterator[Finding]:
        faults, unmet, answers, whole = list[str](), "", 0, 0
        for record in drawn:
            if made := self._tried(record, faults):
                answers, whole, unmet = answers + made.answers, whole + made.whole, unmet or made.unmet
        if len(faults) > len(drawn) / 2:
            raise UsageError(f"dataset: most conversations give no sample. {faults[0]}: change the data, or {_OTHER}")
        kinds: set[object] = set()
        for record in every:
            if len(kinds) < _MOST_KINDS and (kind := kind_of(record)) not in kinds:
                kinds.add(kind)
                self._tried(record, faults)
        if faults:
            yield Finding(f"Some conversations are left out. {faults[0]}")
        if whole < answers:
            yield Finding(
                f"seq_length, {self.args.seq_length}, cuts {1 - whole / answers:.0%} of the answers ({answers - whole} "
                f"of {answers} drawn), so their ends are not learnt: raise it to train on them whole"
            )
        if unmet:
            yield Finding(
                f"The chat template's generation prompt ends with {unmet!r}, but it starts these answers otherwise: "
                "prompt the model as --show_batches shows, which enable_thinking=True or False may do"
            )
        if (ending := self._template.answer_end).is_foreign:
            yield Finding(f"The chat template ends answers with no special token, so {ending.token} is added to each")

    def _tried(self, record: Record, faults: list[str]) -> _Made | None:
        which = f"the conversation that starts {_opening(record)[:40]!r}"
        try:
            return self._made(record)
        except UnsuitedError as error:
            raise UsageError(f"dataset: {error}, as in {which}: change the data, or {_OTHER}") from None
        except Exception as error:  # noqa: BLE001 - as in `samples`
            faults.append(f"In {which}, {one_line(error)}")
            return None

    def samples(self, records: list[Record], random: Random) -> Iterator[Sample]:
        for record in records:
            try:
                yield from self._made(record).samples
            except Exception as error:  # noqa: BLE001 - whatever one record holds, it must not end the run
                if len(self.complaints) < _MOST_KINDS:
                    remedy = f": change the data, or {_OTHER}" if isinstance(error, UnsuitedError) else ""
                    self.complaints.add(one_line(error) + remedy)

    def _made(self, record: Record) -> _Made:
        chat = Chat.of(record)
        space = self.args.seq_length
        answers = chat.answers
        for index, turn in enumerate(chat.turns):
            if space < 0 and index > answers[0]:  # the rest starts past seq_length
                chat = chat._replace(turns=chat.turns[:index])
                break
            space -= 1 + len(clipped(turn.text, self.args.seq_length).split()) // 2  # fewer than its tokens
        texts = self._template.texts(chat, lenient=self.is_released)
        encoded, unmet = list(self._encoded(texts)), max(text.unmet for text in texts)
        return _Made([sample for sample, _ in encoded], len(answers), sum(whole for _, whole in encoded), unmet)

    def _encoded(self, texts: list[Text]) -> Iterator[tuple[Sample, int]]:
        """Each sample, with the number of answers that end in it."""
        most = self.args.seq_length
        for text, answers, _ in texts:
            tokens, ends = self._first_tokens(text)
            ids, labels, done, ended = [], [], 0, 0
            for start, stop in answers:
                if (first := bisect.bisect_right(ends, start)) == len(tokens):
                    break
                last = min(bisect.bisect_left(ends, stop) + 1, len(tokens))
                prompt, answer = text[ends[first - 1] if first else 0 : start], text[start : ends[first]]
                before, after = self._parted(tokens[first], prompt, answer)
                prompt_ids, answer_ids = tokens[done:first] + before, after + tokens[first + 1 : last]
                ids += prompt_ids + answer_ids
                labels += [IGNORED] * len(prompt_ids) + answer_ids
                done, ended = last, ended + (ends[last - 1] >= stop and len(ids) <= most)
            if not (scored := np.array(labels[:most], np.int32))[1:].max(initial=IGNORED) > IGNORED:
                return  # later answers start later still
            yield {"input_ids": np.array(ids[:most], np.int32), "labels": scored}, ended

    def _first_tokens(self, text: str) -> tuple[list[int], list[int]]:
        """Up to seq_length, and where each ends."""
        most = self.args.seq_length
        for start in (text[: _USUAL_CHARACTERS_IN_A_TOKEN * most], clipped(text, most)):
            encoded = self.tokenizer(start, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            if len(start) == len(text) or len(encoded.input_ids) > most + _UNSURE_TOKENS:
                break
        return encoded.input_ids[:most], [end for _, end in encoded.offset_mapping[:most]]

    def _parted(self, token: int, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """An answer's first token may begin in the prompt, as " Yes" does, but a model is prompted with the space."""
        if not prompt:
            return [], [token]
        lead = self._template.stops[0]  # at the start of a text, some tokenizers add a space
        [anchor, *before], [_, *after] = self.tokenizer(
            [lead + prompt, lead + answer], add_special_tokens=False
        ).input_ids
        if self.tokenizer.decode([anchor, *before, *after]) == self.tokenizer.decode([anchor, token]):
            return before, after
        return ([], [token]) if answer.strip() else ([token], [])


def _is_greeting(text: str) -> bool:
    """Unrelated conversations share those."""
    return len(text) <= 16 and bool(_GREETING.fullmatch(text))


def _opening(record: Record) -> str:
    """The first thing that the user says, after any greeting."""
    said = [message["content"] for message in record["messages"] if message["role"] == "user"]
    return str(next((text for text in said if not _is_greeting(text)), "".join(said))).strip()


def _one_template(named: dict[str, str]) -> str:
    """Peers share one template, so it makes the choice between these that transformers would."""
    if "default" not in named:
        raise UsageError(f"the tokenizer has the chat templates {', '.join(named)}, but no default: {_OTHER}")
    if "tool_use" not in named:
        return named["default"]
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools is not none %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}"
