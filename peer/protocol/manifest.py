"""The founder's signed description of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from potluck.peer.config.arguments import MAX_COUNT, CollaborativeArguments, UpdateArguments
from potluck.peer.config.fields import Settings
from potluck.peer.config.roles import AMENDABLE
from potluck.peer.config.schedule import default_warmup, in_steps
from potluck.peer.errors import UsageError
from potluck.peer.protocol.history import Count, Hash, Step, Text
from potluck.peer.protocol.signing import Key, Signed, digest

PROTOCOL_VERSION = 2
SHARED_DATA, OWN_DATA = "shared by the founder", "each member's own"  # what a manifest's dataset can be
DATA_PREFIX = "data-"  # of the run's files that hold shared data
FROZEN_FILE = "frozen.json"  # among them if each trainer reads the pretrained weights itself

_SHAPES: dict[str, Callable[[float], float]] = {  # from the share of a decay that is done to the share that is left
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "1-sqrt": lambda done: 1 - math.sqrt(done),
}

S = TypeVar("S", bound=Settings)
Values = dict[str, bool | int | float | str | list[str] | None]

FileName = Annotated[str, Meta(pattern=r"^\w[\w.-]{0,99}\Z")]  # never a path


class TensorSpec(Struct, frozen=True, array_like=True):
    name: str
    shape: tuple[Count, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class ModelSpec(Struct, frozen=True):
    parameters: tuple[TensorSpec, ...]  # the trainable ones; a tied one appears once
    buffers: tuple[TensorSpec, ...]
    frozen: Hash


class GroupSpec(Struct, frozen=True):
    parameters: tuple[Count, ...]  # indices into ModelSpec.parameters
    settings: dict[str, Any]


class OptimizerSpec(Struct, frozen=True):
    name: str
    groups: tuple[GroupSpec, ...]
    fused: bool = False  # the founder's is, and an auxiliary peer that rebuilds it then rounds as that does

    @property
    def rate(self) -> float:
        """The first group's learning rate, which stands for all of them."""
        rate = self.groups[0].settings.get("lr") if self.groups else None
        return float(rate) if isinstance(rate, int | float) else 0.0


class FileSpec(Struct, frozen=True):
    size: Count
    hash: Hash


class Amendment(Struct, frozen=True):
    step: Count  # the first that is made with it
    settings: Values


class Rollback(Struct, frozen=True):
    step: Count
    id: Hash
    credit: dict[str, Count]  # for the work that is undone


class Manifest(Struct, frozen=True):
    purpose: ClassVar[str] = "manifest"

    protocol: int  # that it was founded under
    nonce: bytes
    revision: Count
    settings: Values  # as the run was founded
    model: ModelSpec
    optimizer: OptimizerSpec
    files: dict[FileName, FileSpec]  # the model config, the tokenizer and any shared data
    amendments: tuple[Amendment, ...] = ()
    revoked: dict[Text, Count] = {}
    rollbacks: tuple[Rollback, ...] = ()
    sealing_key: bytes = b""  # for what only the founder may read back


def run_id(founder: bytes, nonce: bytes) -> str:
    return digest(founder + nonce)


@dataclass(frozen=True)
class Terms:
    """The settings that can be amended, as they stand at some step."""

    settings: Values
    rules: CollaborativeArguments
    update: UpdateArguments
    lr_scale: float  # over the rate that the optimizer was founded with

    @classmethod
    def of(cls, manifest: Manifest, step: int) -> Self:
        amended: Values = {}
        for amendment in manifest.amendments:
            amended |= amendment.settings if amendment.step <= step else {}
        settings = manifest.settings | amended
        if "total_steps" in amended:
            settings |= _following_warmup(settings, amended)
        update = UpdateArguments().within(settings)
        if update.lr_scheduler_type != "constant" and update.total_steps is None:
            raise UsageError(f"a {update.lr_scheduler_type} schedule needs total_steps")
        scale = 1.0
        if "learning_rate" in amended:
            rate, founded_with = amended["learning_rate"], manifest.optimizer.rate
            if not (isinstance(rate, float) and founded_with > 0 and 0 < (scale := rate / founded_with) < 1e30):
                raise UsageError(f"learning_rate cannot be changed from {founded_with} to {rate}")
        return cls(settings, CollaborativeArguments().within(settings).settled(), update, scale)

    @property
    def target_batch_size(self) -> int:
        return self.rules.target_batch_size


