"""A snapshot of the shared state and the results of the latest steps: enough to recover, and to bring others up.

A step's file is the one into which its result was received: four zero bytes, the parts in the order of their arrival,
a table of them with the record, and the table's length. In format 1 that length and the table came first.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path

import msgspec

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.errors import DamagedError
from potluck.peer.protocol.divergence import Divergence
from potluck.peer.protocol.history import Count, History, Step
from potluck.peer.protocol.signing import MALFORMED, Signed
from potluck.peer.storage import files
from potluck.peer.storage.hashing import piece_hash, root_hash
from potluck.peer.storage.spool import FIRST_OFFSET, Spool

FORMAT_VERSION = 2
_FEWEST_STEPS, MOST_STEPS = 4, 32
_LENGTH_BYTES = FIRST_OFFSET


def room_for_steps(snapshot_bytes: int) -> int:
    """Past a snapshot's own size, writing another is cheaper than keeping the steps."""
    return max(2**31, snapshot_bytes)


def steps_kept(step_bytes: int, snapshot_bytes: int) -> int:
    return min(max(room_for_steps(snapshot_bytes) // step_bytes, _FEWEST_STEPS), MOST_STEPS)


class _Table(msgspec.Struct):
    format: int
    record: Signed
    lengths: list[Count]
    offsets: list[Count] = []


def _result_hash(result: Sequence[bytes], format: int) -> str:
    if format > 1:
        return root_hash(map(piece_hash, result))
    sha = hashlib.sha256()
    for part in result:
        sha.update(len(part).to_bytes(8, "little"))
        sha.update(part)
    return sha.hexdigest()


def _read_table(path: Path) -> _Table:
    with path.open("rb") as file:
        size, length = path.stat().st_size, int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if not length:
            end = file.seek(max(size - _LENGTH_BYTES, 0))
            length = min(int.from_bytes(file.read(), "little"), end)
            file.seek(end - length)
        table = msgspec.msgpack.decode(file.read(min(length, size)), type=_Table)
        if table.format == 1:
            table.offsets = list(accumulate(table.lengths, initial=file.tell()))[:-1]
    ends = map(sum, zip(table.offsets, table.lengths, strict=True))
    if max(sum(table.lengths), *ends, 0) > size:
        raise ValueError("its parts lie outside it")
    return table


class Journal:
    """The journal is a write-ahead log: a step is in it before it is applied, so a kill loses none."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.snapshot = root / "snapshot.zip"
        self.earlier = root / "earlier.zip"  # the founder's, in case the snapshot turns out to be ruined
        self._divergence = root / "diverged.json"
        self.download = root / "download.zip"
        self.outgoing = root / "outgoing"  # the main process's spools
        self.incoming = root / "incoming"  # and the network process's

    def path(self, step: int, parent: str) -> Path:
        return self._root / f"{step:09d}-{parent[:16]}.step"

    def write(self, step: Step, result: Spool) -> None:
        """Takes the result's file over."""
        offsets, lengths = map(list, zip(*result.places, strict=True))
        table = msgspec.msgpack.encode(_Table(FORMAT_VERSION, step.signed, lengths, offsets))
        result.append(table + len(table).to_bytes(_LENGTH_BYTES, "little"))
        self.take_in(step, result.path)

    def take_in(self, step: Step, path: Path) -> None:
        try:
            path.replace(self.path(step.record.step, step.record.parent))
        except OSError as error:
            raise files.write_failure(self._root, error) from error

    def unpack(self, path: Path, step: int, parent: str, *, checked: bool = False) -> tuple[Step, Spool]:
        """`checked` if the network process has only just stored it, so that it need not be hashed again."""
        try:
            table = _read_table(path)
        except (*MALFORMED, ValueError) as error:
            raise DamagedError(f"step {step} is malformed: {error}") from None
        opened, result = Step.open(table.record), Spool(path, zip(table.offsets, table.lengths, strict=True))
        record = opened.record
        if (record.step, record.parent) != (step, parent) or not (
            checked or record.result == _result_hash(result, table.format)
        ):
            raise DamagedError(f"the result of step {step} does not match its record")
        return opened, result

    def read_after(self, parent: Step, *, checked: bool = False) -> tuple[Step, Spool] | None:
        number = parent.record.step + 1
        try:
            return self.unpack(self.path(number, parent.id), number, parent.id, checked=checked)
        except (FileNotFoundError, DamagedError):
            return None  # a power cut can leave the last ones half written; other peers have them too

    def history(self) -> History:
        """As far as the snapshot and the steps after it go."""
        history = Archive.open(self.snapshot).history
        while entry := self.read_after(history.head):
            history.append(entry[0])
        return history

    def note_divergence(self, divergence: Divergence) -> None:
        files.write(self._divergence, msgspec.json.encode(divergence))

    def divergence_at(self, head: Step) -> Divergence | None:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            noted = msgspec.json.decode(self._divergence.read_bytes(), type=Divergence)
            return noted if noted.id == head.id else None
        return None

    def forget_divergence(self) -> None:
        self._divergence.unlink(missing_ok=True)

    def _steps(self) -> dict[Path, int]:
        return {path: int(path.name.partition("-")[0]) for path in self._root.glob("*.step")}

    def first_step(self) -> int | None:
        return min(self._steps().values(), default=None)

    def forget_through(self, step: int) -> None:
        for path, number in self._steps().items():
            if number <= step:
                files.delete_aside(path)

    def keep_only(self, kept: Collection[Path]) -> None:
        for path in self._root.glob("*.step"):
            if path not in kept:
                path.unlink(missing_ok=True)

    def clear_spools(self) -> None:
        """Those that a process has left behind."""
        for folder in (self.outgoing, self.incoming):
            shutil.rmtree(folder, ignore_errors=True)
