"""An invite kept in a private or gated Hub repository, so that the Hub's accounts decide who may join."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from potluck.peer.errors import PotluckError, UsageError, one_line

_FILE = "potluck-invite"


@contextlib.contextmanager
def asking(setting: str, repo: str, need: str) -> Iterator[None]:
    """Turns the client's errors into ours. Only one that is not a UsageError is worth retrying."""
    try:
        yield
    except PotluckError:
        raise
    except Exception as error:  # huggingface_hub lets the errors of its HTTP client through
        causes = (error, error.__cause__)
        status = next((r.status_code for cause in causes if (r := getattr(cause, "response", None)) is not None), None)
        if status in (401, 403, 404):
            remedy = f"run 'hf auth login' with an account that may {need} it"
            raise UsageError(f"{setting}: the Hub refuses {repo} ({status}): {remedy}") from error
        kind = UsageError if isinstance(error, ValueError) and not isinstance(error, OSError) else PotluckError
        raise kind(f"{setting}: cannot {need} {repo}: {one_line(error)}") from error


def fetch_invite(repo: str) -> str:
    """With the volunteer's own token, which goes to the Hub and nowhere else."""
    from huggingface_hub import hf_hub_download

    with (
        asking("invite_repo", repo, "read"),
        tempfile.TemporaryDirectory() as cache,
    ):  # the usual cache is readable by others
        return Path(hf_hub_download(repo, _FILE, cache_dir=cache)).read_text("ascii", errors="replace")


def publish_invite(repo: str, token: str) -> None:
    from huggingface_hub import HfApi

    with asking("invite_repo", repo, "write to"):
        hub = HfApi()
        hub.create_repo(repo, private=True, exist_ok=True)
        info = hub.model_info(repo)
        if not (info.private or info.gated):
            raise UsageError(f"invite_repo: {repo} is open to everyone; make it private or gated")
        hub.upload_file(
            path_or_fileobj=token.encode(), path_in_repo=_FILE, repo_id=repo, commit_message="Add an invite"
        )
