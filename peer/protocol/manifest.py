"""The founder's signed description of a run."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from potluck.peer.errors import UsageError
from potluck.peer.protocol.history import Count, Hash
from potluck.peer.protocol.signing import Signed, digest
from potluck.peer.settings.arguments import CollaborativeArguments, UpdateArguments

PROTOCOL_VERSION = 1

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


class FileSpec(Struct, frozen=True):
    size: Count
    hash: Hash


class Manifest(Struct, frozen=True):
    protocol: int
    nonce: bytes
    revision: Count
    settings: dict[str, bool | int | float | str | None]
    model: ModelSpec
    optimizer: OptimizerSpec
    files: dict[FileName, FileSpec]  # the model config, the tokenizer and any shared text


def run_id(founder: bytes, nonce: bytes) -> str:
    return digest(founder + nonce)


@dataclass(frozen=True)
class Run:
    """A manifest whose signature and settings have been checked."""

    id: str
    manifest: Manifest
    signed: Signed
    rules: CollaborativeArguments
    update: UpdateArguments

    @classmethod
    def open(cls, signed: Signed) -> Self:
        manifest = signed.open(Manifest)
        rules = CollaborativeArguments().within(manifest.settings).settled()
        update = UpdateArguments().within(manifest.settings)
        if update.lr_scheduler_type != "constant" and update.total_steps is None:
            raise UsageError(f"a {update.lr_scheduler_type} schedule needs total_steps")
        return cls(run_id(signed.key, manifest.nonce), manifest, signed, rules, update)

    @property
    def public(self) -> bool:
        return self.manifest.settings.get("public") is True

    def ends_by(self, step: int) -> bool:
        return self.update.total_steps is not None and step >= self.update.total_steps

    def lr_factor(self, step: int) -> float:
        return lr_factor(self.update, step)


def lr_factor(update: UpdateArguments, step: int) -> float:
    """The share of the full learning rate with which `step` is made. Neither the first nor the last is wasted on 0."""
    if step <= update.warmup_steps:
        return step / update.warmup_steps
    if update.lr_scheduler_type == "constant" or update.total_steps is None:
        return 1.0
    done = min(1.0, (step - 1 - update.warmup_steps) / max(1, update.total_steps - update.warmup_steps))
    return 1 - done if update.lr_scheduler_type == "linear" else (1 + math.cos(math.pi * done)) / 2