def _following_warmup(settings: Values, amended: Values) -> Values:
    """A warm-up that the founder left unstated, or gave as a ratio, is a share of the amended length."""
    total_steps, ratio = UpdateArguments().within(settings).total_steps, settings.get("warmup_ratio")
    if total_steps and isinstance(ratio, float) and 0 < ratio < 1:
        return {"warmup_steps": in_steps(ratio, total_steps)}
    follows = settings.get("default_warmup") and "warmup_steps" not in amended
    return {"warmup_steps": default_warmup(total_steps)} if total_steps and follows else {}


@dataclass(frozen=True)
class Run:
    """A manifest whose signature and settings have been checked."""

    id: str
    manifest: Manifest
    signed: Signed
    rules: CollaborativeArguments  # as it was founded; the terms have what can be amended
    terms: dict[int, Terms]  # by their first step, the latest first

    @classmethod
    def open(cls, signed: Signed) -> Self:
        manifest = signed.open(Manifest)
        if not 1 <= manifest.protocol <= PROTOCOL_VERSION:
            raise UsageError(f"the run is of protocol {manifest.protocol}: install the Potluck that its founder has")
        rules = CollaborativeArguments().within(manifest.settings).settled()
        steps = sorted({0, *(amendment.step for amendment in manifest.amendments)}, reverse=True)
        terms = {step: Terms.of(manifest, step) for step in steps}
        return cls(run_id(signed.key, manifest.nonce), manifest, signed, rules, terms)

    @property
    def public(self) -> bool:
        return self.manifest.settings.get("public") is True

    @property
    def epoch(self) -> int:
        return len(self.manifest.rollbacks)

    @property
    def stages(self) -> list[Values]:
        """The founding settings, and then each amendment's."""
        return [self.manifest.settings, *(amendment.settings for amendment in self.manifest.amendments)]

    @property
    def total_steps(self) -> int | None:
        """After all its amendments."""
        return self.at(MAX_COUNT).update.total_steps

    @property
    def version(self) -> tuple[int, str]:
        """Of two peers, the one with the lower version fetches the other's manifest, and merges it with its own."""
        return self.manifest.revision, ""

    def merged(self, other: "Run") -> "Run":
        """The run with the changes of both. It is this very object if `other` has nothing new, or is another run."""
        return other if other.amends(self) else self

    def amends(self, other: "Run") -> bool:
        return self.id == other.id and self.manifest.revision > other.manifest.revision

    def revised(self, founder: Key, **changes: Any) -> "Run":
        return Run.open(founder.sign_value(replace(self.manifest, revision=self.manifest.revision + 1, **changes)))

    def accepts(self, head: Step) -> bool:
        """False for a history that a rollback has undone."""
        return head.record.epoch >= self.epoch or head.id == self.manifest.rollbacks[-1].id

    def at(self, step: int) -> Terms:
        return next(terms for first, terms in self.terms.items() if first <= step)

    def ends_by(self, step: int) -> bool:
        end = self.at(step + 1).update.total_steps
        return end is not None and step >= end

    def lr_factor(self, step: int) -> float:
        return lr_factor(self.at(step).update, step) * self.at(step).lr_scale

    def data_changes(self, step: int) -> int:
        return sum("dataset" in each.settings and each.step <= step for each in self.manifest.amendments)

    def has_had(self, name: str, value: object) -> bool:
        stages = [*self.stages, *(terms.settings for terms in self.terms.values())]
        return any(name in stage and stage[name] == value for stage in stages)

    def complete(self, settings: S) -> S:
        """A peer's settings under the founding ones. A value from before or after an amendment contradicts nothing."""
        stated = settings.stated().items()
        kept = {name: value for name, value in stated if not (name in AMENDABLE and self.has_had(name, value))}
        return settings.pick(kept).within(self.manifest.settings)


def lr_factor(update: UpdateArguments, step: int) -> float:
    """The share of the full learning rate with which `step` is made. Neither the first nor the last is wasted on 0."""
    kind, floor, total = update.lr_scheduler_type, update.min_lr_ratio, update.total_steps
    if step <= update.warmup_steps:
        start = floor if kind == "warmup_stable_decay" else 0.0  # as in transformers
        return start + (1 - start) * step / update.warmup_steps
    if kind == "constant" or total is None:
        return 1.0
    shape, decay_begins = kind.removesuffix("_with_min_lr"), update.warmup_steps
    if kind == "warmup_stable_decay":
        shape, decay_begins = update.decay_type, max(total - in_steps(update.num_decay_steps, total), decay_begins)
    done = min(1.0, max(step - 1 - decay_begins, 0) / max(1, total - decay_begins))
    return floor + (1 - floor) * _SHAPES[shape](done)
