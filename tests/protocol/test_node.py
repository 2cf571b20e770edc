"""What a node makes of well-typed messages that no honest peer sends."""

import pytest
from msgspec.structs import replace

from potluck.peer.errors import DamagedError
from potluck.peer.network.allreduce import share_out
from potluck.peer.protocol import effects, events
from potluck.peer.protocol.manifest import Run
from potluck.peer.protocol.messages import Announce, Eviction, Profile, Status, Twins
from potluck.peer.protocol.reducers import candidates, deal_stripes
from potluck.testing.runs import KEYS, A, B, C
from potluck.testing.simulator.script import Script


@pytest.fixture
def machine():
    script = Script("gradients")
    script.play("found a\nuntil step=1")
    return script.world.machines["a"]


def ask(machine, question):
    due = machine.node.handle(events.Request(B, question), machine.world.now)
    return next(effect.answer for effect in due if isinstance(effect, effects.Reply))


def test_a_manifest_that_a_member_has_signed_is_refused(machine):
    run = machine.node.state.run
    huge = KEYS[1].sign_value(replace(run.manifest, settings=run.manifest.settings | {"outer_momentum": 10**400}))
    assert ask(machine, Announce(huge)) is False
    assert machine.node.state.run is run
    with pytest.raises(DamagedError, match="too large"):
        Run.open(huge)


def test_only_a_peers_own_key_can_evict_it(machine):
    process = machine.node.state.config.process
    forged = Eviction(process, KEYS[1].sign("eviction", str(process).encode()))
    assert ask(machine, Status(machine.profile, twins=Twins(evicted=forged))).process == process


@pytest.mark.parametrize("bandwidths", [(100, 5e-324), (1e7, 1e-9), (1e-300, 1e-300)])
def test_no_bandwidth_breaks_the_sharing_of_the_reduction(bandwidths):
    group = {peer: Profile(True, True, False, link) for peer, link in zip((A, B, C), (*bandwidths, 0), strict=True)}
    stripes = deal_stripes(candidates(group, ()), 3, 9, share_out)
    assert [part for parts, reducer in stripes for part in parts if reducer != C] == list(range(9))
