"""Joining: from an output folder and some settings to a replica that stands at the head of its run."""

import contextlib
import logging
import secrets
import shutil
import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self

from msgspec.structs import replace

from potluck.peer.admin.invitation import Invitation, words_to_fill_in
from potluck.peer.auth import encryption
from potluck.peer.auth.keyring import FOUNDER, GUEST, Keyring, milliseconds, stated_invite
from potluck.peer.checkpoint import backups
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import (
    AuxiliaryPeerArguments,
    BasePeerArguments,
    CollaborativeArguments,
    TrainingPeerArguments,
)
from potluck.peer.config.fields import Settings
from potluck.peer.errors import PotluckError, UsageError
from potluck.peer.network import ipc
from potluck.peer.network.link import Link
from potluck.peer.protocol import notes
from potluck.peer.protocol.changes import Change, lengthening
from potluck.peer.protocol.history import History
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.manifest import (
    PROTOCOL_VERSION,
    FileSpec,
    Manifest,
    ModelSpec,
    OptimizerSpec,
    Run,
)
from potluck.peer.protocol.messages import Fingerprint, Profile
from potluck.peer.protocol.pacing import HEARTBEAT_INTERVAL
from potluck.peer.protocol.signing import Signed
from potluck.peer.storage import files, hub
from potluck.peer.telemetry import console
from potluck.peer.telemetry.events import Events, printable
from potluck.peer.telemetry.status import ReplicaView
from potluck.peer.telemetry.step_log import describe_change

_NONCE_BYTES = 8
_MOST_RESTARTS, _RESTART_WINDOW = 5, 600


class Joinable(ReplicaView, Protocol):
    """What joining needs of a replica."""

    known_history: History | None
    weights: Fingerprint | None

    def found(self, profile: Profile) -> None: ...

    def resume(self, stored: backups.Stored) -> None: ...

    def back_up(self, limit: int) -> None: ...


class Follower(Protocol):
    """What joining needs of the engine."""

    @property
    def ended(self) -> bool: ...

    def caught_up(self) -> contextlib.AbstractContextManager[None]: ...


