"""The all-reduce of members that are joined by function calls. The swarm tests have the real streams."""

import asyncio
import tracemalloc
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from msgspec import msgpack
from msgspec.structs import replace

from potluck.peer.compression.scheme import Extras, Scheme
from potluck.peer.errors import DamagedError, MissingError
from potluck.peer.network.allreduce import Exchanges
from potluck.peer.protocol.assignments import WHOLE, Assignment, Sender, Stripe
from potluck.peer.protocol.effects import Assigned
from potluck.peer.protocol.manifest import ModelSpec, Run, TensorSpec
from potluck.peer.storage.hashing import piece_hash, root_hash
from potluck.peer.storage.spool import Spool
from potluck.testing.runs import HASH, KEYS, A, B, C, make_run


class Member:
    """Its contribution is `value` everywhere."""

    def __init__(self, peer, value, group, folder, size=2**16):
        model = ModelSpec((TensorSpec("w", (size,), "float32"),), (), HASH)
        self.scheme = scheme = Scheme(Run.open(KEYS[0].sign_value(replace(make_run().manifest, model=model))))
        self.peer, self.norm, self.group, self.uploaded = peer, value * size**0.5, group, 0
        self.transport, self.parts = SimpleNamespace(peer_id=peer, streamed=Counter()), Spool.create(folder)
        for index, size in enumerate(scheme.sizes):
            self.parts.put(index, scheme.codec.encode(torch.full([size], float(value))))
        self.parts.put(len(self.parts), Extras(b"\x80", {}).as_part())
        self.exchanges, self.everything = Exchanges(self, folder, 5), range(scheme.part_count)
        group[peer] = self

    async def upload(self, peer, messages):
        receive = await self.group[peer].exchanges.open_upload(self.peer, next(messages))
        for message in messages:
            self.uploaded += len(message)
            await receive(message)

    def stream(self, peer, want, timeout):
        return self.group[peer].exchanges.serve(want)

    def assign(self, revision, senders, *, fixed=True, largest=1e9):
        """A reduces everything."""
        listed = tuple(Sender(peer, 1.0, self.group[peer].norm) for peer in senders)
        rank = senders.index(self.peer) if fixed and self.peer in senders else None
        stripes = (Stripe(len(self.everything), A),)
        assignment = Assignment(revision, stripes, 1, len(senders) * fixed, rank, listed, largest)
        reduces = self.everything if self.peer == A else ()
        self.exchanges.assign(Assigned("attempt", assignment, senders, reduces, self.parts), self.scheme)
        return self.exchanges.current

    @property
    def mean(self):
        return float(self.scheme.codec.decode(self.exchanges.current.result.parts[0], self.scheme.sizes[0])[0])


@pytest.fixture
def trio(tmp_path):
    group = {}
    return [Member(peer, value, group, tmp_path) for peer, value in ((A, 1), (B, 2), (C, 6))]


def test_a_revision_merges_what_has_been_uploaded_without_the_member_that_is_left_out(trio):
    async def play():
        a, b, c = (member.assign(1, [A, B, C], fixed=False) for member in trio)
        await b.upload(A, trio[1].everything)
        await c.upload(A, range(3))
        assert list(a.arrived()) == [WHOLE, WHOLE, 0]
        uploaded = trio[1].uploaded
        for member in trio:
            member.assign(2, [A, B])
        measured, _ = await asyncio.gather(a.reduce(), b.fetch(A, trio[1].everything, 5))
        await c.fetch(B, trio[2].everything, 5)  # through a relay
        assert measured.squares == pytest.approx([2**16, 4 * 2**16])
        assert [member.mean for member in trio] == [1.5] * 3
        assert a.result.outcome() == b.result.outcome() == c.result.outcome()
        assert trio[1].uploaded == uploaded

    asyncio.run(play())


@pytest.mark.parametrize("committed", [True, False])
def test_a_result_is_served_after_its_exchange_only_if_a_record_names_it(trio, committed):
    async def play():
        a, b, _ = (member.assign(1, [A]) for member in trio)
        await a.reduce()
        trio[0].exchanges.end(committed=committed)
        await b.fetch(A, trio[1].everything, 5)

    if committed:
        asyncio.run(play())
        assert trio[1].mean == 1
    else:
        with pytest.raises(MissingError):
            asyncio.run(play())


def test_a_contribution_or_a_result_that_is_larger_than_declared_is_refused(trio):
    async def play():
        trio[1].norm /= 2
        a, b = (member.assign(1, [A, B]) for member in trio[:2])
        await b.upload(A, trio[1].everything)
        refusal = await a.reduce()
        assert (refusal.other, refusal.fault) == (B, "contribution")
        trio[0].assign(2, [A])
        await a.reduce()
        with pytest.raises(DamagedError, match="larger than any merge"):
            await trio[2].assign(2, [A], largest=trio[0].norm / 2).fetch(A, trio[2].everything, 5)

    asyncio.run(play())


def test_an_upload_is_kept_once_and_within_its_size_and_an_idle_stream_keeps_no_file(trio):
    async def play():
        a, b, c = (member.assign(1, [A, B, C], fixed=False) for member in trio)
        await asyncio.gather(*(b.upload(A, trio[1].everything) for _ in range(5)))
        assert a._inbox.path.stat().st_size == trio[1].parts.path.stat().st_size
        trio[2].parts.put(0, bytes(2**16))
        await c.upload(A, [0])
        trio[0].assign(2, [A, B, C])
        assert "too long" in (await a.reduce()).failure
        return await trio[0].exchanges.open_upload(B, msgpack.encode(["attempt", 2, 1])), weakref.ref(a._inbox)

    _receive, inbox = asyncio.run(play())
    trio[0].exchanges.end(committed=False)
    assert inbox() is None


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_reducer_lets_go_of_each_part_and_a_lone_contribution_is_the_result(tmp_path, hard_links):
    lone = Member(A, 2**-12, {}, tmp_path, 2**22)
    if not hard_links:
        lone.parts.path.unlink()

    async def reduce():
        exchange = lone.assign(1, [A])
        tracemalloc.start()
        try:
            await exchange.reduce()
            return exchange.result.outcome(), exchange.result.parts, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    outcome, result, peak = asyncio.run(reduce())
    assert (outcome.norm, list(result)[:-1]) == (pytest.approx(0.5), list(lone.parts)[:-1])
    assert outcome.result == root_hash(map(piece_hash, result))
    assert (result.path.stat().st_nlink == 2) == hard_links
    assert peak < sum(map(len, lone.parts)) / 4
