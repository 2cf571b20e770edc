"""A network process with a throw-away identity, for a command that visits a run without joining it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import BasePeerArguments
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.addresses import AddressBook
from potluck.peer.network.link import Link
from potluck.peer.protocol import notes
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.messages import Profile
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL
from potluck.peer.protocol.signing import Signed

N = TypeVar("N")


def known_peers(folder: Folder) -> list[str]:
    """The folder's own peer, and those that it has heard of, some of which may be of no kind that we dial."""
    usable = []
    for maddrs in AddressBook(folder.addresses).maddrs():
        for maddr in maddrs:
            with contextlib.suppress(ValueError):
                multiaddrs.check_peer(maddr)
                usable.append(maddr)
    return usable


@contextlib.contextmanager
def admin_link(
    kind: ipc.Purpose,
    settings: dict[str, Any],
    invite: Invite | None,
    manifest: Signed | None = None,
    run_files: Path | None = None,
) -> Iterator[Link]:
    """Starts that process for one purpose. It serves, and adds to, the files in `run_files`."""
    with tempfile.TemporaryDirectory() as scratch:
        args = BasePeerArguments.pick(settings | {"output_dir": scratch, "invite": None})
        if run_files:
            run_files.mkdir(exist_ok=True)
            Folder(args).run_files.symlink_to(run_files)
        link = Link(Folder(args).network_log)
        try:
            profile = Profile(trains=False, dialable=not args.client_mode, assists=False, bandwidth=0)
            link.send(
                ipc.Start(
                    args.stated(), {}, profile, HEARTBEAT_INTERVAL, invite.token if invite else None, manifest, kind
                )
            )
            yield link
        finally:
            link.close()


def answer(link: Link, kind: type[N]) -> N:
    while not isinstance(note := link.inbox.get(), kind):
        if isinstance(note, ipc.Failed):
            raise (UsageError if note.usage else PotluckError)(note.text)
        if isinstance(note, notes.Lost):
            raise PotluckError(f"the network process was lost: {note.cause}")
    return note
