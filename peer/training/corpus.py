"""Which text a run reads, and which part of it is held out."""

import glob
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from potluck.peer.errors import UsageError
from potluck.peer.settings.bundled import BUILTIN
from potluck.peer.storage.folder import is_a_peers_file

STDLIB = f"{BUILTIN}python-stdlib"
MAX_FILE_BYTES = 2**30  # a file is read whole


@dataclass(frozen=True)
class Corpus:
    sources: tuple[str, ...]  # as the user would type them, from any folder
    files: tuple[Path, ...]
    encoding: str

    @classmethod
    def find(cls, dataset: Sequence[str], encoding: str) -> Self:
        try:
            "".encode(encoding)
        except LookupError:
            raise UsageError(f"encoding: {encoding!r} is not a text encoding that Python knows") from None
        if STDLIB in dataset and len(dataset) > 1:
            raise UsageError(f"dataset: {STDLIB} cannot be mixed with other text")
        if list(dataset) == [STDLIB]:
            return cls((STDLIB,), tuple(_stdlib_files()), "utf-8")
        sources = tuple(str(Path(source).expanduser().absolute()) for source in dataset)
        files = dict.fromkeys(path.resolve() for source in dataset for path in _files_in(source))
        return cls(sources, tuple(files), encoding)

    def read(self, path: Path) -> str:
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise UsageError(f"{path} is over 1 GiB, the limit for one text file: split it")
            text = path.read_text(self.encoding).removeprefix("\ufeff")
        except UnicodeError:
            raise UsageError(f"{path} is not {self.encoding} text: save it as that, or set encoding") from None
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if "\0" in text:
            raise UsageError(
                f"{path} has NUL characters, so it is not {self.encoding} text: set encoding, or leave it out"
            )
        return text

    def documents(self, eval_fraction: float, *, held_out: bool) -> Iterator[str]:
        """The end of every file is held out, so peers whose sets of files differ still hold out the same text."""
        for path in self.files:
            text = self.read(path)
            cut = round(len(text) * (1 - eval_fraction))
            if part := text[cut:] if held_out else text[:cut]:
                yield part


def _stdlib_files() -> list[Path]:
    # Only Python's own modules: a manifest can ask for this text, and must not reach anything of the user's with it.
    root = Path(sysconfig.get_path("stdlib"))
    files = [path for name in sorted(sys.stdlib_module_names) if (path := root / f"{name}.py").is_file()]
    if not files:
        raise UsageError(f"dataset: this Python has no source files in {root}")
    return files


def _files_in(source: str) -> list[Path]:
    if source.startswith(BUILTIN):
        raise UsageError(f"dataset: there is no {source}; the only one is {STDLIB}")
    path = Path(source).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        raise UsageError(f"dataset: {source} does not exist")
    files = []
    for match in matches:
        inside = sorted(match.rglob("*")) if match.is_dir() else []
        # Hidden files are rarely text to learn from, and often secrets.
        visible = [file for file in inside if not any(part.startswith(".") for part in file.relative_to(match).parts)]
        files += [file for file in [match, *visible] if file.is_file()]
    if not is_a_peers_file(path.absolute()):  # unless the user names them
        files = [file for file in files if not is_a_peers_file(file.absolute())]
    if not files:
        raise UsageError(f"dataset: {source} holds no files")
    return files
