"""How a setting is declared and checked."""

import copy
import dataclasses
import enum
import functools
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeVar

from potluck.peer.errors import UsageError

T = TypeVar("T")


class Scope(enum.Enum):
    MACHINE = "each peer's own"
    INHERITED = "the founder's, unless a peer states its own"
    RUN = "the same for everyone"


@dataclass(frozen=True)
class Spec:
    help: str
    scope: Scope = Scope.MACHINE
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    check: Callable[[str], object] | None = None  # raises ValueError; a list's items are checked one by one


def setting(default: T, help: str, scope: Scope = Scope.MACHINE, **limits: Any) -> T:
    metadata = {"spec": Spec(help, scope, **limits)}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


@dataclass(frozen=True)
class Setting:
    """One field of a settings class, with its annotation taken apart."""

    name: str
    default: Any
    spec: Spec
    kind: type
    optional: bool
    many: bool
    choices: tuple[str, ...]
    words: tuple[str, ...]  # that may stand in place of a number
    steps_or_ratio: bool

    @classmethod
    def of(cls, field: dataclasses.Field[Any], annotation: Any) -> Self:
        is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
        kinds: tuple[Any, ...] = typing.get_args(annotation) if is_union else (annotation,)
        named = next((typing.get_args(kind) for kind in kinds if typing.get_origin(kind) is Literal), ())
        many, chosen = (typing.get_origin(kinds[0]) is origin for origin in (list, Literal))
        steps_or_ratio = int in kinds and float in kinds
        if not (callable(field.default_factory) and "spec" in field.metadata):
            raise UsageError(f"{field.name} must be declared with setting(default, help)")
        if not (chosen or kinds[0] in (*_KIND_NAMES, list[str])):
            raise UsageError(f"{field.name} must be a bool, int, float, str, list[str] or Literal, or None")
        return cls(
            field.name,
            field.default_factory(),
            field.metadata["spec"],
            kind=str if many or chosen else float if steps_or_ratio else kinds[0],
            optional=types.NoneType in kinds,
            many=many,
            choices=named if chosen else (),
            words=() if chosen else named,
            steps_or_ratio=steps_or_ratio,
        )

    @property
    def expected(self) -> str:
        return " or ".join([_KIND_NAMES[self.kind], *self.words])

    def checked(self, value: Any) -> Any:
        try:
            if (value is None and self.optional) or value in self.words:
                return value
            if self.many:
                items = value if isinstance(value, list | tuple) else [value]
                value = [self._checked_item(str(item)) for item in items]
            else:
                value = self._checked_item(os.fspath(value) if isinstance(value, os.PathLike) else value)
        except ValueError as error:
            raise UsageError(f"{self.name}: {error}") from None
        return value

    def _checked_item(self, value: Any) -> Any:
        spec = self.spec
        if self.kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, self.kind) or (isinstance(value, bool) and self.kind is not bool):
            raise ValueError(f"expected {self.expected}, got {value!r}")
        if value == "":
            raise ValueError("must not be empty")
        if self.choices and value not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}, got {value!r}")
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"expected a finite number, got {value}")
        if isinstance(value, int | float):
            for words, limit, holds in (
                ("at least", spec.least, spec.least is None or value >= spec.least),
                ("above", spec.above, spec.above is None or value > spec.above),
                ("at most", spec.most, spec.most is None or value <= spec.most),
                ("below", spec.below, spec.below is None or value < spec.below),
            ):
                if not holds:
                    raise ValueError(f"must be {words} {limit}, got {value}")
        if spec.check and isinstance(value, str):
            spec.check(value)
        if self.steps_or_ratio and not 0 < value < 1:
            if value % 1:
                raise ValueError(f"expected a whole number of steps, or a ratio below 1, got {value}")
            return int(value)
        return value


_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(kw_only=True)
class Settings:
    """Checks its fields, and knows which of them the user stated: only those can contradict a run."""

    aliases: ClassVar[Mapping[str, str]] = {}  # other names, in flags and configs, for any setting of the command
    refused: ClassVar[Mapping[str, str]] = {}  # names that users may try, each with what to do instead

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_given"] = frozenset(given)
        return self

    def __post_init__(self) -> None:
        for field in self.declared():
            setattr(self, field.name, field.checked(getattr(self, field.name)))

    @classmethod
    @functools.cache
    def declared(cls) -> tuple[Setting, ...]:
        if any(isinstance(value, dataclasses.Field) for value in vars(cls).values()):
            raise UsageError(f"{cls.__name__} needs @dataclass(kw_only=True)")
        annotations = typing.get_type_hints(cls)
        return tuple(Setting.of(field, annotations[field.name]) for field in dataclasses.fields(cls))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Builds these settings from the keys of `values` that belong to them."""
        return cls(**{field.name: values[field.name] for field in cls.declared() if field.name in values})

    def stated(self) -> dict[str, Any]:
        values = {field.name: (getattr(self, field.name), field.default) for field in self.declared()}
        given = vars(self)["_given"]
        return {name: value for name, (value, default) in values.items() if name in given or value != default}

    def shared(self) -> dict[str, Any]:
        """What a founder with these settings puts in the manifest."""
        return {f.name: getattr(self, f.name) for f in self.declared() if f.spec.scope is not Scope.MACHINE}

    def within(self, run: Mapping[str, Any]) -> Self:
        """These settings, completed by a run's. Refuses by name any that contradict it."""
        values = self.stated()
        for field in self.declared():
            name, scope = field.name, field.spec.scope
            if scope is Scope.MACHINE:
                continue
            if name not in run:  # it was founded before there was such a setting, so it works as by default
                if scope is Scope.RUN and values.get(name) not in (None, field.default):
                    raise contradiction(name, values[name], field.default or "not set")
            elif values.get(name) is None:
                values[name] = run[name]
            elif scope is Scope.RUN and values[name] != run[name]:
                raise contradiction(name, values[name], "not set" if run[name] is None else run[name])
        return self.pick(values)


def contradiction(name: str, mine: object, runs: object) -> UsageError:
    return UsageError(
        f"{name} is {mine} here but {runs} in this run, and is the same for all its peers: "
        "leave it out, or found a new run in another output_dir"
    )
