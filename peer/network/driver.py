"""Puts the parts of the network process together."""

import asyncio
import contextlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from potluck.peer.auth.admission import Credentials
from potluck.peer.auth.keyring import load_key
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import BasePeerArguments, CollaborativeArguments
from potluck.peer.network import daemon, ipc
from potluck.peer.network.addresses import AddressBook
from potluck.peer.network.admin_client import AdminClient
from potluck.peer.network.dht import Dht
from potluck.peer.network.participant import Participant
from potluck.peer.network.service import Service
from potluck.peer.network.state import Signal, State, Tasks
from potluck.peer.network.transport import PEER_FAULTS, Transport
from potluck.peer.protocol import notes
from potluck.peer.protocol.history import History, Proof
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.manifest import Run
from potluck.peer.storage.spool import Spool

_METRICS_SPACING = 10.0  # storing them in the DHT costs as many bytes as the calls of a whole round


class Node:
    _state: State
    _participant: Participant

    def __init__(self, tell: Callable[[ipc.ToMain], None]) -> None:
        self._tell = tell
        self.tasks = Tasks()
        loop = asyncio.get_running_loop()
        self._start: asyncio.Future[ipc.Start] = loop.create_future()
        self._begin: asyncio.Future[ipc.Begin] = loop.create_future()
        self._deliver: asyncio.Future[ipc.Deliver] = loop.create_future()
        self._leave: asyncio.Future[ipc.Leave] = loop.create_future()
        self._transport: Transport | None = None
        self._taking_part: asyncio.Task[None] | None = None
        self._metrics: ipc.Publish | None = None
        self._metrics_changed = Signal()

    def handle(self, note: ipc.ToNetwork) -> None:
        match note:
            case ipc.Start():
                return self._start.set_result(note)
            case ipc.Begin():
                return self._begin.set_result(note)
            case ipc.Deliver():
                return self._deliver.set_result(note)
            case ipc.Leave():
                return None if self._leave.done() else self._leave.set_result(note)
            case ipc.Publish():
                self._metrics = note
                return self._metrics_changed.fire()
            case ipc.GatherMetrics():
                self.tasks.spawn(self._participant.lookout.gather())
            case ipc.Summarised():
                self._participant.lookout.take(note.summary)
            case notes.Progress():
                self._state.progress = note
            case notes.Working():
                self._state.ticks += 1
            case ipc.Offered():
                self._take_contribution(note)
            case ipc.Loaded():
                self._state.loaded = note
            case ipc.SnapshotSaved():
                self._state.snapshots_saved.append(note.step)
            case notes.NeedState():
                self._state.needs_state, self._state.current = True, False
        self._state.changed.fire()

    def _take_contribution(self, note: ipc.Offered) -> None:
        state, progress, offer = self._state, self._state.progress, note.offer
        try:
            state.parts = Spool(Path(note.path), note.places) if note.path else ()
        except FileNotFoundError:  # the main process has given that work up since
            offer = replace(offer, work=None)
        proof = Proof.by(state.key, progress.step + 1, progress.head) if offer.work and progress.head else None
        state.contribution = replace(note, offer=replace(offer, proof=proof))

    async def live(self) -> None:
        joining = self.tasks.spawn(self._join())
        try:
            either: list[asyncio.Future[Any]] = [self._leave, self.tasks.failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self.tasks.failure.done():
                self.tasks.failure.result()
            joining.cancel()
            if self._taking_part and self._transport:
                self._transport.book.save()
                await self._participant.leave(self._taking_part, self._leave.result().linger)
        finally:
            self.tasks.cancel()
            if self._transport:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._transport.shutdown(), 1)

    async def _join(self) -> None:
        start = await self._start
        peer_args = BasePeerArguments.pick(start.peer_settings)
        folder = Folder(peer_args)
        self._state = state = State(
            load_key(folder.identity),
            folder,
            CollaborativeArguments.pick(start.collab_settings),
            start.profile,
            start.heartbeat,
            self._tell,
            self.tasks,
        )
        if start.manifest:
            state.adopt_run(Run.open(start.manifest))
        book = AddressBook(folder.addresses)
        listen = [] if peer_args.client_mode else [book.with_port(address) for address in peer_args.host_maddrs]
        transport = await self._open_transport(start, peer_args, book, listen)
        service = Service(transport, state.args.averaging_timeout)
        self._participant = participant = Participant(state, service, start.relay)
        service.answer, service.serve = participant.answer, participant.donor.serve
        await service.add_p2p_handlers(transport)
        self.tasks.spawn(self._show_life(transport))
        if start.errand not in ("join", "rejoin"):
            return await self._run_errand(start.errand, AdminClient(state, service))
        if start.errand == "join":
            await participant.reach_swarm()
        self.tasks.spawn(participant.reach.keep_relay())
        self._report_connected(transport, peer_args, listen)
        if state.known_run and not (start.manifest or state.profile.relays):  # it has no state of its own
            participant.begin_early()

        begin = await self._begin
        run = Run.open(begin.manifest)
        state.adopt_run(run.merged(state.run) if state.known_run else run)
        if state.run.amends(run):
            self._tell(notes.Amended(state.run.signed))
        state.args = state.args.pick(begin.collab_settings)
        state.known_history = History.restore(begin.history) if begin.history else None
        transport.credentials.invite = Invite.parse(begin.invite) if begin.invite else None
        participant.scout.dht = dht = await Dht.create(transport, state.key, state.run, not state.profile.dialable)
        if not state.profile.relays:
            self._taking_part = self.tasks.spawn(participant.take_part())
            self.tasks.spawn(participant.donor.pins.keep_sweeping())
        self.tasks.spawn(participant.scout.keep_watch(dht))
        self.tasks.spawn(self._publish_metrics(dht))
        self.tasks.spawn(participant.scout.seek_the_lost())

    async def _run_errand(self, errand: ipc.Purpose, client: AdminClient) -> None:
        if errand == "carry":
            self._tell(await client.look_around())
            self._tell(await client.deliver(await self._deliver))
        else:
            self._tell(await (client.fetch_summary() if errand == "status" else client.probe()))

    def _report_connected(self, transport: Transport, args: BasePeerArguments, listen: list[str]) -> None:
        state = self._state
        if not state.profile.dialable:
            transport.addresses = ()
        maddrs = [
            f"{address}/p2p/{state.me}" for address in sorted(transport.addresses, key=multiaddrs.reach, reverse=True)
        ]
        choices = [maddrs if not state.profile.relayed else [], args.initial_peers]
        entrances = max(choices, key=lambda choice: max(map(multiaddrs.reach, choice), default=-1))
        # The founder's commands run on this machine, which may not reach its own public address.
        nearby = [f"{multiaddrs.on_this_machine(address)}/p2p/{state.me}" for address in listen]
        transport.book.note_own([*nearby, *maddrs], entrances)
        self._tell(ipc.Connected(maddrs, entrances, state.profile, state.known_run.signed if state.known_run else None))

    async def _show_life(self, transport: Transport) -> None:
        """The main process replaces us when this falls silent, as it does if either our loop or p2pd hangs."""
        broken = self.tasks.spawn(transport.wait_until_broken())
        while not broken.done():
            with contextlib.suppress(*PEER_FAULTS):
                await transport.list_peers()
                self._tell(ipc.Alive())
            await asyncio.wait([broken], timeout=1)
        self._tell(notes.Lost("p2pd has ended"))

    async def _open_transport(
        self, start: ipc.Start, args: BasePeerArguments, book: AddressBook, listen: list[str]
    ) -> Transport:
        state, invite = self._state, Invite.parse(start.invite) if start.invite else None
        for address, peer in map(multiaddrs.split_peer, args.initial_peers):
            book.initial[peer] = (*book.initial.get(peer, ()), address)
        identity, version = str(state.folder.identity), importlib.metadata.version("potluck")
        self._transport = transport = await daemon.start(
            args, identity, listen, relays=state.profile.relays, relay=start.relay
        )
        await transport.open_transport(Credentials(state.me, invite, None, version, args.nickname), book)

        def follow_run() -> None:
            transport.follow(state.run)
            transport.longest_message = state.scheme.longest_message(state.run.rules.target_group_size)

        state.on_run = follow_run
        if state.known_run:
            follow_run()
        return transport

    async def _publish_metrics(self, dht: Dht) -> None:
        while await self._metrics_changed.until(lambda: self._metrics, None):
            note, self._metrics = self._metrics, None
            assert note is not None
            await dht.publish(note.metrics, note.lifetime)
            await asyncio.sleep(min(_METRICS_SPACING, note.lifetime / 2))
