"""Real peers on thin links, in a run whose leader chooses the density and the fragment of each step."""

import signal

import pytest
from safetensors.torch import load_file

from potluck.peer.checkpoint.archive import Archive
from potluck.testing.namespaces import Hosts
from potluck.testing.swarm import assert_one_history
from potluck.testing.toy import Toy, loss_at

from support.accelerator import ON_DEVICE
from support.marks import needs

pytestmark = [pytest.mark.swarm, pytest.mark.slow]


@needs("ip", "tc", root=True)
def test_fragments_keep_the_weights_equal_through_a_join_and_a_kill(swarm):
    with Hosts(["first", "device", "late"]) as hosts:
        swarm.launcher = hosts.launcher
        for name in hosts.names:
            hosts.limit(name, 4, 100)
        at = {name: {"host_maddrs": [f"/ip4/{hosts.address(name)}/tcp/0"]} for name in hosts.names}
        link, options = {"bandwidth": 4}, {"seconds": 0.5, "width": 512, "shard_bytes": 2**18, "sgd": True}
        rounds = link | {"sync": "local", "target_batch_size": 8, "sparse_top_k": "auto"}
        first = swarm.script("first", rounds=rounds, peer=at["first"], **options)
        device = swarm.script("device", rounds=link, peer=first.address | at["device"], env=ON_DEVICE, **options)
        device.wait_for("step", lambda event: event["own_samples"])
        late = swarm.script("late", rounds=link, peer=first.address | at["late"], **options)
        joined = late.wait_for("step", lambda event: event["own_samples"])["step"]
        late.wait_for_step(joined + 4)
        late.signal_tree(signal.SIGKILL)
        again = swarm.again(late)
        resumed = again.wait_for("step", lambda event: event["own_samples"])["step"]
        first.wait_for_step(resumed + 8)
        for peer in (first, device, again):
            peer.stop_script()
    assert_one_history(first, device, late, again)
    assert not [event for peer in (first, device, again) for event in peer.events("repair") + peer.events("offence")]
    records = [step.record for step in Archive.open(first.folder / "state.zip").history.latest()]
    assert any(record.layout.fragment and record.gain > 1.5 for record in records if record.layout)
    model = Toy(batch_norm=True, width=512)
    before, _ = loss_at(model, range(512))
    model.load_state_dict(load_file(first.folder / "final.safetensors"))
    assert loss_at(model, range(512))[0] < before
