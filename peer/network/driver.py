"""Runs a protocol node on asyncio: calls and transfers go out as it asks, and come back to it as events."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from potluck.peer.errors import DamagedError, UnreachableError, UsageError
from potluck.peer.network.allreduce import Exchanges
from potluck.peer.network.dht import Dht
from potluck.peer.network.host import Host
from potluck.peer.network.nat import Nat
from potluck.peer.network.service import Service
from potluck.peer.network.state_transfer.fetcher import Fetcher
from potluck.peer.network.state_transfer.loader import StateLoader
from potluck.peer.protocol import effects, events, notes
from potluck.peer.protocol.messages import Located, Question, Status
from potluck.peer.protocol.node import Node
from potluck.peer.storage.spool import Spool


class Driver:
    """Makes no decision of the protocol's. It gives the node one event at a time, and carries out effects in order."""

    def __init__(
        self, host: Host, service: Service, exchanges: Exchanges, nat: Nat, on_connected: Callable[[], None]
    ) -> None:
        self._host = host
        self._service = service
        self._exchanges = exchanges
        exchanges.on_arrival, exchanges.on_failure = self._look_soon, host.tasks.fail
        self._nat = nat
        self._on_connected = on_connected
        self._node = Node(host.state)
        self._fetcher = Fetcher(host, service, lambda step: self.dispatch(events.Fetching(step)))
        self.loader = StateLoader(host, service, self._fetcher)
        self.dht: Dht | None = None
        self.left = asyncio.Event()
        self._operations: dict[effects.Operation, asyncio.Task[None]] = {}
        self._replies: dict[events.Request, asyncio.Future[object]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._tick()

    def dispatch(self, event: events.Event) -> None:
        host = self._host
        if host.tasks.failure.done():
            return
        try:
            due = self._node.handle(event, time.monotonic())
            host.follow_run()
            for effect in due:
                self._carry_out(effect)
        except Exception as error:  # noqa: BLE001 - ends the process, whoever brought the event
            return host.tasks.fail(error)
        self._wake_by(self._node.wake_at)
        host.changed.fire()

    async def answer(self, peer: str, question: Question) -> object:
        request = events.Request(peer, question)
        self._replies[request] = reply = asyncio.get_running_loop().create_future()
        self.dispatch(request)
        return await reply

    def _wake_by(self, deadline: float) -> None:
        if deadline < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(deadline, self._tick)

    def _look_soon(self) -> None:
        """The node looks up what has arrived at each event."""
        self._wake_by(time.monotonic())

    def _tick(self) -> None:
        self._timer = None
        self.dispatch(events.Tick(time.time()))

    def _carry_out(self, effect: effects.Effect) -> None:
        host, transport = self._host, self._service.transport
        match effect:
            case effects.Operation():
                self._operations[effect] = host.tasks.spawn(self._complete(effect))
            case effects.Cancel(operation):
                self._operations.pop(operation).cancel()
            case effects.Reply(request, answer):
                if not (reply := self._replies.pop(request)).done():  # the caller may have given up
                    reply.set_result(answer)
            case effects.Assigned():
                self._exchanges.assign(effect, host.scheme)
                self._look_soon()
            case effects.EndExchange(committed):
                self._exchanges.end(committed=committed)
            case effects.Connected():
                self._on_connected()
            case effects.Left():
                self.left.set()
            case notes.Apply():
                host.stepped_at.append(time.monotonic())
                host.tell(replace(effect, sent_bytes=transport.sent_bytes, received_bytes=transport.received_bytes))
            case _:
                host.tell(effect)

    async def _complete(self, operation: effects.Operation) -> None:
        try:
            completed = events.Completed(operation, await self._perform(operation))
        except (UnreachableError, DamagedError) as error:
            self.check_still_admitted()
            error.__context__ = None  # its frames would keep an exchange's files until a collection
            completed = events.Completed(operation, error=error.with_traceback(None))
        if self._operations.pop(operation, None):
            self.dispatch(completed)

    def check_still_admitted(self) -> None:
        if self.dht and (lapse := self._service.transport.credentials.own_lapse(time.time())):
            raise UsageError(f"this peer is no longer admitted: {lapse}")

    async def _perform(self, operation: effects.Operation) -> Any:
        folder, exchange = self._host.folder, self._exchanges.current
        match operation:
            case effects.Call():
                return await self._call(operation)
            case effects.Upload(reducer, parts) if exchange:
                return await exchange.upload(reducer, parts)
            case effects.Reduce() if exchange:
                return await exchange.reduce()
            case effects.FetchParts(source, parts, timeout) if exchange:
                return await exchange.fetch(source, parts, timeout)
            case effects.Conclude() if exchange and exchange.result:
                return exchange.result.outcome(), exchange.result.parts
            case effects.StoreStep(step, Spool() as parts):
                return await asyncio.to_thread(folder.journal.write, step, parts)
            case effects.FetchStep(donor, parent):
                return await self._fetcher.step(donor, parent)
            case effects.FetchFiles(run, donor):
                return await self._fetcher.files(run, donor)
            case effects.SaveManifest(run):
                return await asyncio.to_thread(folder.keep_manifest, run.signed)
            case effects.CheckReachability(peer):
                return await self._nat.check(peer)
            case effects.Prefetch(donor):
                return await self.loader.prefetch(donor)
            case effects.FindCheckpoint():
                return await asyncio.to_thread(self.loader.holds_checkpoint)
            case effects.LoadSnapshot():
                return await self.loader.load(operation)
            case effects.DiscardDownload():
                return await self.loader.client.discard()
        raise TypeError(f"{operation} is no operation of a node's")

    async def _call(self, call: effects.Call) -> Any:
        answer = await self._service.ask(call.peer, call.question, call.answer_type, call.timeout)
        if isinstance(answer, Status | Located):
            others = {peer: found for peer, found in answer.addresses.items() if peer != self._host.state.me}
            self._service.transport.book.learn(others)
        if isinstance(answer, Status) and answer.profile.dialable and self.dht:
            self._host.tasks.spawn(self.dht.introduce(call.peer))
        return answer
