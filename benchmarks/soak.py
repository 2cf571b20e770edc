"""Four trainers and an auxiliary peer, each on a host of its own, with a kill, freeze or partition every 20 s or so.

Usage: soak.py [MINUTES [SEED]]. Half the time goes to each sync mode. Apart from the batch, all settings are defaults.
"""

import collections
import itertools
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from potluck.peer.checkpoint.archive import Archive
from potluck.testing.namespaces import Hosts
from potluck.testing.startup import FAULTY
from potluck.testing.swarm import Swarm

TRAINERS = ["founder", "second", "third", "fourth"]
PHASES = ["collecting", "preparing", "exchanging", "reducing", "exchanged"]


class Soak:
    def __init__(self, sync, swarm, hosts, chance):
        self.swarm, self.hosts, self.chance = swarm, hosts, chance
        self.delays = collections.defaultdict(list)
        swarm.launcher = hosts.launcher
        listen = {name: {"host_maddrs": [f"/ip4/{hosts.address(name)}/tcp/0"]} for name in hosts.names}
        rounds, options = {"target_batch_size": 128, "sync": sync}, {"batch_sizes": [8], "seconds": 0.2, "env": FAULTY}
        self.peers = {"founder": swarm.script("founder", rounds=rounds, peer=listen["founder"], **options)}
        address = self.peers["founder"].address
        self.peers["aux"] = swarm.command(
            "aux", "aux", **address, **listen["aux"], assist_in_averaging=True, env=FAULTY
        )
        for name in TRAINERS[1:]:
            self.peers[name] = swarm.script(name, peer=address | listen[name], **options)
        self.wait_until_together()

    def wait_until_together(self):
        began = time.time()
        for peer in self.peers.values():
            peer.wait_for("step", lambda event: event["time"] > began and event["trainers"] == len(TRAINERS))
        return time.time() - began

    def strike(self, kind):
        if kind == "partition":
            self.hosts.split(self.chance.sample(list(self.peers), self.chance.randint(1, 2)))
            time.sleep(self.chance.uniform(5, 30))
            self.hosts.split(())
            return self.delays["partition: seconds to heal"].append(self.wait_until_together())
        steps = self.peers["aux"].events("step")
        ids = {peer.wait_for("ready")["peer_id"]: name for name, peer in self.peers.items()}
        name = ids[steps[-1]["leader"]] if self.chance.random() < 0.5 else self.chance.choice(list(self.peers))
        victim, witness = self.peers[name], next(self.peers[other] for other in TRAINERS if other != name)
        victim.arm(kind, phase=self.chance.choice(PHASES))
        time.sleep(self.chance.uniform(10, 25) if kind == "freeze" else 8)
        struck, until = victim.fired(), time.time()
        victim.arm()
        if struck and kind == "kill":
            self.peers[name] = self.swarm.again(victim)
        victim.signal_tree(signal.SIGCONT)
        self.wait_until_together()
        if struck:
            times = [event["time"] for event in witness.events("step") if event["time"] > struck[0] - 3]
            gaps = [b - a for a, b in itertools.pairwise(times) if a < until]
            self.delays[f"{kind}: longest gap between steps"].append(max(gaps, default=0))

    def report(self):
        for name in TRAINERS:
            self.peers[name].stop_script()
        self.peers["aux"].stop()
        histories = [Archive.open(peer.folder / "state.zip").history for peer in self.peers.values()]
        final = max(histories, key=lambda history: history.step)
        events = [event for peer in self.peers.values() for event in peer.all_events()]
        digests, samples = collections.defaultdict(set), {}
        for event in events:
            if event["event"] == "step":
                digests[event["id"]].add(event["digest"])
                samples[event["id"]] = event["samples"]
        lasting = sum(not final.holds(history.step, history.head.id) for history in histories)
        lasting += sum(len(seen) > 1 for seen in digests.values())
        computed = sum((self.peers[name].folder / "computed").stat().st_size for name in TRAINERS)
        kept = final.head.record.total_samples / computed
        print(f"  steps committed {final.step}, and {len(samples) - final.step} on branches that were given up")
        print(f"  lasting disagreements {lasting}; work kept {kept:.1%}")
        for what, seconds in sorted(self.delays.items()):
            print(
                f"  {what}: median {sorted(seconds)[len(seconds) // 2]:.1f}, most {max(seconds):.1f}, of {len(seconds)}"
            )
        return not lasting and kept >= 0.9


minutes, seed = float(sys.argv[1]) if sys.argv[1:] else 20, int(sys.argv[2]) if sys.argv[2:] else 0
passed = True
for sync in ("gradients", "local"):
    with tempfile.TemporaryDirectory() as root, Hosts([*TRAINERS, "aux"]) as hosts:
        swarm, chance = Swarm(Path(root)), random.Random(f"{seed} {sync}")
        try:
            soak, end = Soak(sync, swarm, hosts, chance), time.monotonic() + 30 * minutes
            while time.monotonic() < end:
                soak.strike(chance.choice(["kill", "kill", "freeze", "partition"]))
                time.sleep(chance.uniform(2, 6))
            print(f"sync: {sync}")
            passed &= soak.report()
        except AssertionError:
            print(swarm.outputs())
            raise
        finally:
            swarm.close()
            sys.stdout.flush()
sys.exit(not passed)
