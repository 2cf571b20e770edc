"""The trees by which a large swarm gets a result and its record, and the sets of positions that its leases are."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.peer.errors import DamagedError
from potluck.peer.network.allreduce import share_out
from potluck.peer.protocol import heralds, spans
from potluck.peer.protocol.reducers import MOST_REDUCERS, deal_stripes
from potluck.peer.protocol.signing import Signed
from potluck.peer.protocol.spreading import routes_for
from potluck.testing.runs import A, make_step, member


def spread(members, dialable, parts=257):
    peers = ["server", *(f"p{number}" for number in range(members - 1))]
    uplinks = {"server": 1000.0} | {peer: (20.0, 50.0)[n % 4 == 0] for n, peer in enumerate(peers[1 : dialable + 1])}
    stripes = deal_stripes(uplinks, members, parts, share_out)
    routes, copies, depth = routes_for(stripes, uplinks, peers, "server"), Counter(), 0
    for index, (some, reducer) in enumerate(stripes):
        sources = {peer: (*routes.relays[peer][index], reducer)[0] for peer in peers if peer != reducer}
        for peer, source in sources.items():
            copies[source] += len(some) / parts
            way = [peer]
            while way[-1] != reducer:
                way.append(sources[way[-1]])
                assert len(way) < members, "a cycle"
            depth = max(depth, len(way) - 1)
    assert [part for some, _ in stripes for part in some] == list(range(parts))
    assert len({reducer for _, reducer in stripes}) <= MOST_REDUCERS
    return copies, uplinks, depth, routes.seconds_per_mbit


@pytest.mark.parametrize("parts", [9, 257])
@pytest.mark.parametrize(("members", "dialable"), [(18, 4), (64, 16), (256, 64), (256, 255), (1024, 256)])
def test_every_member_gets_every_stripe_through_a_shallow_tree_and_no_uplink_is_overloaded(members, dialable, parts):
    copies, uplinks, depth, seconds = spread(members, dialable, parts)
    assert depth <= 4
    assert copies["server"] < (20 if members >= 256 else 30)
    assert max(count / uplinks[peer] for peer, count in copies.items()) < (1.4 if parts > 9 else 2) * seconds


def test_a_server_is_not_spared_where_that_would_hold_the_run_up():
    assert spread(256, 2)[0]["server"] > 200


@pytest.mark.parametrize("able", [0, 3, 64])
def test_a_record_reaches_everyone_from_those_that_can_be_dialled(able):
    peers = [f"p{number}" for number in range(255)]
    tree = heralds.heralds_for("leader", peers[:able], peers[able:])
    assert tree.keys() == set(peers)
    assert all(source == "leader" or peers.index(source) < min(able, peers.index(p)) for p, source in tree.items())
    assert max(Counter(tree.values()).values()) <= max(heralds.FAN_OUT, 256 / (able + 1))


def test_a_packed_record_is_checked_and_bounded():
    step = make_step(member(A, 4))
    assert heralds.unpack(heralds.pack(step.signed)) == step
    for packed in (b"rubbish", heralds.pack(Signed(" " * 2**23, b"", b"")), heralds.pack(Signed("{}", b"", b""))):
        with pytest.raises(DamagedError):
            heralds.unpack(packed)


@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)))
def test_common_positions(first, second):
    assert spans.common(spans.of(first), spans.of(second)) == spans.of(first & second)
