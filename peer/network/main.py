"""Puts the parts of the network process together."""

import asyncio
import contextlib
import importlib.metadata
import os
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from potluck.peer.auth.admission import Credentials
from potluck.peer.auth.keyring import load_key
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import BasePeerArguments, CollaborativeArguments
from potluck.peer.network import daemon, ipc, presence
from potluck.peer.network.addresses import AddressBook
from potluck.peer.network.admin_client import AdminClient
from potluck.peer.network.allreduce import Exchanges
from potluck.peer.network.dht import Dht
from potluck.peer.network.driver import Driver
from potluck.peer.network.environment import TransportEnvironment
from potluck.peer.network.host import Host, Tasks
from potluck.peer.network.metrics import MetricsCollector
from potluck.peer.network.nat import Nat
from potluck.peer.network.service import Service
from potluck.peer.network.state_transfer.server import StateServer
from potluck.peer.network.transport import PEER_FAULTS, Transport
from potluck.peer.protocol import events, notes
from potluck.peer.protocol.history import History
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import AskSnapshots, AskSummary, DialBack, Question, Want, WantParts
from potluck.peer.protocol.scheduler import Scheduler
from potluck.peer.protocol.signing import Key
from potluck.peer.protocol.state import Config, NodeState
from potluck.peer.storage.spool import Spool

_PROCESS_BITS = 20


