"""A peer's exports: model/ with the last weights, and best/ with those of the lowest held-out loss."""

import contextlib
import filecmp
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError

from potluck.peer.checkpoint.folder import BEST_METADATA
from potluck.peer.errors import PotluckError, one_line
from potluck.peer.models import export_metadata
from potluck.peer.protocol.history import History
from potluck.peer.protocol.signing import digest
from potluck.peer.storage import files
from potluck.peer.training.workload import Workload


class Best(msgspec.Struct, frozen=True):
    """What best/ holds. Step 0 is measured before it has an id."""

    step: int
    id: str | None
    founding: str | None  # the id of its run's step 0
    data: str  # a hash of the held-out samples
    loss: float
    first_loss: float | None  # of step 0, on the same samples

    def is_in(self, history: History | None) -> bool:
        """False once a rollback or a fork has undone its step."""
        return self.id is None or (history is not None and history.holds(self.step, self.id))


class Exporter:
    """Writes a peer's model/ and best/ as folders that transformers or peft can open.

    An export is written aside first, so a failure while writing leaves the last one whole. A best/ that belongs to
    another run is never overwritten.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._events = workload.bootstrap.events
        self._folder = workload.bootstrap.folder
        self._in_model: int | None = None  # the step that this process has last written there
        self._warned = False

    def write_last(self, model: Any, step: int) -> None:
        best, target = self._read(), self._folder.model
        with _replacing(target) as new:
            self._write(new, step, model, twin=self._folder.best if best and best.step == step else None)
        self._in_model = step
        self._events.emit("export", step=step, path=str(target))

    def best(self, step: int, history: History | None) -> Best | None:
        """The best so far, if its loss compares with that of `step`."""
        best = self._read()
        return best if best and best.data == self._data(step) and best.is_in(history) else None

    def offer(self, model: Callable[[], Any], step: int, loss: float, history: History | None) -> None:
        """Keeps the model if none before it had so low a loss. Without a `history`, it is about to found its run."""
        kept, target, data = self._read(), self._folder.best, self._data(step)
        id, founding = (history.id_at(step), history.id_at(0)) if history else (None, None)
        if not (kept.founding in (None, founding) if kept else not target.is_file() and not any(target.glob("*"))):
            if not self._warned:
                text = f"{target} is not this run's, so the best model is not kept: move it away"
                self._events.say(text, warning=True)
            self._warned = True
            return
        if history and (best := self.best(step, history)) and best.loss <= loss:
            return
        first_loss = loss if step == 0 else kept.first_loss if kept and kept.data == data else None
        with _replacing(target) as new:
            self._write(new, step, model(), twin=self._folder.model if step == self._in_model else None)
            (new / BEST_METADATA).write_bytes(msgspec.json.encode(Best(step, id, founding, data, loss, first_loss)))
            if kept and kept.data != data and kept.step not in (0, step) and kept.is_in(history):
                self._set_aside(kept)
        self._events.emit("best", step=step, loss=loss, path=str(target))

    def _set_aside(self, best: Best) -> None:
        """Losses on different data do not say which model is better."""
        aside = self._folder.forks / f"best-step-{best.step}-{best.data[:8]}"
        aside.parent.mkdir(exist_ok=True)
        shutil.move(self._folder.best, aside)
        text = f"The held-out data has changed. The best model on the old, of step {best.step}, is now in {aside}"
        self._events.say(text, warning=True)

    def _data(self, step: int) -> str:
        return digest(msgspec.msgpack.encode(self._workload.held_out(step), enc_hook=_plain))

    def _read(self) -> Best | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self._folder.best / BEST_METADATA).read_bytes(), type=Best)
        return None

    def _write(self, new: Path, step: int, model: Any, twin: Path | None) -> None:
        """Weights that the folder `twin` has too take no room of their own."""
        workload = self._workload
        workload.factory.export(model, new, stays_here=True)
        (new / export_metadata.NAME).write_bytes(
            export_metadata.describe(step, workload.args, workload.measured_on(step))
        )
        for path in twin.glob("*.safetensors") if twin else ():
            if (own := new / path.name).is_file() and filecmp.cmp(path, own, shallow=False):
                files.second_name(path, own)


def _plain(value: Any) -> object:
    """A sample's arrays, and whatever else a user's task has put in it."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    new = files.partial_of(target)
    try:
        shutil.rmtree(new, ignore_errors=True)
        yield new
        # File by file, so that a user's model card stays. The metadata goes first: it marks the folder as ours.
        target.mkdir(exist_ok=True)
        for path in sorted(new.iterdir(), key=lambda path: path.name not in (export_metadata.NAME, BEST_METADATA)):
            path.replace(target / path.name)
        shutil.rmtree(new)  # renaming a file onto another name of its own leaves both
    except (OSError, ValueError, SafetensorError) as error:
        shutil.rmtree(new, ignore_errors=True)  # on a full disk, others need its room
        raise PotluckError(f"cannot write {target}: {one_line(error)}") from error
