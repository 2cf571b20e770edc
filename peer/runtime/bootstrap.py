"""Which run this peer belongs to: the one in its folder, the one that its initial peers are in, or a new one."""

import contextlib
import logging
import secrets
import shutil
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from potluck.peer.admin.invitation import Invitation, words_to_fill_in
from potluck.peer.auth import encryption
from potluck.peer.auth.keyring import FOUNDER, GUEST, Keyring, stated_invite
from potluck.peer.checkpoint import backups
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config.arguments import AuxiliaryPeerArguments, BasePeerArguments, CollaborativeArguments
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.link import Link
from potluck.peer.protocol import notes
from potluck.peer.protocol.changes import Change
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
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL
from potluck.peer.storage import files, hub
from potluck.peer.telemetry.events import Events, logger, printable

_NONCE_BYTES = 8
_MOST_RESTARTS, _RESTART_WINDOW = 5, 600


class Bootstrap:
    """Starts the network process at once, and without torch, so that the two start-ups run side by side."""

    def __init__(self, peer_args: BasePeerArguments, collab_args: CollaborativeArguments, *, trains: bool) -> None:
        self.peer_args, self.collab_args = peer_args, collab_args
        self.folder = Folder(peer_args)
        aux = peer_args if isinstance(peer_args, AuxiliaryPeerArguments) else None
        assists, relays = bool(aux and aux.assist_in_averaging), bool(aux and aux.relay_only)
        self.profile = Profile(trains, not peer_args.client_mode, assists, collab_args.bandwidth, relays=relays)
        self.maddrs: list[str] = []
        self.entrances: list[str] = []
        self._relay: str | None = None
        self.guest_invite: Invite | None = None
        self.extra_settings: dict[str, Any] = {}  # a founder's, for the manifest
        self.extra_files: list[str] = []  # likewise; they are in folder.run_files
        self._connected = False
        self._keyring = Keyring(self.folder)
        self._heartbeat = min(aux.assist_refresh, HEARTBEAT_INTERVAL) if aux else HEARTBEAT_INTERVAL
        self._restarts: deque[float] = deque(maxlen=_MOST_RESTARTS)
        self.invite = stated_invite(peer_args) if self.joining or peer_args.invite else None
        with contextlib.ExitStack() as cleanup:
            if peer_args.log_level:
                cleanup.callback(logger.setLevel, logger.level)
                logger.setLevel(peer_args.log_level.upper())
            cleanup.enter_context(self.folder.claim())
            self.folder.journal.clear_spools()
            cleanup.callback(self.folder.journal.clear_spools)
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
                relay=self._relay,
                trace=logger.isEnabledFor(logging.DEBUG),
            )
        )

    def replace_network(self, loss: notes.Lost) -> None:
        now, cause = time.monotonic(), loss.cause
        if loss.relay:
            self._relay = loss.relay
            text = f"This peer cannot be dialled, so others reach it through the relay at {loss.relay}"
            self.events.emit("relayed", text, relay=loss.relay)
        elif len(self._restarts) == _MOST_RESTARTS and now - self._restarts[0] < _RESTART_WINDOW:
            raise PotluckError(f"the network process keeps failing ({cause}); {self.link.log} may say why")
        else:
            self._restarts.append(now)
            self.events.emit("network_restarted", f"Replacing the network process: {cause}", warning=True, cause=cause)
        self.link.restart()
        shutil.rmtree(self.folder.journal.incoming, ignore_errors=True)
        self._start_network()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def joining(self) -> bool:
        return bool(self.peer_args.initial_peers) or self.profile.relays

    def _stored_run(self) -> Run | None:
        if self.stored is None:
            if self.profile.relays:
                return self._relayed_run()
            if self.joining:
                return None
            if self.invite or self.peer_args.client_mode:
                flag = "invite" if self.invite else "client_mode"
                raise UsageError(f"{flag} is for joining a run, but initial_peers is not set")
            self.collab_args.settled()
            return None
        run = self.stored.newest.run
        for other in (self.folder.kept_run(), self.stored.backup and self.stored.backup.run):
            run = run.merged(other) if other else run
        self._unpack_files(self.stored.backup or self.stored.newest, run)
        if self.invite and self.invite.run_id != run.id:
            raise UsageError(f"the invite is for another run than {self.stored.newest.path}: use a new output_dir")
        self.invite = self.invite or self._keyring.own_invite(run)
        if self.invite or run.public:
            return run
        founder = self._keyring.key_of(run)
        if not founder and not self.joining:
            # A backup holds no secret, so on its own it admits nobody, not even its holder.
            founder = self._keyring.founding_key()
            nonce, sealing_key = secrets.token_bytes(_NONCE_BYTES), encryption.public_key(founder)
            run = Run.open(founder.sign_value(replace(run.manifest, nonce=nonce, sealing_key=sealing_key)))
            text = (
                "Found a backup, but neither its run's founder.key nor an invite. It goes on under a new key and line"
            )
            self.events.emit("refounded", text, warning=True, step=self.stored.newest.history.step)
        if founder:
            self.invite = self._keyring.issue(founder, run, FOUNDER, keep=False)
        return run

    def _relayed_run(self) -> Run | None:
        run = self.folder.kept_run()
        if run and self.invite and self.invite.run_id != run.id:
            raise UsageError(f"the invite is for another run than {self.folder.manifest}: use a new output_dir")
        self.invite = self.invite or (self._keyring.own_invite(run) if run else None)
        if not (run or self.invite or self.peer_args.initial_peers):
            raise UsageError("relay_only needs to know its run: pass --invite, with a token from potluck invite")
        return run

    def _unpack_files(self, archive: Archive, run: Run) -> None:
        for name, spec in archive.run.manifest.files.items() & run.manifest.files.items():
            path = self.folder.run_files / name
            if path.exists() and files.hash_of(path) == spec.hash:
                continue
            if f"files/{name}" in archive.index.entries:
                archive.extract(f"files/{name}", path)
            if not (self.joining or (path.exists() and files.hash_of(path) == spec.hash)):
                raise UsageError(f"{path} is missing or changed: restore it, or use the backup in a new output_dir")

    def connect(self, total_steps: int | None = None) -> Run | None:
        """The run, or None if this peer is to found one. A founder lengthens its run by stating `total_steps`."""
        while not self._connected:
            note = self.link.inbox.get()
            if isinstance(note, ipc.Connected):
                self._connected, self.profile = True, note.profile
                self.maddrs, self.entrances = note.maddrs, note.entrances
                self.run = Run.open(note.manifest) if note.manifest else None
            elif note:
                self.report(note)
        if run := self.run:
            end = run.total_steps
            longer = total_steps and end and total_steps > end and not run.has_had("total_steps", total_steps)
            if longer and (founder := self._keyring.key_of(run)):
                amendments = (*run.manifest.amendments, Amendment(0, {"total_steps": total_steps}, lengthens=True))
                self.run = run.revised(founder, time.time_ns() // 10**6, amendments=amendments)
                change = Change(run, self.run, self.stored.newest.history.step if self.stored else 0)
                self.events.say(f"Lengthening the run: {'; '.join(change.lines())}")
            run.complete(self.peer_args)
            self.collab_args = run.complete(self.collab_args)
        return self.run

    def report(self, note: ipc.ToMain) -> None:
        """Passes on what the network process has to tell the user."""
        match note:
            case notes.Notice():
                self.events.emit(note.event, note.text, warning=note.warning, **note.details)
            case notes.Trace():
                logger.debug("%s", printable(note.text))
            case ipc.Downloading():
                self.events.show_download(note.what, note.done, note.total)
            case notes.Lost():
                self.replace_network(note)
            case ipc.Failed():
                raise (UsageError if note.usage else PotluckError)(note.text)

    def found(self, settings: Mapping[str, Any], model: ModelSpec, optimizer: OptimizerSpec) -> Run:
        if self.peer_args.invite_repo:
            hub.prepare_invite_repo(self.peer_args.invite_repo)
        self.collab_args = self.collab_args.settled()
        paths: dict[str, Path] = {name: self.folder.run_files / name for name in self.extra_files}
        founder = self._keyring.founding_key()
        manifest = Manifest(
            PROTOCOL_VERSION,
            nonce=secrets.token_bytes(_NONCE_BYTES),
            revision=0,
            settings={**self.extra_settings, **settings, **self.peer_args.shared(), **self.collab_args.shared()},
            model=model,
            optimizer=optimizer,
            files={name: FileSpec(path.stat().st_size, files.hash_of(path)) for name, path in paths.items()},
            sealing_key=encryption.public_key(founder),
        )
        self.run = Run.open(founder.sign_value(manifest))
        if not self.run.public:
            self.invite = self._keyring.issue(founder, self.run, FOUNDER, keep=False)
        return self.run

    def settle_in(self) -> None:
        """Keeps what this peer needs to come back, and makes the invite that its line passes on."""
        assert self.run is not None
        self.folder.keep_manifest(self.run.signed)
        if self.invite:
            self._keyring.keep_own(self.invite)
        self.guest_invite = None if self.run.public else self.invite
        if not self.run.public and (founder := self._keyring.key_of(self.run)):
            # Not the founder's own, so that revoking it does not remove the founder too.
            guest = self._keyring.issued(self.run, GUEST)
            if not guest or guest.pass_for("").lapse(self.run.manifest.revoked, time.time()):
                guest = self._keyring.issue(founder, self.run, GUEST)
            self.guest_invite = guest
            if self.peer_args.invite_repo:
                hub.publish_invite(self.peer_args.invite_repo, guest.token)
        if self.peer_args.join_file:
            self.invitation().write(self.folder.root / Path(self.peer_args.join_file).expanduser())

    @property
    def is_founder(self) -> bool:
        return bool(self.run and self._keyring.key_of(self.run))

    def invitation(self, *more: str) -> Invitation:
        words = more or (words_to_fill_in(self.run) if self.run else ())
        return Invitation(self.entrances, self.peer_args, self.guest_invite.token if self.guest_invite else None, words)
