"""Pretrained weights that no peer trains or sends. They are known by the hashes of their files."""

import json
from pathlib import Path
from typing import Self

import msgspec
import torch
from torch import nn

from potluck.peer.data.corpus import REVISION
from potluck.peer.errors import DamagedError, UsageError, reading
from potluck.peer.models.downloads import HUB_ID, Files, cached_folder
from potluck.peer.models.pretrained import WEIGHT_FILE, Checkpoint, weight_files
from potluck.peer.protocol.manifest import FROZEN_FILE
from potluck.peer.storage import files

BASE_CONFIG = "base_config.json"  # under its usual name, transformers would look for whole weights beside it
_HEADS = ("classifier", "score")  # peft trains these by itself in a classifier


class Frozen(msgspec.Struct, frozen=True):
    """Describes the pretrained weights that a run adapts, and finds this machine's copy of them.

    A copy is refused unless each of its files has the founder's hash.
    """

    name: str
    repo: str | None  # None for a folder of the founder's
    revision: str | None
    hashes: dict[str, str]
    new: list[str] = []  # modules that the files lack, which are trained whole
    folder: str | None = None  # in an export that stays on its machine
    peft_picks_layers: bool = True  # as in runs of 0.1.0. It adapts only some models' experts, and their routers too

    @classmethod
    def of(cls, checkpoint: Checkpoint, revision: str | None) -> Self:
        source, hashes = checkpoint.source, {name: files.hash_of(checkpoint.folder / name) for name in checkpoint.names}
        return cls(
            Path(source).absolute().name, source if revision else None, revision, hashes, peft_picks_layers=False
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        with reading("the run's description of its frozen weights"):
            frozen = msgspec.json.decode((folder / FROZEN_FILE).read_bytes(), type=cls)
        pinned = not frozen.repo or (HUB_ID.fullmatch(frozen.repo) and REVISION.fullmatch(frozen.revision or ""))
        if not (pinned and all(map(WEIGHT_FILE.fullmatch, frozen.hashes))):
            raise DamagedError("the run's frozen weights are not safetensors at one revision")
        return frozen

    @property
    def digest(self) -> str:
        return json.dumps(self.hashes, sort_keys=True)

    def locate(self, own: str | None) -> Checkpoint:
        """`own` is this peer's model_name_or_path."""
        if own and not Path(own).expanduser().is_dir() and Path(own).name != self.name:
            raise UsageError(f"model_name_or_path is {own}, but this run adapts {self.repo or self.name}")
        if own and Path(own).expanduser().is_dir():
            folder = Path(own).expanduser()
        elif repo := self.repo or own:
            folder = self._downloaded(repo)
        else:
            raise UsageError(
                f"this run adapts {self.name}, which is not sent: name your copy with --model_name_or_path"
            )
        found = weight_files(Files.at(str(folder)))
        for name in dict.fromkeys([*self.hashes, *found]):
            if name not in found or files.hash_of(folder / name) != self.hashes.get(name):
                raise UsageError(f"the frozen weights in {folder} are not the run's: {name} differs")
        return Checkpoint(self.repo or str(folder), folder, found)

    def _downloaded(self, repo: str) -> Path:
        folder = cached_folder(repo, self.revision) if self.revision else None  # which cannot have changed
        if folder and all((folder / name).is_file() for name in self.hashes):
            return folder
        return Files.at(repo, revision=self.revision).fetch(self.hashes)

    def with_new(self, weights: list[str]) -> Self:
        modules = {name.rpartition(".")[0] for name in weights}
        heads = {name.partition(".")[0] if name.partition(".")[0] in _HEADS else name for name in modules}
        return msgspec.structs.replace(self, new=sorted(heads))


def allocate_shared(model: nn.Module) -> None:
    """Gives memory to the shared tensors of a model on the meta device, and none to its frozen weights."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.requires_grad:
                setattr(module, name, nn.Parameter(torch.zeros_like(parameter, device="cpu")))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
