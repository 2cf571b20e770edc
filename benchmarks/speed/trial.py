"""A swarm of one system on hosts of its own, and what is measured of it."""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from links import Links
from systems import PORT

from potluck.testing.swarm import Swarm, wait_until

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PACE = 0.25
HOME = (20, 100)  # Mbit/s up and down
_ENVIRONMENTS = {"DiLoCo": "torchft", "Flower": "flower"}  # in build/
_NO_TELEMETRY = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "TORCHFT_USE_OTEL": "false"}


class Loopback:
    """In place of links, for what does not depend on them. A namespace's small packets cost CPU time of their own."""

    def launcher(self, name):
        return []

    def address(self, name):
        return "127.0.0.1"

    def limit(self, name, up, down):
        pass


class Trial(contextlib.ExitStack):
    def __init__(self, peers=4, link=HOME, *, aux_link=None, round_trip=0.0, warm=True, loopback=False):
        super().__init__()
        self.names = [f"peer{rank}" for rank in range(peers)]
        self.limits = dict.fromkeys(self.names, link) | ({"aux": aux_link} if aux_link else {})
        self._loopback = loopback
        self._round_trip, self._warm, self.peers = round_trip, warm, []

    def __enter__(self):
        root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.links = Loopback() if self._loopback else self.enter_context(Links(self.limits))
        if self._round_trip:
            self.links.delay(self._round_trip)
        self.swarm = Swarm(root, self._warm)
        self.swarm.launcher = self.links.launcher
        self.callback(self.swarm.close)
        self.push(lambda kind, *_: kind and print(self.swarm.outputs()))
        return self

    def command(self, name, *words, **settings):
        return self.swarm.command(name, *words, host_maddrs=[f"/ip4/{self.links.address(name)}/tcp/0"], **settings)

    def start(self, system, workload, settings, *, paces=None, clients=0, aux=None, later=0, **more):
        """Returns once every trainer has joined, but for those to `add` later. Until `go`, no link is limited."""
        self._system, self._paces, first = system, paces or [PACE] * len(self.names), None
        python, env = sys.executable, {}
        if system in _ENVIRONMENTS:
            python = str(ROOT / "build" / _ENVIRONMENTS[system] / "bin/python")
            env = {"PYTHONPATH": os.fspath(ROOT)} | _NO_TELEMETRY
        if system == "Flower":
            first = f"{self.links.address('aux')}:{PORT}"
            words = (HERE / "flower_server.py", first, len(self.names), settings["rounds"])
            server = self.swarm.start("aux", [*self.links.launcher("aux"), python, *map(str, words)], env)
            wait_until(lambda: "gRPC server running" in server.output, "Flower's server")

        def add(rank):
            name = self.names[rank]
            place = {"folder": str(self.swarm.root / name), "host": self.links.address(name), "first": first}
            place |= {"rank": rank, "peers": len(self.names)}
            own = {"client_mode": True} if rank >= len(self.names) - later - clients else {}
            order = {"system": system, "workload": workload, "seconds": self._paces[rank], "place": place}
            order = json.dumps(order | {"settings": settings | own, **more})
            command = [*self.links.launcher(name), python, str(HERE / "trainer.py"), order]
            self.peers.append(self.swarm.start(name, command, env))

        self.add = add
        for rank in range(len(self.names) - later):
            add(rank)
            first = first or self._wait_for(self.peers[0], len)[0]["address"]
        for peer in self.peers:
            self._wait_for(peer, len)
        if system == "Potluck" and "aux" in self.limits:
            own = {"assist_in_averaging": True, "bandwidth": self.limits["aux"][0]} | (aux or {})
            self.aux = self.command("aux", "aux", **first, **own)
            self.aux.wait_for("ready")
        return self

    def go(self):
        for name, link in self.limits.items():
            if link:
                self.links.limit(name, *link)
        (self.swarm.root / "go").touch()
        return self

    def trace(self, peer):
        path = peer.folder / "trace.jsonl"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def _wait_for(self, peer, condition):
        def met():
            assert peer.process.poll() is None, f"{peer.folder.name} has ended"
            time.sleep(0.3)
            return condition(trace := self.trace(peer)) and trace

        return wait_until(met, peer.folder.name, timeout=900)

    def measure(self, rounds, skip=2):
        """Over whole rounds, after the first few. Bytes are those of each trainer in a round."""
        self._wait_for(self.peers[0], lambda trace: len(trace) > 1 and trace[-1][1] >= skip + rounds)
        time.sleep(0.5)
        figures = {}
        if self._system == "Potluck":
            steps = self.peers[0].events("step")[skip - 1 : skip + rounds]
            since, until, batches = steps[0]["time"], steps[-1]["time"], sum(step["samples"] for step in steps[1:])
            figures["exchange"] = statistics.mean(step["exchange_seconds"] for step in steps[1:])
            figures["fewest_trainers"] = min(step["trainers"] for step in steps[1:])
            figures["failed_rounds"] = len(self.peers[0].events("round_failed"))
        else:  # every batch counts, used or not, which flatters a baseline
            traces = [self.trace(peer)[1:] for peer in self.peers]
            since, until = (next(at for at, done in traces[0] if done >= goal) for goal in (skip, skip + rounds))
            batches = sum(since < at <= until for trace in traces for at, _ in trace)
        traffic = {name: [total / rounds for total in self.links.traffic(name, since, until)] for name in self.limits}
        return figures | {
            "goodput": batches / (until - since) / sum(1 / max(pace, 1e-9) for pace in self._paces),
            "round": (until - since) / rounds,
            "sent": [traffic[name][0] for name in self.names],
            "received": [traffic[name][1] for name in self.names],
            "aux_traffic": sum(traffic.get("aux", ())),
        }
