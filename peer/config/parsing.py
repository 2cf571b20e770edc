"""From a command line and a YAML file to the values that the user stated."""

import argparse
import difflib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import configargparse
import yaml

from potluck.peer.config.arguments import (
    NEVER,
    AuxiliaryPeerArguments,
    CollaborativeArguments,
    HFTrainerArguments,
    TrainingPeerArguments,
)
from potluck.peer.config.bundled import bundled_config
from potluck.peer.config.command_arguments import LocalArguments
from potluck.peer.config.fields import Scope, Setting, Settings
from potluck.peer.config.schedule import LENGTHS
from potluck.peer.errors import UsageError, one_line

MAX_CONFIG_BYTES = 2**20
# One config serves every command, so a file may hold keys that only another role reads.
ALL_SETTINGS = {
    field.name: field
    for kind in (
        HFTrainerArguments,
        CollaborativeArguments,
        TrainingPeerArguments,
        AuxiliaryPeerArguments,
        LocalArguments,
    )
    for field in kind.declared()
}
REFUSED = {
    "fp16_opt_level": "it belonged to Apex and is gone: use fp16 or bf16 instead",
    "warmup_ratio": "give the ratio as warmup_steps, which takes one below 1",
    **dict.fromkeys(("do_eval", "evaluation_strategy", "eval_strategy"), "a run is evaluated every eval_steps"),
    "save_strategy": "the model is written on leaving, and every save_steps",
    "overwrite_output_dir": "the same command resumes a run: choose another output_dir for a new one",
}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NULL = ("null", "none", "~", "")


def _value(field: Setting, text: str) -> Any:
    word = text.strip().lower()
    if field.optional and word in _NULL and word not in field.choices and (word or field.kind is not str):
        return None
    if word in field.words:
        return word
    try:
        if field.kind is bool:
            return _TRUTH[word]
        if field.kind is int:
            number = Decimal(word)  # so that 1e4 is a whole number too
            if number != number.to_integral_value() or number.adjusted() > 30:
                raise ValueError
            return int(number)
        return float(word) if field.kind is float else text
    except (KeyError, ValueError, ArithmeticError):
        raise UsageError(f"{field.name}: expected {field.expected}, got {text!r}") from None


def _converted(field: Setting, text: str) -> Any:
    try:
        return _value(field, text)
    except UsageError as error:
        raise argparse.ArgumentError(None, str(error)) from None


class UnknownSettingError(UsageError):
    pass