class NetworkProcess:
    """Starts p2pd and a node, and routes the main process's notes and other peers' questions to the part for each."""

    _host: Host
    _driver: Driver
    _exchanges: Exchanges
    _metrics: MetricsCollector
    _server: StateServer

    def __init__(self, tell: Callable[[notes.Note], None]) -> None:
        self._tell = tell
        self.tasks = Tasks()
        loop = asyncio.get_running_loop()
        self._start: asyncio.Future[ipc.Start] = loop.create_future()
        self._begin: asyncio.Future[ipc.Begin] = loop.create_future()
        self._deliver: asyncio.Future[ipc.Deliver] = loop.create_future()
        self._leave: asyncio.Future[ipc.Leave] = loop.create_future()
        self._transport: Transport | None = None
        self._takes_part = False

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
                self._metrics.publish(note)
            case ipc.GatherMetrics():
                self.tasks.spawn(self._metrics.gather())
            case ipc.Summarised():
                self._metrics.take(note.summary)
            case ipc.Loaded():
                self._driver.loader.loaded = note
            case ipc.SnapshotSaved():
                self._host.snapshots_saved.append(note.step)
            case ipc.Offered():
                return self._driver.dispatch(_opened(note))
            case _:
                return self._driver.dispatch(note)
        self._host.changed.fire()

    async def _answer(self, peer: str, question: Question) -> object:
        match question:
            case AskSummary():
                return await self._metrics.summary()
            case AskSnapshots():
                return await self._server.snapshots(peer)
            case DialBack() if self._transport:
                return await self._transport.can_dial(peer)
        return await self._driver.answer(peer, question)

    def _serve(self, peer: str, want: Want) -> AsyncGenerator[bytes, None]:
        return self._exchanges.serve(want) if isinstance(want, WantParts) else self._server.serve(peer, want)

    async def live(self) -> None:
        starting = self.tasks.spawn(self._start_up())
        try:
            await self._unless_failed(self._leave)
            starting.cancel()
            if self._takes_part and self._transport:
                self._transport.book.save()
                self._driver.dispatch(events.Leave(self._leave.result().linger))
                await self._unless_failed(self.tasks.spawn(self._driver.left.wait()))
        finally:
            self.tasks.cancel()
            if self._transport:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._transport.shutdown(), 1)

    async def _unless_failed(self, future: asyncio.Future[Any]) -> None:
        await asyncio.wait([future, self.tasks.failure], return_when=asyncio.FIRST_COMPLETED)
        if self.tasks.failure.done():
            self.tasks.failure.result()

    async def _start_up(self) -> None:
        start = await self._start
        args = BasePeerArguments.pick(start.peer_settings)
        folder = Folder(args)
        key, book = load_key(folder.identity), AddressBook(folder.addresses)
        listen = [] if args.client_mode else [book.with_port(address) for address in args.host_maddrs]
        for address, peer in map(multiaddrs.split_peer, args.initial_peers):
            book.initial[peer] = (*book.initial.get(peer, ()), address)
        self._transport = transport = await daemon.start(
            args, str(folder.identity), listen, relays=start.profile.relays, relay=start.relay
        )
        invite, version = Invite.parse(start.invite) if start.invite else None, importlib.metadata.version("potluck")
        env = TransportEnvironment(transport)
        self._host = host = self._make_host(start, key, folder, transport, env, invite)
        await transport.open(Credentials(key.peer_id, invite, host.state.known_run, version, args.nickname), book)
        service = Service(transport, host.state.args.averaging_timeout)
        self._exchanges = exchanges = Exchanges(service, folder.journal.incoming, host.state.args.averaging_timeout)
        env.exchanges = exchanges
        nat = Nat(host, service, start.relay)

        def on_connected() -> None:
            self.tasks.spawn(nat.keep_relay())
            self._report_connected(transport, args, listen)

        self._driver = Driver(host, service, exchanges, nat, on_connected)
        self._metrics, self._server = MetricsCollector(host, service), StateServer(host, transport)
        service.answer, service.serve, service.open_upload = self._answer, self._serve, exchanges.open_upload
        await service.add_p2p_handlers(transport)
        self.tasks.spawn(self._show_life(transport))
        if start.purpose not in ("join", "rejoin"):
            return await self._serve_command(start.purpose, AdminClient(host, service))
        self._driver.dispatch(events.Start(reach=start.purpose == "join"))
        await self._take_part(await self._begin, transport)

    def _make_host(
        self,
        start: ipc.Start,
        key: Key,
        folder: Folder,
        transport: Transport,
        env: TransportEnvironment,
        invite: Invite | None,
    ) -> Host:
        # From the main process's start, so that replacing this one does not make a copy of the peer the earlier one.
        process = int(1000 * psutil.Process(os.getppid()).create_time()) << _PROCESS_BITS | secrets.randbits(
            _PROCESS_BITS
        )
        config = Config(key, process, start.heartbeat, invite, start.trace)
        profile = replace(start.profile, dialable=True, relayed=True) if start.relay else start.profile
        args = CollaborativeArguments.pick(start.collab_settings)
        run = Run.open(start.manifest) if start.manifest else None
        state = NodeState(config, env, Scheduler(time.monotonic()), args, profile, run)

        def follow_run() -> None:
            transport.follow(state.run)
            transport.longest_message = env.host.scheme.longest_message(state.run.rules.target_group_size)

        env.host = Host(state, folder, self.tasks, self._tell, follow_run)
        return env.host

    async def _take_part(self, begin: ipc.Begin, transport: Transport) -> None:
        host, driver, run = self._host, self._driver, Run.open(begin.manifest)
        state, history = host.state, History.restore(begin.history) if begin.history else None
        transport.credentials.invite = Invite.parse(begin.invite) if begin.invite else None
        driver.dht = dht = await Dht.create(transport, state.config.key, run, not state.profile.dialable)
        driver.dispatch(events.Begin(run, history, state.args.pick(begin.collab_settings)))
        self._takes_part = not state.profile.relays
        if self._takes_part:
            self.tasks.spawn(self._server.pins.keep_sweeping())
        self.tasks.spawn(presence.stay_listed(host, transport, dht, driver))
        self.tasks.spawn(presence.keep_tidy(host, transport, driver))
        self.tasks.spawn(self._metrics.keep_publishing(dht))

    async def _serve_command(self, purpose: ipc.Purpose, client: AdminClient) -> None:
        if purpose == "change":
            self._tell(await client.look_around())
            self._tell(await client.deliver(await self._deliver))
        else:
            self._tell(await (client.fetch_summary() if purpose == "status" else client.probe()))

    def _report_connected(self, transport: Transport, args: BasePeerArguments, listen: list[str]) -> None:
        state = self._host.state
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


def _opened(note: ipc.Offered) -> events.Offered:
    try:
        return events.Offered(note.attempt, note.offer, Spool(Path(note.path), note.places) if note.path else ())
    except FileNotFoundError:  # the main process has given that work up since
        return events.Offered(note.attempt, replace(note.offer, work=None), ())
