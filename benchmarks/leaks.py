"""A peer's memory, descriptors and shared memory over 500 good rounds and 200 failed ones."""

import tempfile
from pathlib import Path

from potluck.testing.startup import FAULTY
from potluck.testing.swarm import Swarm, wait_until


def usage(peer):
    tree = peer.tree()
    shared = sum(mapping.size for process in tree for mapping in process.memory_maps() if "/dev/shm" in mapping.path)
    memory = " + ".join(f"{process.memory_info().rss / 2**20:.1f}" for process in tree)
    return f"{memory} MiB, {sum(process.num_fds() for process in tree)} descriptors, {shared // 1024} KiB shared"


with tempfile.TemporaryDirectory() as root:
    swarm = Swarm(Path(root))
    try:
        leader = swarm.script("leader", rounds={"target_batch_size": 16, "min_trainers": 2}, seconds=0)
        member = swarm.script("member", peer=leader.address, seconds=0, env=FAULTY)
        member.wait_for("ready")
        member.arm("fail", chance=0.3)
        for steps in range(100, 701, 150):
            wait_until(lambda steps=steps: f"step {steps} " in leader.output, "more steps", timeout=600)
            print(f"after {steps} steps and {len(member.fired())} failed rounds")
            print(f"  leader {usage(leader)}\n  member {usage(member)}", flush=True)
    finally:
        swarm.close()
