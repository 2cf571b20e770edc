"""The all-reduce of a group of one, which needs no network. The swarm tests have the larger groups."""

import asyncio
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from hivemind.p2p import PeerID
from msgspec.structs import replace
from runs import HASH, KEYS, A, make_run, member

from potluck.peer.codecs.scheme import Extras, Scheme
from potluck.peer.network.exchange import Exchange
from potluck.peer.protocol.manifest import ModelSpec, Run, TensorSpec
from potluck.peer.storage.spool import Spool


def test_a_reducer_lets_go_of_each_part_once_it_has_answered(tmp_path):
    model = ModelSpec((TensorSpec("w", (2**22,), "float32"),), (), HASH)
    scheme = Scheme(Run.open(KEYS[0].seal(replace(make_run().manifest, model=model))))
    parts = Spool.create(tmp_path)
    for index, size in enumerate(scheme.sizes):
        parts.put(index, scheme.codec.encode(torch.ones(size) / 2**12))
    parts.put(len(parts), Extras(b"\x80", {}).as_part())

    async def reduce():
        service = SimpleNamespace(gate=SimpleNamespace(peer_id=PeerID.from_base58(A)))
        limits = {"stall_timeout": 60, "largest_result": 1}
        exchange = Exchange(service, "a", [member(A, 1, share=1)], scheme, parts=parts, result=result, **limits)
        tracemalloc.start()
        try:
            return await exchange.complete(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    result = Spool.create(tmp_path)
    outcome, peak = asyncio.run(reduce())
    assert (outcome.norm, list(result)[:-1]) == (pytest.approx(0.5), list(parts)[:-1])
    assert peak < sum(map(len, parts)) / 4
