"""Makes a real peer misbehave. With `startup.FAULTY`, its network process obeys the file `fault` in its folder.

The file holds one JSON object, such as {"kind": "scale", "by": -10}. Each time it acts, `fault.fired` grows by a line.
"""

import asyncio
import json
import os
import random
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from potluck.peer.auth import admission
from potluck.peer.checkpoint import download
from potluck.peer.checkpoint.archive import Archive, write_archive
from potluck.peer.compression.base import bundle
from potluck.peer.compression.scheme import Scheme
from potluck.peer.network import driver, results, transport
from potluck.peer.network.state_transfer import pins, server
from potluck.peer.protocol import effects, events, messages
from potluck.peer.protocol.assignments import Outcome
from potluck.peer.protocol.history import History
from potluck.peer.protocol.messages import Offer
from potluck.peer.storage import files
from potluck.peer.storage.hashing import piece_hash, root_hash
from potluck.testing import forgery

Fault = dict[str, Any]


def armed(*kinds: str, **where: object) -> Fault | None:
    path = Path(os.environ["FAULT_FOLDER"]) / "fault"
    try:
        fault: Fault = json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        return None
    if fault["kind"] not in kinds or any(fault.get(key) != value for key, value in where.items()):
        return None
    if random.random() > fault.get("chance", 1):
        return None
    with path.with_suffix(".fired").open("a") as file:
        print(time.time(), file=file)
    if fault["kind"] in ("kill", "freeze"):
        path.unlink()
    return fault


def strike(phase: str) -> None:
    if fault := armed("kill", "freeze", phase=phase):
        number = signal.SIGKILL if fault["kind"] == "kill" else signal.SIGSTOP
        os.kill(os.getppid(), number)
        os.killpg(0, number)


def wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


def corrupt(offer: Offer, sound: Sequence[bytes], scheme: Scheme, fault: Fault) -> tuple[Offer, list[bytes]]:
    work, parts, kind = offer.work, list(sound), fault["kind"]
    assert work is not None
    if kind in ("scale", "noise"):
        pieces = list(map(scheme.codec.decode, parts, scheme.sizes))
        if kind == "noise":
            pieces = [torch.randn_like(values) * work.norm / sum(scheme.sizes) ** 0.5 for values in pieces]
        parts[:-1] = [scheme.codec.encode(values * fault["by"]) for values in pieces]
        norm = float(torch.cat(list(map(scheme.codec.decode, parts, scheme.sizes))).norm())
        work = work if fault.get("hidden") else replace(work, norm=norm)
    elif kind == "claim":
        work = replace(work, **{fault["field"]: getattr(work, fault["field"]) * 10_000})
    else:
        corruptions: dict[str, Callable[[bytes], bytes]] = {
            "nan": lambda part: b"\xff" * len(part),
            "shape": lambda part: part[:-64],
            "oversized": lambda _: bytes(2**22),
        }
        parts[:-1] = map(corruptions[kind], parts[:-1])
    return replace(offer, work=work), parts


def counterfeit(path: Path) -> Path:
    """A snapshot with other weights, whose hashes and digest agree with them."""
    real, copy = Archive.open(path), path.with_name(f"counterfeit-{threading.get_ident()}.zip")
    shards = dict(zip(real.index.entries, real.read_all(""), strict=True))
    shards["weights/00001"] = bytes(len(shards["weights/00001"]))
    real.index.digest = root_hash(piece_hash(data) for name, data in shards.items() if not name.startswith("shared"))
    write_archive(copy, real.index, shards.items())
    return copy


