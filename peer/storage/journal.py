"""A snapshot of the shared state and the results of the latest steps: enough to recover, and to bring others up."""

import contextlib
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path
from typing import IO

import msgspec

from potluck.peer.codecs.scheme import result_hash
from potluck.peer.errors import DamagedError
from potluck.peer.protocol.history import Count, History, Step
from potluck.peer.protocol.signing import Signed
from potluck.peer.storage import files
from potluck.peer.storage.archive import Archive
from potluck.peer.storage.spool import Spool

_LENGTH_BYTES = 4


class _Header(msgspec.Struct):
    """A step's file is this header's length, the header, and the parts of the result."""

    format: int
    record: Signed
    lengths: list[Count]


class Journal:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.snapshot = root / "snapshot.zip"
        self.download = root / "download.zip"

    def path(self, step: int, parent: str) -> Path:
        return self._root / f"{step:09d}-{parent[:16]}.step"

    def write(self, step: Step, result: Sequence[bytes]) -> None:
        header = msgspec.msgpack.encode(_Header(1, step.signed, list(map(len, result))))
        with files.atomically(self.path(step.record.step, step.record.parent), durable=False) as file:
            file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
            file.writelines(result)

    def unpack(self, file: IO[bytes], step: int, parent: str) -> tuple[Step, Spool]:
        """Takes `file` over."""
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(file.close)
            size, _ = file.seek(0, 2), file.seek(0)
            length = min(int.from_bytes(file.read(_LENGTH_BYTES), "little"), size)
            try:
                header = msgspec.msgpack.decode(file.read(length), type=_Header)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise DamagedError(f"step {step} is malformed: {error}") from None
            opened, offsets = Step.open(header.record), list(accumulate(header.lengths, initial=file.tell()))
            result, record = Spool(file, self._root, zip(offsets, header.lengths, strict=False)), opened.record
            if (record.step, record.parent, offsets[-1]) != (step, parent, size) or record.result != result_hash(
                result
            ):
                raise DamagedError(f"the result of step {step} does not match its record")
            on_failure.pop_all()
        return opened, result

    def read_after(self, parent: Step) -> tuple[Step, Spool] | None:
        number = parent.record.step + 1
        try:
            return self.unpack(self.path(number, parent.id).open("rb"), number, parent.id)
        except (FileNotFoundError, DamagedError):
            return None  # a power cut can leave the last ones half written; other peers have them too

    def history(self) -> History:
        """As far as the snapshot and the steps after it go."""
        history = Archive.open(self.snapshot).history
        while entry := self.read_after(history.head):
            history.append(entry[0])
        return history

    def forget_through(self, step: int) -> None:
        for path in self._root.glob("*.step"):
            if int(path.name.partition("-")[0]) <= step:
                path.unlink(missing_ok=True)

    def keep_only(self, kept: Collection[Path]) -> None:
        for path in self._root.glob("*.step"):
            if path not in kept:
                path.unlink(missing_ok=True)
