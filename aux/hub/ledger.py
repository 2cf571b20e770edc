"""Which large files in the repository are ours, and which checkpoints are kept. Every upload carries the account."""

import statistics
from collections.abc import Collection, Mapping
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from potluck.peer.protocol.history import History

# Far stricter than the limits of a divergence, since a false alarm here only keeps a checkpoint for longer.
_JUDGED_STEPS = 8
_LOSS_RISE = 0.25  # as a share of the lowest loss, and at least this much, since a loss near 0 is noisy
_NORM_GROWTH = 3


class Sent(Struct, frozen=True):
    """A file whose content the repository did not have before."""

    path: str
    after: str  # the newest commit then, so that neither it nor an older one holds the file


class Upload(Struct, frozen=True):
    step: int
    id: str
    snapshot: str  # its SHA-256
    hashes: tuple[str, ...]  # of all its files
    norm: float
    lowest_loss: float | None  # of the uploads that lead to it
    sound: bool

    @classmethod
    def judged(cls, history: History, norm: float, snapshot: str, hashes: Collection[str], last: Self | None) -> Self:
        """A step's loss is that of the weights before it, so only their norm shows that the last step ruined them."""
        losses = [record.loss for record in history.last_records(_JUDGED_STEPS) if record.loss is not None]
        loss, lowest = statistics.fmean(losses) if losses else None, last.lowest_loss if last else None
        risen = lowest is not None and (loss is None or loss > lowest + _LOSS_RISE * max(abs(lowest), 1))
        swollen = last is not None and norm > _NORM_GROWTH * last.norm > 0
        # Another upload of the same step, after an amendment, has no more to show than the first.
        sound = last.sound if last and last.id == history.head.id else not (risen or swollen)
        lowest = min((each for each in (loss, lowest) if each is not None), default=None)
        return cls(history.step, history.head.id, snapshot, tuple(sorted(hashes)), norm, lowest, sound)


class Ledger(Struct, frozen=True):
    """The ledger is committed with each upload, so any peer that uploads next knows what it may delete."""

    uploads: tuple[Upload, ...] = ()  # those that are kept, the oldest first
    objects: dict[str, Sent] = {}  # by SHA-256. One that is in none of the uploads is due to be deleted
    keep: int | None = 0  # the limit of the last upload. None keeps all, and 0 is not known

    def within(self, limit: int, stored: Collection[str]) -> "Ledger":
        """What is still there of the newest uploads, and of the newest sound ones, which a rollback may need."""
        there = [upload for upload in self.uploads if upload.snapshot in stored]
        wanted = {*there[-limit:], *[upload for upload in there if upload.sound][-limit:]}
        objects = {hash: sent for hash, sent in self.objects.items() if hash in stored}
        return replace(self, uploads=tuple(upload for upload in there if upload in wanted), objects=objects)

    def last_in(self, history: History) -> Upload | None:
        return next((upload for upload in reversed(self.uploads) if history.holds(upload.step, upload.id)), None)

    def with_upload(self, new: Upload, history: History, sent: Mapping[str, Sent]) -> "Ledger":
        """It takes the place of one of the same step. Those that a rollback or a fork has undone are sound no more."""
        older = [upload for upload in self.uploads if upload.id != new.id]
        older = [replace(upload, sound=upload.sound and history.holds(upload.step, upload.id)) for upload in older]
        return replace(self, uploads=(*older, new), objects={**sent, **self.objects})

    @property
    def needed(self) -> set[str]:
        return {hash for upload in self.uploads for hash in upload.hashes}