def watch_disk() -> None:
    """Logs the slow things that are done to files in disk.jsonl, and whether the event loop's thread did them."""

    def watch(owner: object, name: str, size: Callable[..., int]) -> None:
        @wrap(owner, name)
        def _(original: Any, *args: Any, **kwargs: Any) -> Any:
            on_loop = threading.current_thread() is threading.main_thread()
            with (Path(os.environ["FAULT_FOLDER"]) / "disk.jsonl").open("a") as log:
                print(json.dumps({"call": name, "bytes": size(*args), "on_loop": on_loop}), file=log)
            return original(*args, **kwargs)

    watch(os, "fsync", lambda descriptor: os.fstat(descriptor).st_size)
    watch(Path, "unlink", files.size_of)
    watch(Path, "replace", lambda source, target: max(files.size_of(source), files.size_of(target)))
    watch(download, "piece_hash", len)
    watch(download.Download, "write", lambda *args: len(args[-1]))


def install() -> None:
    @wrap(driver.Driver, "dispatch")
    def _(dispatch: Any, self: Any, event: Any) -> Any:
        kinds = ("scale", "noise", "claim", "nan", "shape", "oversized")
        if isinstance(event, events.Offered) and event.offer.work and (fault := armed(*kinds)):
            event = events.Offered(event.attempt, *corrupt(event.offer, event.parts, self._host.scheme, fault))
        if isinstance(event, events.Completed) and isinstance(event.result, messages.RoundState):
            strike(event.result.phase)
        return dispatch(self, event)

    @wrap(driver.Driver, "_perform")
    async def _(perform: Any, self: Any, operation: Any) -> Any:
        state = self._host.state
        if isinstance(operation, effects.StoreStep) and state.leader == state.me:
            strike("committed")  # the others may or may not have been told
        if isinstance(operation, effects.StoreStep) and armed("forge"):
            for peer in list(self._service.transport.admitted):
                self._host.tasks.spawn(self._service.ask(peer, forgery.boast(state), messages.Status, 30))
        return await perform(self, operation)

    @wrap(Scheme, "reduce")
    def _(reduce: Any, self: Any, number: Any, parts: Any, weights: Any) -> Any:
        reduced = reduce(self, number, parts, weights)
        strike("reducing")
        if not armed("reducer"):
            return reduced
        if number == self.part_count - 1:
            return reduced._replace(part=bundle([b"rubbish"] * len(parts)))  # whole, or the reducer would trip over it
        values = self.merge.values([reduced.part], weights, [self.sizes[number]], lambda tensor: tensor)
        return reduced._replace(
            part=reduce(self, number, [self.codec.encode(values * 1000)] * len(parts), weights).part
        )

    @wrap(results.Result, "outcome")
    def _(outcome: Any, self: Any) -> Any:
        strike("exchanged")
        return Outcome(failure="on purpose") if armed("fail") else outcome(self)

    @wrap(server.StateServer, "_shard")
    async def _(shard: Any, self: Any, want: Any) -> AsyncIterator[bytes]:
        chunks = shard(self, want)
        yield await anext(chunks)  # the header
        async for chunk in chunks:
            strike("serving")
            if armed("refuse"):
                raise OSError("on purpose")
            if fault := armed("slow", "counterfeit"):
                await asyncio.sleep(fault.get("seconds", 1.5))
            yield bytes(len(chunk) - 1) + b"!" if armed("garble") else chunk

    @wrap(pins, "OpenSnapshot")
    def _(open_snapshot: Any, path: Any) -> Any:
        return open_snapshot(counterfeit(path) if armed("counterfeit") else path)

    forged: list[History] = []

    @wrap(driver.Driver, "answer")
    async def _(answer: Any, self: Any, peer: Any, question: Any) -> Any:
        honest, state = await answer(self, peer, question), self._host.state
        if isinstance(question, forgery.QUESTIONS) and armed("forge"):
            forged[:] = forged or [forgery.forge(state.history, state.config.key)]
            return forgery.lie(forged[0], question, honest)
        return honest

    if os.environ.get("FAULT_WATCH_DISK"):
        watch_disk()
    if protocol := os.environ.get("FAULT_PROTOCOL"):
        for module in (admission, transport):
            vars(module)["PROTOCOL_VERSION"] = int(protocol)
    if skew := os.environ.get("FAULT_CLOCK_SKEW"):
        wrap(time, "time")(lambda now: now() + float(skew))
