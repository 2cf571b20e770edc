"""Which run this peer belongs to: the one in its folder, the one that its initial peers are in, or a new one."""

import contextlib
import os
import secrets
import shlex
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.link import Link
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.manifest import (
    PROTOCOL_VERSION,
    Amendment,
    FileSpec,
    Manifest,
    ModelSpec,
    OptimizerSpec,
    Run,
)
from potluck.peer.protocol.messages import Profile
from potluck.peer.protocol.pacing import HEARTBEAT
from potluck.peer.settings import multiaddrs
from potluck.peer.settings.arguments import MAX_COUNT, AuxiliaryPeerArguments, BasePeerArguments, CollaborativeArguments
from potluck.peer.storage import backups, files, hub
from potluck.peer.storage.archive import Archive
from potluck.peer.storage.events import Events
from potluck.peer.storage.folder import Folder
from potluck.peer.storage.keyring import FOUNDER, GUEST, Keyring

_NONCE_BYTES = 8
_MOST_RESTARTS, _RESTART_WINDOW = 5, 600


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
        self.guest_invite: Invite | None = None
        self.extra_settings: dict[str, Any] = {}  # a founder's, for the manifest
        self.extra_files: list[str] = []  # likewise; they are in folder.run_files
        self._connected = False
        self._keyring = Keyring(self.folder)
        self._heartbeat = min(aux.assist_refresh, HEARTBEAT) if aux else HEARTBEAT
        self._restarts: deque[float] = deque(maxlen=_MOST_RESTARTS)
        token = peer_args.invite
        if self.joining and not token:
            repo = peer_args.invite_repo
            token = hub.fetch_invite(repo) if repo else os.environ.get("POTLUCK_INVITE")
        self.invite = Invite.parse(token) if token else None
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self.folder.claim())
            self.events = Events(self.folder.events)
            cleanup.callback(self.events.close)
            self.key = self._keyring.identity()
            self.stored = backups.stored_state(self.folder, self.events)
            self.run = self._stored_run()
            self.link = Link(self.folder.network_log)
            cleanup.callback(self.link.close)
            self._cleanup = cleanup.pop_all()
        if self.joining and self.stored and self.run and self.run.ends_by(step := self.stored.newest.history.step):
            self.events.say(f"This run was complete at step {step}. Asking its peers whether it goes on; Ctrl-C stops")
        self._start_network()

    def _start_network(self) -> None:
        self.link.send(
            ipc.Start(
                peer_settings={key: value for key, value in self.peer_args.stated().items() if key != "invite"},
                collab_settings=self.collab_args.stated(),
                profile=self.profile,
                heartbeat=self._heartbeat,
                invite=self.invite.token if self.invite else None,
                manifest=self.run.signed if self.run else None,
                errand="rejoin" if self._connected else "join",
            )
        )

    def replace_network(self, cause: str) -> None:
        now = time.monotonic()
        if len(self._restarts) == _MOST_RESTARTS and now - self._restarts[0] < _RESTART_WINDOW:
            raise PotluckError(f"the network process keeps failing ({cause}); {self.link.log} may say why")
        self._restarts.append(now)
        self.events.emit("network_restarted", f"Replacing the network process: {cause}", warning=True, cause=cause)
        self.link.restart()
        self._start_network()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def joining(self) -> bool:
        return bool(self.peer_args.initial_peers)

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
        if (kept := self.folder.kept_run()) and kept.amends(run):
            run = kept
        self._unpack_files(self.stored.backup or self.stored.newest)
        if self.invite and self.invite.run_id != run.id:
            raise UsageError(f"the invite is for another run than {self.stored.newest.path}: use a new output_dir")
        self.invite = self.invite or self._keyring.own_invite(run)
        if self.invite or run.public:
            return run
        founder = self._keyring.key_of(run)
        if not founder and not self.joining:
            # A backup holds no secret, so on its own it admits nobody, not even its holder.
            founder = self._keyring.founding_key()
            run = Run.open(founder.seal(replace(run.manifest, nonce=secrets.token_bytes(_NONCE_BYTES))))
            text = (
                "Found a backup, but neither its run's founder.key nor an invite. It goes on under a new key and line"
            )
            self.events.emit("refounded", text, warning=True, step=self.stored.newest.history.step)
        if founder:
            self.invite = self._keyring.issue(founder, run, FOUNDER, keep=False)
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

    def connect(self, total_steps: int | None = None) -> Run | None:
        """The run, or None if this peer is to found one. A founder lengthens its run by stating `total_steps`."""
        while not self._connected:
            note = self.link.inbox.get()
            if isinstance(note, ipc.Connected):
                self._connected, self.maddrs = True, note.maddrs
                self.profile = replace(self.profile, dialable=bool(note.maddrs))
                self.run = Run.open(note.manifest) if note.manifest else None
            elif note:
                self.report(note)
        if run := self.run:
            end = run.at(MAX_COUNT).update.total_steps
            longer = total_steps and end and total_steps > end and not run.has_had("total_steps", total_steps)
            if longer and (founder := self._keyring.key_of(run)):
                amendments = (*run.manifest.amendments, Amendment(0, {"total_steps": total_steps}))
                self.run = Run.open(
                    founder.seal(replace(run.manifest, amendments=amendments, revision=run.manifest.revision + 1))
                )
            run.complete(self.peer_args)
            self.collab_args = run.complete(self.collab_args)
        return self.run

    def report(self, note: ipc.ToMain) -> None:
        """Passes on what the network process has to tell the user."""
        match note:
            case ipc.Notice():
                self.events.emit(note.event, note.text, warning=note.warning, **note.details)
            case ipc.Downloading():
                self.events.show_download(note.what, note.done, note.total)
            case ipc.Lost():
                self.replace_network(note.cause)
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
        founder = self._keyring.founding_key()
        self.run = Run.open(founder.seal(manifest))
        if not self.run.public:
            self.invite = self._keyring.issue(founder, self.run, FOUNDER, keep=False)
        return self.run

    def settle_in(self) -> None:
        """Keeps what this peer needs to come back, and makes the invite that its line passes on."""
        assert self.run is not None
        self.folder.keep_manifest(self.run.signed)
        if self.invite:
            self._keyring.keep_own(self.invite)
        self.guest_invite = self.invite
        if not self.run.public and (founder := self._keyring.key_of(self.run)):
            # Not the founder's own, so that revoking it does not remove the founder too.
            guest = self._keyring.issued(self.run, GUEST)
            if not guest or guest.pass_for("").lapse(self.run.manifest.revoked, time.time()):
                guest = self._keyring.issue(founder, self.run, GUEST)
            self.guest_invite = guest
            if self.peer_args.invite_repo:
                hub.publish_invite(self.peer_args.invite_repo, guest.token)

    def join_line(self) -> str:
        repo, invite = self.peer_args.invite_repo, self.guest_invite
        admission = ["--authorize", "--invite_repo", repo] if repo else ["--invite", invite.token] if invite else []
        return shlex.join(["potluck", "peer", "--initial_peers", *multiaddrs.furthest(self.maddrs), *admission])