class _FlatYaml(configargparse.ConfigFileParser):  # type: ignore[misc]
    """Hands values on as they were typed, so that a file and a flag are read by the same rules."""

    def __init__(self, path: Path, parser: "Parser", wanted: Iterable[str]) -> None:
        self.path, self.parser = path, parser
        self.wanted = set(wanted)

    def parse(self, stream: IO[str]) -> dict[str, str | list[str]]:
        try:
            root = yaml.compose(stream, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UsageError(f"{self.path}, line {line}: not valid YAML: {error.problem}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise UsageError(f"{self.path} is not valid YAML: {one_line(error)}") from None
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{self.path} must hold lines of the form 'key: value'")
        values: dict[str, str | list[str] | None] = {}
        for key_node, node in root.value if root else []:
            try:
                if not isinstance(key_node, yaml.ScalarNode):  # printed, one of nested aliases could fill any memory
                    raise UsageError("a setting's name must be a word")
                key = self.parser.key_of(key_node.value)
                if key in values:
                    raise UsageError(f"{key} is set twice")
                if key in self.parser.known:
                    values[key] = self._texts(self.parser.known[key], node)
                elif not self.parser.skims:
                    raise self.parser.unknown(key, self.parser.known)
            except UsageError as error:
                raise type(error)(f"{self.path}, line {key_node.start_mark.line + 1}: {error}") from None
        return {key: value for key, value in values.items() if key in self.wanted and value is not None}

    @staticmethod
    def _texts(field: Setting, node: yaml.Node) -> str | list[str] | None:
        nodes = node.value if field.many and isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in nodes):
            raise UsageError(f"{field.name}: expected {'a flat list' if field.many else 'a single value'}")
        texts: list[str] = [item.value for item in nodes]
        if sum(map(len, texts)) > MAX_CONFIG_BYTES:
            raise UsageError(f"{field.name} is over 1 MiB with its aliases written out, the limit for a config")
        if (field.many or field.optional) and texts in ([], [""], ["null"], ["~"]):
            return None if field.many else "null"
        field.checked(texts if field.many else _value(field, texts[0]))
        return texts if field.many else texts[0]


class _Help(argparse.HelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        # Show one spelling of each flag; the epilog tells of the other.
        return " ".join(str(part) for part in (*action.option_strings[:1], action.metavar) if part)


class Parser(configargparse.ArgumentParser):  # type: ignore[misc]
    """The flags of one command, grouped by the class that declares them."""

    def __init__(
        self,
        command: str,
        description: str,
        operand: tuple[str, str] | None,
        groups: Sequence[type[Settings]],
        flags: set[str],
        task: type[HFTrainerArguments] = HFTrainerArguments,
        *,
        skims: bool = False,
    ) -> None:
        """`task` has the settings of the task that is named. One that `skims` passes over those it does not know."""
        super().__init__(
            prog=f"potluck {command}",
            usage=f"potluck {command} {operand[0] + ' ' if operand else ''}[--setting VALUE ...]",
            description=description,
            epilog="--a_b and --a-b are the same flag. [run] marks settings that are the same for all peers of a run.",
            formatter_class=_Help,
            allow_abbrev=False,
            add_config_file_help=False,
        )
        if operand:
            self.add_argument("operand", nargs="?", metavar=operand[0].strip("[]"), help=operand[1])
        self.known = ALL_SETTINGS | {field.name: field for field in task.own()}
        self.skims = skims
        self._aliases = {alias: name for kind in (*groups, task) for alias, name in kind.aliases.items()}
        self._refused = REFUSED | {name: why for kind in (*groups, task) for name, why in kind.refused.items()}
        self.fields: dict[str, Setting] = {}
        for title, fields in [(task.__doc__, task.own()), *((kind.__doc__, kind.declared()) for kind in groups)]:
            group = self.add_argument_group(title)
            for field in fields:
                if field.name in flags and field.name not in self.fields:
                    self._add_flag(group, field)

    def key_of(self, typed: str) -> str:
        key = typed.replace("-", "_")
        return self._aliases.get(key, key)

    def unknown(self, key: str, known: Iterable[str]) -> UsageError:
        if key in self._refused:
            return UsageError(f"{key}: {self._refused[key]}")
        nearest = difflib.get_close_matches(key.lower(), [*known, *self._aliases], n=1, cutoff=0)[0]
        is_typo = difflib.get_close_matches(key.lower(), [nearest], cutoff=0.8)
        hint = ". If it is a task's own, add --task" if "task" in self.fields and not is_typo else ""
        return UnknownSettingError(f"unknown setting {key!r}; the nearest is {nearest}{hint}")

    def _add_flag(self, group: Any, field: Setting) -> None:
        self.fields[field.name] = field
        aliases = [alias for alias, name in self._aliases.items() if name == field.name]
        remarks = [field.spec.help, *(f"(or --{alias})" for alias in aliases)]
        if field.default not in (None, []):
            remarks.append(f"(default: {'never' if field.default == NEVER else ' '.join(as_words(field.default))})")
        if field.spec.scope is Scope.RUN:
            remarks.append("[run]")
        shapes = {bool: "[true|false]", int: "N", float: "X", str: "|".join(field.choices) or "TEXT"}
        group.add_argument(
            *dict.fromkeys(f"--{name.replace('_', dash)}" for name in (field.name, *aliases) for dash in "_-"),
            dest=field.name,
            type=partial(_converted, field),
            default=argparse.SUPPRESS,
            metavar="TEXT ..." if field.many else "|".join([shapes[field.kind], *field.words]),
            help=" ".join(remarks),
            **({"nargs": "+", "action": "extend"} if field.many else {}),
            **({"nargs": "?", "const": True} if field.kind is bool else {}),
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def stated(self, argv: Sequence[str], config: Path | None = None) -> dict[str, Any]:
        """The operand and the checked values in `argv`, laid over those in `config`."""
        text = None
        if config:
            overridden = LENGTHS if self.stated(argv).keys() & set(LENGTHS) else ()  # one length replaces another
            self._config_file_parser = _FlatYaml(config, self, self.fields.keys() - set(overridden))
            text = _read_config(config)
        namespace, extra = self.parse_known_args(list(argv), config_file_contents=text)
        if self.skims and (flags := {word for word in extra if re.fullmatch(r"--\w[\w-]*", word)}):
            for unknown in flags:  # so that its value is not taken for the operand
                self.add_argument(unknown, nargs="?", dest="passed_over")
            return self.stated(argv, config)
        if extra and not self.skims:
            flag = next((word for word in extra if word.startswith("-")), None)
            if flag is None:
                raise UsageError(f"unexpected argument {extra[0]!r}")
            typed = re.sub(r"^-+|=.*", "", flag).replace("-", "_")
            if self.key_of(typed) in self.known.keys() - self.fields.keys():
                raise UsageError(f"--{typed} has no effect on {self.prog}; leave it out")
            raise self.unknown(typed, self.fields)
        values = vars(namespace)
        return {key: self.fields[key].checked(value) if key in self.fields else value for key, value in values.items()}


def find_config(name: str) -> Path:
    path = Path(name).expanduser()
    found = path if path.exists() and not path.is_dir() else bundled_config(name)
    if found is None:
        raise UsageError(f"config file {name} {'is a folder' if path.is_dir() else 'does not exist'}")
    return found


def _read_config(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise UsageError(f"{path} is over 1 MiB, the limit for a config")
    return text


def as_words(value: Any) -> list[str]:
    """A value as it is typed after its flag."""
    if isinstance(value, list):
        return value
    return ["null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)]
