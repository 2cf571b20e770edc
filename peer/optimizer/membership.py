"""Which run this peer belongs to: the one in its folder, the one that its initial peers are in, or a new one."""

import contextlib
import os
import secrets
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.link import Link
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.manifest import PROTOCOL_VERSION, FileSpec, Manifest, ModelSpec, OptimizerSpec, Run
from potluck.peer.protocol.messages import Profile
from potluck.peer.protocol.pacing import HEARTBEAT
from potluck.peer.protocol.signing import Key
from potluck.peer.settings import multiaddrs
from potluck.peer.settings.arguments import AuxiliaryPeerArguments, BasePeerArguments, CollaborativeArguments
from potluck.peer.storage import backups, files
from potluck.peer.storage.archive import Archive
from potluck.peer.storage.events import Events
from potluck.peer.storage.folder import Folder, load_key

_NONCE_BYTES = 8


class Membership:
    """Starts the network process at once, and without torch, so that the two start-ups run side by side."""

    def __init__(self, peer_args: BasePeerArguments, collab_args: CollaborativeArguments, *, trains: bool) -> None:
        self.peer_args, self.collab_args = peer_args, collab_args
        self.folder = Folder(peer_args)
        aux = peer_args if isinstance(peer_args, AuxiliaryPeerArguments) else None
        self.profile = Profile(
            trains, not peer_args.client_mode, bool(aux and aux.assist_in_averaging), collab_args.bandwidth
        )
        self.maddrs: list[str] = []
        self.extra_settings: dict[str, Any] = {}  # a founder's, for the manifest
        self.extra_files: list[str] = []  # likewise; they are in folder.run_files
        self._connected = False
        token = peer_args.invite or (os.environ.get("POTLUCK_INVITE") if peer_args.initial_peers else None)
        self.invite = Invite.parse(token) if token else None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.folder.claim().release)
            self.events = Events(self.folder.events)
            cleanup.callback(self.events.close)
            self.key = load_key(self.folder.identity)
            self.stored = backups.stored_state(self.folder, self.events)
            self.run = self._stored_run()
            self.link = Link(self.folder.network_log)
            cleanup.callback(self.link.close)
            self._cleanup = cleanup.pop_all()
        self.link.send(
            ipc.Start(
                peer_settings={key: value for key, value in peer_args.stated().items() if key != "invite"},
                collab_settings=collab_args.stated(),
                profile=self.profile,
                heartbeat=min(aux.assist_refresh, HEARTBEAT) if aux else HEARTBEAT,
                invite=self.invite.token if self.invite else None,
                manifest=self.run.signed if self.run else None,
            )
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def joining(self) -> bool:
        return bool(self.peer_args.initial_peers)

    def _founder_key(self, run: Run) -> Key | None:
        key = load_key(self.folder.founder_key) if self.folder.founder_key.exists() else None
        return key if key and key.public == run.signed.key else None

    def _stored_run(self) -> Run | None:
        if self.stored is None:
            if self.joining:
                return None
            if self.invite or self.peer_args.client_mode:
                flag = "invite" if self.invite else "client_mode"
                raise UsageError(f"{flag} is for joining a run, but initial_peers is not set")
            self.collab_args.settled()
            return None
        run = self.stored.newest.run
        self._unpack_files(self.stored.backup or self.stored.newest)
        if self.invite and self.invite.run_id != run.id:
            raise UsageError(f"the invite is for another run than {self.stored.newest.path}: use a new output_dir")
        if not self.invite and self.folder.invite.exists():
            with contextlib.suppress(UsageError):
                kept = Invite.parse(self.folder.invite.read_text("ascii", errors="replace"))
                self.invite = kept if kept.run_id == run.id else None
        if self.invite or run.public:
            return run
        founder = self._founder_key(run)
        if not founder and not self.joining:
            # A backup holds no secret, so on its own it admits nobody, not even its holder.
            founder = load_key(self.folder.founder_key)
            run = Run.open(founder.seal(replace(run.manifest, nonce=secrets.token_bytes(_NONCE_BYTES))))
            text = (
                "Found a backup, but neither its run's founder.key nor an invite. It goes on under a new key and line"
            )
            self.events.emit("refounded", text, warning=True, step=self.stored.newest.history.step)
        if founder:
            self._issue_invite(founder, run)
        return run

    def _unpack_files(self, archive: Archive) -> None:
        for name, spec in archive.run.manifest.files.items():
            path = self.folder.run_files / name
            if path.exists() and files.hash_of(path) == spec.hash:
                continue
            if archive.index.entries.get(f"files/{name}") == spec.hash:
                archive.extract(f"files/{name}", path)
            elif not self.joining:
                raise UsageError(f"{path} is missing or changed: restore it, or use the backup in a new output_dir")

    def _issue_invite(self, founder: Key, run: Run) -> None:
        self.invite = Invite.issue(founder, run.manifest.nonce, "guest", None, secrets.token_bytes(32))

    def connect(self, total_steps: int | None = None) -> Run | None:
        """The run, or None if this peer is to found one. A founder lengthens its run by stating `total_steps`."""
        while not self._connected:
            note = self.link.inbox.get()
            if isinstance(note, ipc.Connected):
                self._connected, self.maddrs = True, note.maddrs
                self.run = Run.open(note.manifest) if note.manifest else None
            elif note:
                self.report(note)
        if run := self.run:
            end = run.update.total_steps
            if total_steps and end and total_steps > end and (founder := self._founder_key(run)):
                settings = run.manifest.settings | {"total_steps": total_steps}
                self.run = Run.open(
                    founder.seal(replace(run.manifest, settings=settings, revision=run.manifest.revision + 1))
                )
            self.peer_args.within(run.manifest.settings)
            self.collab_args = self.collab_args.within(run.manifest.settings)
        return self.run

    def report(self, note: ipc.ToMain) -> None:
        """Passes on what the network process has to tell the user."""
        match note:
            case ipc.Notice():
                self.events.emit(note.event, note.text, warning=note.warning, **note.details)
            case ipc.Downloading():
                self.events.show_download(note.what, note.done, note.total)
            case ipc.Failed():
                raise (UsageError if note.usage else PotluckError)(note.text)

    def found(self, settings: Mapping[str, Any], model: ModelSpec, optimizer: OptimizerSpec) -> Run:
        self.collab_args = self.collab_args.settled()
        paths: dict[str, Path] = {name: self.folder.run_files / name for name in self.extra_files}
        manifest = Manifest(
            PROTOCOL_VERSION,
            nonce=secrets.token_bytes(_NONCE_BYTES),
            revision=0,
            settings={**self.extra_settings, **settings, **self.peer_args.shared(), **self.collab_args.shared()},
            model=model,
            optimizer=optimizer,
            files={name: FileSpec(path.stat().st_size, files.hash_of(path)) for name, path in paths.items()},
        )
        founder = load_key(self.folder.founder_key)
        self.run = Run.open(founder.seal(manifest))
        if not self.run.public:
            self._issue_invite(founder, self.run)
        return self.run

    def keep_invite(self) -> None:
        if self.invite:
            files.write(self.folder.invite, f"{self.invite.token}\n".encode(), mode=0o600)

    def best_maddrs(self) -> list[str]:
        """Those of this peer's addresses that reach furthest."""
        return [maddr for maddr in self.maddrs if multiaddrs.reach(maddr) == multiaddrs.reach(self.maddrs[0])][:2]

    def join_line(self) -> str:
        invite = ["--invite", self.invite.token] if self.invite else []
        return shlex.join(["potluck", "peer", "--initial_peers", *self.best_maddrs(), *invite])
