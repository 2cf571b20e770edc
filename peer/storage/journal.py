"""A snapshot of the shared state and the results of the latest steps: enough to recover, and to bring others up."""

from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from potluck.peer.codecs.scheme import result_hash
from potluck.peer.errors import DamagedError
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.signing import Signed
from potluck.peer.storage import files
from potluck.peer.storage.archive import Archive


class _Entry(msgspec.Struct):
    format: int
    record: Signed
    result: list[bytes]


def unpack_step(data: bytes | bytearray, step: int, parent: str) -> tuple[Step, list[bytes]]:
    try:
        entry = msgspec.msgpack.decode(data, type=_Entry)
    except msgspec.DecodeError as error:
        raise DamagedError(f"step {step} is malformed: {error}") from None
    opened = Step.open(entry.record)
    if (opened.record.step, opened.record.parent, opened.record.result) != (step, parent, result_hash(entry.result)):
        raise DamagedError(f"the result of step {step} does not match its record")
    return opened, entry.result


class Journal:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.snapshot = root / "snapshot.zip"
        self.download = root / "download.zip"

    def path(self, step: int, parent: str) -> Path:
        return self._root / f"{step:09d}-{parent[:16]}.step"

    def write(self, step: Step, result: Sequence[bytes]) -> None:
        entry = msgspec.msgpack.encode(_Entry(1, step.signed, list(result)))
        files.write(self.path(step.record.step, step.record.parent), entry, durable=False)

    def read_after(self, parent: Step) -> tuple[Step, list[bytes]] | None:
        number = parent.record.step + 1
        try:
            return unpack_step(self.path(number, parent.id).read_bytes(), number, parent.id)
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
