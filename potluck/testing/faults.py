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
from pathlib import Path


def armed(*kinds, **where):
    path = Path(os.environ["FAULT_FOLDER"]) / "fault"
    try:
        fault = json.loads(path.read_text())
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


def strike(phase):
    if fault := armed("kill", "freeze", phase=phase):
        number = signal.SIGKILL if fault["kind"] == "kill" else signal.SIGSTOP
        os.kill(os.getppid(), number)
        os.killpg(0, number)


def wrap(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


def spoil(offer, parts, scheme, fault):
    import torch
    from msgspec.structs import replace

    work, parts, kind = offer.work, list(parts), fault["kind"]
    if kind in ("scale", "noise"):
        pieces = list(map(scheme.codec.decode, parts, scheme.sizes))
        if kind == "noise":
            pieces = [torch.randn_like(values) * work.norm / scheme.size**0.5 for values in pieces]
        parts[:-1] = [scheme.codec.encode(values * fault["by"]) for values in pieces]
        norm = float(torch.cat(list(map(scheme.codec.decode, parts, scheme.sizes))).norm())
        work = work if fault.get("hidden") else replace(work, norm=norm)
    elif kind == "claim":
        work = replace(work, **{fault["field"]: getattr(work, fault["field"]) * 10_000})
    else:
        spoilt = {
            "nan": lambda part: b"\xff" * len(part),
            "shape": lambda part: part[:-64],
            "oversized": lambda _: bytes(2**22),
        }
        parts[:-1] = map(spoilt[kind], parts[:-1])
    return replace(offer, work=work), parts


def forge(state):
    """A hundred steps that name all the members, and that none of them made."""
    from msgspec.structs import replace

    from potluck.peer.protocol.history import History, Step

    history = History.restore(state.history.save())
    for _ in range(100):
        head = history.head.record
        members = tuple(replace(m, proof=m.proof and replace(m.proof, step=head.step + 1)) for m in head.members)
        record = replace(head, step=head.step + 1, parent=history.head.id, leader=state.me, members=members)
        history.append(Step.open(state.key.sign_value(replace(record, total_samples=head.total_samples + 10**6))))
    return history


def counterfeit(path):
    """A snapshot with other weights, whose hashes and digest agree with them."""
    from potluck.peer.checkpoint.archive import Archive, write_archive
    from potluck.peer.storage.hashing import piece_hash, root_hash

    real, copy = Archive.open(path), path.with_name(f"counterfeit-{threading.get_ident()}.zip")
    shards = dict(zip(real.index.entries, real.read_all(""), strict=True))
    shards["weights/00001"] = bytes(len(shards["weights/00001"]))
    real.index.digest = root_hash(piece_hash(data) for name, data in shards.items() if not name.startswith("shared"))
    write_archive(copy, real.index, shards.items())
    return copy


def watch_disk():
    """Logs the slow things that are done to files in disk.jsonl, and whether the event loop's thread did them."""
    from potluck.peer.checkpoint import download
    from potluck.peer.storage import files

    def watch(owner, name, size):
        @wrap(owner, name)
        def _(original, *args, **kwargs):
            on_loop = threading.current_thread() is threading.main_thread()
            with (Path(os.environ["FAULT_FOLDER"]) / "disk.jsonl").open("a") as log:
                print(json.dumps({"call": name, "bytes": size(*args), "on_loop": on_loop}), file=log)
            return original(*args, **kwargs)

    watch(os, "fsync", lambda descriptor: os.fstat(descriptor).st_size)
    watch(Path, "unlink", files.size_of)
    watch(Path, "replace", lambda source, target: max(files.size_of(source), files.size_of(target)))
    watch(download, "piece_hash", len)
    watch(download.Download, "write", lambda *args: len(args[-1]))


def install():
    from msgspec.structs import replace

    from potluck.peer.auth import admission
    from potluck.peer.compression.base import bundle
    from potluck.peer.network import allreduce, attendance, desk, driver, ipc, participant, transport
    from potluck.peer.network.state_transfer import pins, server
    from potluck.peer.protocol import messages

    @wrap(driver.Node, "handle")
    def _(handle, self, note):
        handle(self, note)
        kinds = ("scale", "noise", "claim", "nan", "shape", "oversized")
        if isinstance(note, ipc.Offered) and self._state.contribution.offer.work and (fault := armed(*kinds)):
            state = self._state
            offer, state.parts = spoil(state.contribution.offer, state.parts, state.scheme, fault)
            state.contribution = replace(state.contribution, offer=offer)

    @wrap(attendance.Attendance, "_follow")
    def _(follow, self, round_state):
        strike(round_state.phase)
        return follow(self, round_state)

    @wrap(allreduce.AllReduce, "_reduce_part")
    def _(reduce, self, number, parts):
        reduced, scheme = reduce(self, number, parts), self._scheme
        strike("reducing")
        if not armed("reducer"):
            return reduced
        if number == scheme.part_count - 1:
            return bundle([b"rubbish"] * len(self._shares))  # whole, or the reducer itself would trip over it
        values = scheme.merge.values([reduced], self._shares, [scheme.sizes[number]], lambda tensor: tensor)
        return scheme.reduce(number, [scheme.codec.encode(values * 1000)] * len(self._shares), self._shares).part

    @wrap(allreduce.AllReduce, "complete")
    async def _(complete, self):
        outcome = await complete(self)
        strike("exchanged")
        return messages.Outcome(failure="on purpose") if outcome.result and armed("fail") else outcome

    @wrap(desk.Desk, "hear")
    async def _(hear, self, peer, heartbeat):
        verdict = await hear(self, peer, heartbeat)
        if isinstance(verdict, messages.Committed) and peer == self._state.me:
            strike("committed")  # the others may or may not have been told
        return verdict

    @wrap(server.StateServer, "_shard")
    async def _(shard, self, want):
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
    def _(open_snapshot, path):
        return open_snapshot(counterfeit(path) if armed("counterfeit") else path)

    forged = []

    @wrap(participant.Participant, "answer")
    async def _(answer, self, peer, question):
        if isinstance(question, messages.Status | messages.AskId | messages.AskEvidence) and armed("forge"):
            forged[:] = forged or [forge(self._state)]
            if isinstance(question, messages.Status):
                return replace(self.scout.status(), step=forged[0].step, head=forged[0].head.id)
            ask = forged[0].id_at if isinstance(question, messages.AskId) else forged[0].evidence_since
            return ask(question.step if isinstance(question, messages.AskId) else question.shared)
        return await answer(self, peer, question)

    @wrap(attendance.Attendance, "attend")
    async def _(attend, self):
        if armed("forge"):
            for peer in list(self._service.transport.admitted):
                boast = messages.Status(self._state.profile, self._state.history.step + 100, "f" * 64, True)
                self._state.tasks.spawn(self._service.ask(peer, boast, messages.Status, 30))
        await attend(self)

    if os.environ.get("FAULT_WATCH_DISK"):
        watch_disk()
    if protocol := os.environ.get("FAULT_PROTOCOL"):
        admission.PROTOCOL_VERSION = transport.PROTOCOL_VERSION = int(protocol)
    if skew := os.environ.get("FAULT_CLOCK_SKEW"):
        wrap(time, "time")(lambda now: now() + float(skew))
