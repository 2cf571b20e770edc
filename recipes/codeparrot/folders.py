"""The folders that the commands read and write, here or on the Hub."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from potluck.commands import asking, unused_path


@contextlib.contextmanager
def new_folder(name: str, value: str, *, push_to_hub: bool = False) -> Iterator[Path]:
    """One that gets its name once it is complete."""
    target = unused_path(name, value, folder=True).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        (partial := Path(scratch) / target.name).mkdir()
        yield partial
        partial.replace(target)
    if push_to_hub:
        _push(target)


def _push(folder: Path) -> None:
    from huggingface_hub import HfApi

    with asking(f"{folder} is written, but push_to_hub", folder.name, "write to"):
        hub = HfApi()
        repo = hub.create_repo(folder.name, private=True).repo_id  # fails if it exists, so that nothing is replaced
        hub.upload_folder(repo_id=repo, folder_path=folder, commit_message=f"Add {folder.name}")
    print(f"Uploaded to {repo}, which is private")