class Bootstrap:
    """Takes a peer into its run: the one in its folder, the one that its initial peers are in, or a new one.

    The constructor claims the folder and starts the network process. It needs no torch, so that the two start-ups run
    side by side. Then, in this order:

        connect   reaches the swarm, and gives the run if there is one
        propose   (a founder) states the settings and files that follow from its model and data
        found     (a founder) signs the first manifest
        join      loads the state, keeps the invite and the manifest, and waits for the head of the run

    A relay has no replica, and calls `relay` in place of all these. A peer with initial peers never founds a run.
    Afterwards `handle` takes the network process's notes that do not concern the replica, and replaces that process
    if it is lost. No other class writes this one's attributes.
    """

    def __init__(self, peer_args: BasePeerArguments, collab_args: CollaborativeArguments, *, trains: bool) -> None:
        self.peer_args = peer_args
        self.collab_args = collab_args
        self.trainer_args = peer_args if trains and isinstance(peer_args, TrainingPeerArguments) else None
        self.folder = Folder(peer_args)
        aux = peer_args if isinstance(peer_args, AuxiliaryPeerArguments) else None
        assists, relays = bool(aux and aux.assist_in_averaging), bool(aux and aux.relay_only)
        self.profile = Profile(trains, not peer_args.client_mode, assists, collab_args.bandwidth, relays=relays)
        self._maddrs: list[str] = []
        self.entrances: list[str] = []
        self._relay: str | None = None
        self.guest_invite: Invite | None = None
        self._proposed_settings: Mapping[str, Any] = {}
        self._proposed_files: Sequence[str] = ()
        self._connected = False
        self._keyring = Keyring(self.folder)
        self._heartbeat = min(aux.assist_refresh, HEARTBEAT_INTERVAL) if aux else HEARTBEAT_INTERVAL
        self._restarts: deque[float] = deque(maxlen=_MOST_RESTARTS)
        self._invite = stated_invite(peer_args) if self.joining or peer_args.invite else None
        console.open_closed_descriptors()
        with contextlib.ExitStack() as cleanup:
            if peer_args.log_level:
                cleanup.enter_context(console.at_level(peer_args.log_level))
            cleanup.enter_context(self.folder.claim())
            self.folder.journal.clear_spools()
            cleanup.callback(self.folder.journal.clear_spools)
            self.events = Events(self.folder.events)
            cleanup.callback(self.events.close)
            self._download_bar = console.DownloadBar()
            cleanup.callback(self._download_bar.close)
            self.key = self._keyring.identity()
            self._stored = backups.stored_state(self.folder, self.events)
            self.run = self._run_in_folder()
            self.link = Link(self.folder.network_log)
            cleanup.callback(self.link.close)
            self._cleanup = cleanup.pop_all()
        if self.joining and self._stored and self.run and self.run.ends_by(self._stored.newest.history):
            step = self._stored.newest.history.step
            self.events.say(f"This run was complete at step {step}. Asking its peers whether it goes on; Ctrl-C stops")
        self._start_network()

    def _start_network(self) -> None:
        self.link.send(
            ipc.Start(
                peer_settings={key: value for key, value in self.peer_args.stated().items() if key != "invite"},
                collab_settings=self.collab_args.stated(),
                profile=self.profile,
                heartbeat=self._heartbeat,
                invite=self._invite.token if self._invite else None,
                manifest=self.run.signed if self.run else None,
                purpose="rejoin" if self._connected else "join",
                relay=self._relay,
                trace=console.logger.isEnabledFor(logging.DEBUG),
            )
        )

    def _replace_network(self, loss: notes.Lost) -> None:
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

    def _run_in_folder(self) -> Run | None:
        if self._stored is None:
            if self.profile.relays:
                return self._relayed_run()
            if self.joining:
                return None
            if self._invite or self.peer_args.client_mode:
                flag = "invite" if self._invite else "client_mode"
                raise UsageError(f"{flag} is for joining a run, but initial_peers is not set")
            self.collab_args.resolved()
            return None
        run = self._stored.newest.run
        for other in (self.folder.kept_run(), self._stored.backup and self._stored.backup.run):
            run = run.merged(other) if other else run
        self._unpack_files(self._stored.backup or self._stored.newest, run)
        if self._invite and self._invite.run_id != run.id:
            raise UsageError(f"the invite is for another run than {self._stored.newest.path}: use a new output_dir")
        self._invite = self._invite or self._keyring.own_invite(run)
        if self._invite or run.public:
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
            self.events.emit("refounded", text, warning=True, step=self._stored.newest.history.step)
        if founder:
            self._invite = self._keyring.issue(founder, run, FOUNDER, keep=False)
        return run

    def _relayed_run(self) -> Run | None:
        run = self.folder.kept_run()
        if run and self._invite and self._invite.run_id != run.id:
            raise UsageError(f"the invite is for another run than {self.folder.manifest}: use a new output_dir")
        self._invite = self._invite or (self._keyring.own_invite(run) if run else None)
        if not (run or self._invite or self.peer_args.initial_peers):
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

    def connect(self, stated: Settings | None = None) -> Run | None:
        """The run, or None if this peer is to found one. A founder lengthens its run with a higher `stated` length."""
        while not self._connected:
            note = self.link.inbox.get()
            if isinstance(note, ipc.Connected):
                self._connected = True
                self.profile = note.profile
                self._maddrs, self.entrances = note.maddrs, note.entrances
                self.run = Run.open(note.manifest) if note.manifest else None
            elif note:
                self.handle(note)
        if run := self.run:
            longer = lengthening(run, stated.stated()) if stated else None
            if longer and (founder := self._keyring.key_of(run)):
                self.run = run.revised(founder, milliseconds(), amendments=(*run.manifest.amendments, longer))
                history = self._stored and self._stored.newest.history
                lines = (
                    Change(run, self.run, history.step, history).lines() if history else [str(self.run.latest.length)]
                )
                self.events.say(f"Lengthening the run: {'; '.join(lines)}")
            run.complete(self.peer_args)
            self.collab_args = run.complete(self.collab_args)
        return self.run

    def handle(self, note: ipc.ToMain) -> None:
        match note:
            case notes.Notice():
                self.events.emit(note.event, note.text, warning=note.warning, **note.details)
            case notes.Trace():
                console.log(logging.DEBUG, f"{datetime.now().time().isoformat('milliseconds')} {printable(note.text)}")
            case ipc.Downloading():
                self._download_bar.update(note.what, note.done, note.total)
            case notes.Lost():
                self._replace_network(note)
            case ipc.Failed():
                raise (UsageError if note.usage else PotluckError)(note.text)

    def propose(self, rules: Mapping[str, Any], settings: Mapping[str, Any], run_files: Sequence[str] = ()) -> None:
        """`rules` are fields of `collab_args`. The others go into the manifest, and the files lie in run-files/."""
        self.collab_args = self.collab_args.pick(self.collab_args.stated() | dict(rules))
        self._proposed_settings = settings
        self._proposed_files = run_files

    def found(self, settings: Mapping[str, Any], model: ModelSpec, optimizer: OptimizerSpec) -> Run:
        if self.peer_args.invite_repo:
            hub.prepare_invite_repo(self.peer_args.invite_repo)
        self.collab_args = self.collab_args.resolved()
        paths: dict[str, Path] = {name: self.folder.run_files / name for name in self._proposed_files}
        founder = self._keyring.founding_key()
        manifest = Manifest(
            PROTOCOL_VERSION,
            nonce=secrets.token_bytes(_NONCE_BYTES),
            revision=0,
            settings={**settings, **self._proposed_settings, **self.peer_args.shared(), **self.collab_args.shared()},
            model=model,
            optimizer=optimizer,
            files={name: FileSpec(path.stat().st_size, files.hash_of(path)) for name, path in paths.items()},
            sealing_key=encryption.public_key(founder),
        )
        self.run = Run.open(founder.sign_value(manifest))
        if not self.run.public:
            self._invite = self._keyring.issue(founder, self.run, FOUNDER, keep=False)
        return self.run

    def join(self, replica: Joinable, engine: Follower) -> None:
        """Returns once the replica stands at the head of the run."""
        if stored := self._stored:
            replica.resume(stored)
            if stored.newest.run.id != replica.run.id:
                replica.back_up(self.peer_args.save_total_limit)
            self.report_state(replica, "resumed", f"Resumed at step {replica.history.step} from {stored.newest.path}")
        elif not self.joining:
            replica.found(self.profile)
        self._keep_admission()
        self.begin(replica)
        with engine.caught_up():
            self.report_state(replica, "ready", None, maddrs=self._maddrs, peer_id=self.key.peer_id, ended=engine.ended)

    def relay(self) -> NoReturn:
        """Joins with no replica, and stays until it is interrupted."""
        if not self.connect():
            where = " ".join(multiaddrs.furthest(self._maddrs))
            text = f"Waiting for a member. Restart the founder's peer with: --initial_peers {where}"
            self.events.emit("waiting", text, warning=True, maddrs=self._maddrs)
        while not self.run:
            self._relay_note()
        self.begin(None)
        self._keep_admission()
        self.events.emit("ready", maddrs=self._maddrs, peer_id=self.key.peer_id)
        self.invitation().show()
        while True:
            self._relay_note()

    def _relay_note(self) -> None:
        note, has_begun = self.link.inbox.get(), self.run is not None
        if isinstance(note, notes.Amended | ipc.Connected) and note.manifest:
            self.adopt(note.manifest)
            if has_begun and isinstance(note, ipc.Connected):
                self.begin(None)
        elif note:
            self.handle(note)

    def begin(self, replica: Joinable | None) -> None:
        """Tells the network process where this peer stands. A process that replaces a lost one is told again."""
        assert self.run is not None
        history = replica.history.save() if replica and replica.known_history else None
        rules = self.collab_args.stated() if replica else {}
        self.link.send(ipc.Begin(self.run.signed, self._invite.token if self._invite else None, history, rules))
        if replica and history and not (replica.weights or replica.divergence):
            self.link.send(notes.NeedState())

    def adopt(self, manifest: Signed) -> Run | None:
        """Gives the run with this manifest's changes, or None if it has none that are new."""
        run = self.run.merged(Run.open(manifest)) if self.run else Run.open(manifest)
        if run is self.run:
            return None
        if self.run and not self.profile.relays:
            self.events.emit("amended", describe_change(self.run, run), revision=run.manifest.revision)
        self.run = run
        return run

    def report_state(self, replica: Joinable, event: str, text: str | None, **more: Any) -> None:
        digest = replica.weights.digest if replica.weights else None
        self.events.emit(event, text, step=replica.history.step, digest=digest, **more)

    def _keep_admission(self) -> None:
        """Keeps what this peer needs to come back, and makes the invite that its line passes on."""
        assert self.run is not None
        self.folder.keep_manifest(self.run.signed)
        if self._invite:
            self._keyring.keep_own(self._invite)
        self.guest_invite = None if self.run.public else self._invite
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
