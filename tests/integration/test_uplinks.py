"""Peers that state no bandwidth, on links of known speeds."""

import re

import pytest

from potluck.testing.namespaces import Hosts
from potluck.testing.swarm import POTLUCK, assert_one_history, flags, wait_until

from support.marks import needs

pytestmark = [pytest.mark.swarm, pytest.mark.slow]

UNSTATED = {"bandwidth": None}


def figure(peer):
    return [0, *(event["mbits"] for event in peer.events("bandwidth"))][-1]


@needs("ip", "tc", root=True)
def test_the_reducing_goes_to_the_fast_link_and_leaves_it_when_it_slows(swarm):
    with Hosts(["founder", "client", "aux"]) as hosts:
        swarm.launcher = hosts.launcher
        for name, uplink in zip(hosts.names, (4, 2, 200), strict=True):
            hosts.limit(name, uplink, 200)
        at = {name: {"host_maddrs": [f"/ip4/{hosts.address(name)}/tcp/0"]} for name in hosts.names}
        rounds = UNSTATED | {"target_batch_size": 16, "min_trainers": 2}
        founder = swarm.script("founder", rounds=rounds, peer=at["founder"], seconds=0.1, width=128)
        aux = swarm.command("aux", "aux", assist_in_averaging=True, **founder.address, **at["aux"], **UNSTATED)
        own = founder.address | {"client_mode": True}
        client = swarm.script("client", rounds=UNSTATED, peer=own, seconds=0.1, width=128)

        aux.wait_for("step", lambda event: event["share"] > 0.95)
        wait_until(lambda: 2 < figure(founder) < 6 and 1 < figure(client) < 3, "the trainers' figures")
        assert 8 < figure(aux) < 300  # a busy machine can only lower it
        status = swarm.start("status", [*hosts.launcher("client"), *POTLUCK, "status", *flags(founder.address)])
        assert re.search(r"outbound only +[12](\.\d)? ", status.finish().output)

        hosts.limit("aux", 0.4, 200)
        slowed = max(aux.steps)
        aux.wait_for("step", lambda event: event["step"] > slowed and event["share"] < 0.05)
        assert 0.1 < figure(aux) < 0.8
    assert_one_history(founder, client, aux)
