"""Real swarms go on without a member that is lost during an exchange, or whose link is too thin."""

import re
import signal
import time

import pytest

from potluck.testing.namespaces import Hosts
from potluck.testing.startup import FAULTY
from potluck.testing.swarm import POTLUCK, assert_one_history, flags, wait_until

from support.marks import needs

pytestmark = [pytest.mark.swarm, pytest.mark.slow]


def with_all(witness, count):
    since = time.time()
    return witness.wait_for("step", lambda event: event["time"] > since and event["trainers"] == count)


@pytest.mark.parametrize("sync", ["gradients", "local"])
def test_a_member_that_freezes_or_dies_in_an_exchange_restarts_nothing(swarm, sync):
    options = {"seconds": 0.05, "env": FAULTY}
    first = swarm.script("first", rounds={"target_batch_size": 64, "sync": sync}, **options)
    second, reducer = (swarm.script(name, peer=first.address, **options) for name in ("second", "reducer"))
    client = swarm.script("client", peer=first.address | {"client_mode": True}, **options)
    for victim, kind, phase in ((client, "freeze", "exchanging"), (reducer, "kill", "reducing")):
        with_all(first, 4)
        victim.arm(kind, phase=phase)
        struck = wait_until(victim.fired, "the fault")[0]
        step = first.wait_for("step", lambda event, struck=struck: event["time"] > struck and event["trainers"] == 3)
        assert step["time"] - struck < 5  # averaging_expiration is 15
        assert not [event for event in first.events("round_failed") if struck < event["time"] < step["time"]]
        victim.signal_tree(signal.SIGCONT)
    second.wait_for_step(step["step"] + 2)
    assert_one_history(first, second, client)


@needs("ip", "tc", root=True)
def test_a_thin_uplink_sends_portions_and_a_thin_downlink_gives_up_with_the_figures(swarm):
    with Hosts(["first", "second", "third", "thin", "far"]) as hosts:
        swarm.launcher, options = hosts.launcher, {"seconds": 0.05, "width": 640}
        hosts.limit("thin", 1, 1000)
        hosts.limit("far", 100, 0.5)
        at = {name: {"host_maddrs": [f"/ip4/{hosts.address(name)}/tcp/0"]} for name in hosts.names}
        rounds = {"target_batch_size": 256, "sync": "local", "compression": "fp16"}
        first = swarm.script("first", rounds=rounds, peer=at["first"], **options)
        others = [swarm.script(name, peer=first.address | at[name], **options) for name in ("second", "third")]
        with_all(first, 3)
        thin, far = (swarm.script(name, peer=first.address | at[name], **options) for name in ("thin", "far"))

        told = thin.wait_for("advice", lambda event: "It sends the rest in later steps" in event["message"])
        counted = thin.wait_for("step", lambda event: event["step"] > told["step"] + 3 and event["own_samples"])
        assert counted["exchange_seconds"] < 3  # a whole contribution would take 7
        status = swarm.start("status", [*hosts.launcher("second"), *POTLUCK, "status", *flags(first.address)])
        assert "uplink too slow" in status.finish().output

        assert re.search(r"it fetches 0\.[345]\d? Mbit.s, and a step of 0\.9", far.wait_for("outpaced")["message"])
        assert_one_history(first, *others, thin)
