"""The founder's signed description of a run, and how the manifests of its copies merge.

A founder that is restored from a backup, or cut off, signs without having seen all that it has signed before. So a
run's changes form a join-semilattice, as in a state-based CRDT, and any peer merges them without the founder's key:

- Amendments and rollbacks are united, and sorted by `order`. That is the time of signing, or just after the last
  change that the signer had seen if its clock is behind that. Where they disagree, the later one wins.
- For each name, the later revocation holds.
- Files are united.

A merged run carries the signed manifests that it needs, each of which holds something that the others lack. So there
are never more of them than the founder has signed apart, and its next signature folds them into one.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self, TypeVar

from msgspec import Meta, Struct, json
from msgspec.structs import replace

from potluck.peer.config.arguments import MAX_COUNT, CollaborativeArguments, UpdateArguments
from potluck.peer.config.fields import Settings
from potluck.peer.config.roles import AMENDABLE
from potluck.peer.config.schedule import Extent, default_warmup, kept_warmup, length_of
from potluck.peer.errors import DamagedError, UsageError
from potluck.peer.protocol.history import Count, Hash, History, Record, Step, Text
from potluck.peer.protocol.learning_rate import check_has_end, lr_factor
from potluck.peer.protocol.signing import Key, Signed, digest

PROTOCOL_VERSION = 2
SHARED_DATA, OWN_DATA = "shared by the founder", "each member's own"  # what a manifest's dataset can be
DATA_PREFIX = "data-"  # of the run's files that hold shared data
FROZEN_FILE = "frozen.json"  # among them if each trainer reads the pretrained weights itself

_LAST_STEP_STRETCH = 1.5

S = TypeVar("S", bound=Settings)
Values = dict[str, bool | int | float | str | list[str] | None]
Version = tuple[Count, Text]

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


class Amendment(Struct, frozen=True, omit_defaults=True):
    step: Count  # the first that is made with it
    settings: Values
    lengthens: bool = False  # its length is a minimum, since the signer may not know of a higher one
    order: Count = 0

    @property
    def identity(self) -> tuple[int, str]:
        return self.order, json.encode(self, order="sorted").decode()


class Undone(Struct, frozen=True):
    """The branch that a rollback leaves."""

    ids: dict[Count, Text]  # how those of some of its steps begin, from the first that the checkpoint lacks
    credit: dict[str, Count]  # at its head


class Rollback(Struct, frozen=True, omit_defaults=True):
    step: Count
    id: Hash
    credit: dict[str, Count]  # for all the work that is not in the checkpoint; in 0.1.0, for what this one undid
    undone: Undone | None = None  # 0.1.0 names none
    order: Count = 0  # the epoch that it begins

    @property
    def identity(self) -> tuple[int, str]:
        return self.order, self.id


C = TypeVar("C", Amendment, Rollback)


class Manifest(Struct, frozen=True):
    """All that defines a run, and the founder's changes to it. Only the founder's key can sign one."""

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
    sealing_key: bytes = b""  # encrypts what only the founder may read back

    @property
    def changes(self) -> set[tuple[int, str]]:
        return {each.identity for each in self.amendments} | {each.identity for each in self.rollbacks}

    @property
    def shared_data(self) -> dict[str, Amendment]:
        """The last amendment that has sent files, by how their names begin."""
        sent = (each for each in self.amendments if each.settings.get("dataset") == SHARED_DATA)
        return {_data_prefix(each.settings): each for each in sent}

    def includes(self, other: "Manifest") -> bool:
        revoked = all(self.revoked.get(name, -1) >= until for name, until in other.revoked.items())
        return revoked and self.revision >= other.revision and self.changes >= other.changes

    def ordered(self, now: int = 0) -> "Manifest":
        """Gives an order to the changes that have none. Those of 0.1.0 get their places in their lists."""
        return replace(self, amendments=_ordered(self.amendments, now), rollbacks=_ordered(self.rollbacks, now))


def _data_prefix(settings: Values) -> str:
    return f"{DATA_PREFIX}{settings.get('data_revision')}-"


def _ordered(changes: Iterable[C], now: int) -> tuple[C, ...]:
    found: list[C] = []
    for change in changes:
        found.append(replace(change, order=change.order or max(now, found[-1].order + 1 if found else 1)))
    return tuple(found)


def _united(lists: Iterable[tuple[C, ...]]) -> tuple[C, ...]:
    found = {change.identity: change for changes in lists for change in changes}
    return tuple(found[identity] for identity in sorted(found))


def _joined(manifests: Sequence[Manifest]) -> Manifest:
    manifests = sorted(manifests, key=lambda each: each.revision)
    joined = replace(
        manifests[-1],
        amendments=_united(each.amendments for each in manifests),
        rollbacks=_united(each.rollbacks for each in manifests),
        revoked=dict(sorted(pair for each in manifests for pair in each.revoked.items())),
    )
    files: dict[str, FileSpec] = {}
    for each in manifests:
        # Two copies of 0.1.0 gave the same names to different data. The later amendment has them.
        taken = tuple(prefix for prefix, sender in each.shared_data.items() if joined.shared_data[prefix] != sender)
        files |= {name: spec for name, spec in each.files.items() if not name.startswith(taken)}
    return replace(joined, files=files)


def run_id(founder: bytes, nonce: bytes) -> str:
    return digest(founder + nonce)


@dataclass(frozen=True)
class Terms:
    """The settings that can be amended, as they stand at some step."""

    settings: Values
    rules: CollaborativeArguments
    update: UpdateArguments
    length: Extent | None
    warmup: Extent
    lr_scale: float  # over the rate that the optimizer was founded with

    @classmethod
    def of(cls, manifest: Manifest, step: int) -> Self:
        amended: Values = {}
        for amendment in manifest.amendments:
            if amendment.step <= step and not (amendment.lengthens and _is_as_long(amended, amendment.settings)):
                amended |= amendment.settings
        settings = manifest.settings | amended
        if settings.get("dataset") == SHARED_DATA and (sender := manifest.shared_data.get(_data_prefix(settings))):
            settings["data_digest"] = sender.settings.get("data_digest")
        if amended.keys() & {"total_steps", "total_samples"}:
            settings |= _following_warmup(settings, amended)
        update = UpdateArguments().within(settings)
        if not amended:  # two sound amendments may merge into a decay without an end, which leaves the rate constant
            check_has_end(update)
        scale = 1.0
        if "learning_rate" in amended:
            rate, founded_with = amended["learning_rate"], manifest.optimizer.rate
            if not (isinstance(rate, float) and founded_with > 0 and 0 < (scale := rate / founded_with) < 1e30):
                raise UsageError(f"learning_rate cannot be changed from {founded_with} to {rate}")
        rules = CollaborativeArguments().within(settings).resolved()
        length = length_of(update.total_steps, update.total_samples)
        return cls(settings, rules, update, length, Extent.of(update.warmup_steps, length), scale)

    def last_step(self, history: History) -> int | None:
        """For a length in samples it is an estimate, which lies ahead until the run is complete."""
        if not (self.length and self.length.unit == "samples"):
            return self.update.total_steps
        head = history.head.record
        return head.step + max(-((head.total_samples - self.length.count) // head.next_samples), 0)


def _is_as_long(settings: Values, other: Values) -> bool:
    name = "total_samples" if "total_samples" in other else "total_steps"
    ours, theirs = settings.get(name), other.get(name)
    return isinstance(ours, int) and isinstance(theirs, int) and ours >= theirs


def _following_warmup(settings: Values, amended: Values) -> Values:
    """A warm-up that the founder left unstated, or gave as a ratio, is a share of the amended length."""
    update, ratio = UpdateArguments().within(settings), settings.get("warmup_ratio")
    length = length_of(update.total_steps, update.total_samples)
    if length and isinstance(ratio, float) and 0 < ratio < 1:
        return {"warmup_steps": kept_warmup(ratio, length)}
    follows = settings.get("default_warmup") and "warmup_steps" not in amended
    return {"warmup_steps": default_warmup(length)} if length and follows else {}


@dataclass(frozen=True)
class Run:
    """A run is the merge of one or more manifests, whose signatures and settings have been checked.

    Merging is commutative, associative and idempotent, and loses none of the founder's changes.
    """

    id: str
    manifest: Manifest
    signed: Signed  # from which `open` gives this run again
    rules: CollaborativeArguments  # as it was founded; the terms have what can be amended
    terms: dict[int, Terms]  # by their first step, the latest first

    @classmethod
    def open(cls, signed: Signed) -> Self:
        parts = {part: part.open(Manifest).ordered() for part in sorted(signed.apart(), key=lambda part: part.payload)}
        if len({each.nonce for each in parts.values()}) > 1:
            raise DamagedError("a manifest comes with one of another run")
        for part in list(parts):
            others = [manifest for other, manifest in parts.items() if other != part]
            if others and _joined(others).includes(parts[part]):
                del parts[part]
        manifest, signed = _joined(list(parts.values())), Signed.together(*parts)
        if not 1 <= manifest.protocol <= PROTOCOL_VERSION:
            raise UsageError(f"the run is of protocol {manifest.protocol}: install the Potluck that its founder has")
        steps = sorted({0, *(amendment.step for amendment in manifest.amendments)}, reverse=True)
        try:
            rules = CollaborativeArguments().within(manifest.settings).resolved()
            terms = {step: Terms.of(manifest, step) for step in steps}
        except OverflowError:
            raise DamagedError("a manifest is malformed: a number in it is too large") from None
        return cls(run_id(signed.key, manifest.nonce), manifest, signed, rules, terms)

    @property
    def public(self) -> bool:
        return self.manifest.settings.get("public") is True

    @property
    def epoch(self) -> int:
        """It rises with each rollback, but not when a merge brings one that a later one has overridden."""
        return self.manifest.rollbacks[-1].order if self.manifest.rollbacks else 0

    def rollbacks_by(self, epoch: int) -> int:
        return sum(rollback.order <= epoch for rollback in self.manifest.rollbacks)

    @property
    def stages(self) -> list[Values]:
        """The founding settings, and then each amendment's."""
        return [self.manifest.settings, *(amendment.settings for amendment in self.manifest.amendments)]

    @property
    def latest(self) -> Terms:
        """After all its amendments."""
        return self.at(MAX_COUNT)

    @property
    def total_steps(self) -> int | None:
        return self.latest.update.total_steps

    @cached_property
    def version(self) -> Version:
        """Of two peers, the one with the lower version fetches the other's manifest, and merges it with its own.

        It rises with every change, even a second revocation of one name, and differs between runs that differ.
        """
        changes, revoked = sorted(self.manifest.changes), self.manifest.revoked
        contents = digest(json.encode((changes, revoked), order="sorted"))
        return self.manifest.revision + len(changes) + len(revoked), f"{sum(revoked.values()):016x}{contents[:32]}"

    def merged(self, other: "Run") -> "Run":
        """The run with the changes of both. It is this very object if `other` has nothing new, or is another run."""
        if self.id != other.id or self.includes(other):
            return self
        return other if other.includes(self) else Run.open(Signed.together(*self.signed.apart(), *other.signed.apart()))

    def includes(self, other: "Run") -> bool:
        return self.id == other.id and self.manifest.includes(other.manifest)

    def amends(self, other: "Run") -> bool:
        """Whether it has all the other's changes, and more."""
        return self.includes(other) and self.version != other.version

    def revised(self, founder: Key, now: int = 0, **changes: Any) -> "Run":
        """Signs the run with these fields of its manifest replaced. `now` is in milliseconds."""
        manifest = replace(self.manifest, revision=self.manifest.revision + 1, **changes)
        return Run.open(founder.sign_value(manifest.ordered(now)))

    def accepts(self, head: Step) -> bool:
        """False for a history that a rollback has undone."""
        # Two copies of 0.1.0 can each have begun the same epoch. The fork rule then chooses between them.
        begins = any(each.identity == (self.epoch, head.id) for each in self.manifest.rollbacks)
        return begins or head.record.epoch >= self.epoch

    @property
    def parameters(self) -> int:
        return sum(parameter.size for parameter in self.manifest.model.parameters)

    def at(self, step: int) -> Terms:
        return next(terms for first, terms in self.terms.items() if first <= step)

    def target_after(self, record: Record) -> int:
        """The samples that the next step needs. A planned last step takes what is left, so that no crumb remains."""
        terms = self.at(record.step + 1)
        planned = max(record.next_samples, terms.rules.min_trainers)
        left = terms.length.count - record.total_samples if terms.length and terms.length.unit == "samples" else 0
        return terms.rules.batch_or(left if 0 < left < _LAST_STEP_STRETCH * planned else planned)

    def ends_by(self, history: History, step: int | None = None) -> bool:
        """Whether the run is complete at that step, or else at the head."""
        step = history.step if step is None else step
        length = self.at(step + 1).length
        return length is not None and length.position(step, history) >= length.count

    def lr_factor(self, step: int, history: History) -> float:
        return lr_factor(self.at(step).update, step, history) * self.at(step).lr_scale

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
