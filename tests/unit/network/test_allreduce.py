"""The all-reduce of a group of one, which needs no network. The swarm tests have the larger groups."""

import asyncio
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from hivemind.p2p import PeerID
from msgspec.structs import replace

from potluck.peer.compression.scheme import Extras, Scheme
from potluck.peer.network.allreduce import AllReduce
from potluck.peer.protocol.history import Work
from potluck.peer.protocol.manifest import ModelSpec, Run, TensorSpec
from potluck.peer.storage.hashing import piece_hash, root_hash
from potluck.peer.storage.spool import Spool
from potluck.testing.runs import HASH, KEYS, A, make_run, member


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_reducer_lets_go_of_each_part_and_a_lone_contribution_is_the_result(tmp_path, hard_links):
    model = ModelSpec((TensorSpec("w", (2**22,), "float32"),), (), HASH)
    scheme = Scheme(Run.open(KEYS[0].sign_value(replace(make_run().manifest, model=model))))
    parts = Spool.create(tmp_path)
    for index, size in enumerate(scheme.sizes):
        parts.put(index, scheme.codec.encode(torch.ones(size) / 2**12))
    parts.put(len(parts), Extras(b"\x80", {}).as_part())

    if not hard_links:
        parts.path.unlink()

    async def reduce():
        service = SimpleNamespace(transport=SimpleNamespace(peer_id=PeerID.from_base58(A)))
        lone = member(A, share=1, work=Work(1, 1, 1, None, (), 1, norm=0.5))
        limits = {"stall_timeout": 60}
        exchange = AllReduce(service, "a", [lone], scheme, parts=parts, folder=tmp_path, **limits)
        tracemalloc.start()
        try:
            return await exchange.complete(), exchange.result, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    outcome, result, peak = asyncio.run(reduce())
    assert (outcome.norm, list(result)[:-1]) == (pytest.approx(0.5), list(parts)[:-1])
    assert outcome.result == root_hash(map(piece_hash, result))
    assert (result.path.stat().st_nlink == 2) == hard_links
    assert peak < sum(map(len, parts)) / 4
