"""Hosts in network namespaces of our own, on a switch that can be split in two. Needs root, iproute2 and nftables."""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Container, Iterable
from typing import Self

_ROUTER = """
table ip home {{
    chain out {{ type nat hook postrouting priority srcnat; oifname "eth0" masquerade random; }}
    chain through {{
        type filter hook forward priority filter; policy drop;
        ct state established accept; iifname "lan" {allowed} accept;
    }}
}}
"""
_serials = itertools.count()


class Hosts:
    """A context in which each name is a host with an address of its own. Leaving it deletes every namespace."""

    def __init__(self, names: Iterable[str], network: str = "10.77.0") -> None:
        self.names = list(names)
        self._network = network
        self._prefix = f"potluck{os.getpid()}-{next(_serials)}"
        self._cleanup = contextlib.ExitStack()

    def _ip(self, name: str, *lines: str) -> None:
        subprocess.run(
            ["ip", "-n", f"{self._prefix}-{name}", "-batch", "-"], input="\n".join(lines), text=True, check=True
        )

    def _add(self, name: str) -> None:
        subprocess.run(["ip", "netns", "add", f"{self._prefix}-{name}"], check=True)
        self._cleanup.callback(subprocess.run, ["ip", "netns", "delete", f"{self._prefix}-{name}"])
        self._ip(name, "link set lo up")

    def __enter__(self) -> Self:
        with self._cleanup:
            for name in ("switch", *self.names):
                self._add(name)
            self._ip("switch", "link add side0 up type bridge", "link add side1 up type bridge")
            for number, name in enumerate(self.names):
                self._ip("switch", f"link add port{number} up type veth peer name eth0 netns {self._prefix}-{name}")
                self._ip(name, f"address add {self.address(name)}/24 dev eth0", "link set eth0 up")
            self.split(())
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def address(self, name: str) -> str:
        return f"{self._network}.{self.names.index(name) + 1}"

    def launcher(self, name: str) -> list[str]:
        return ["ip", "netns", "exec", f"{self._prefix}-{name}"]

    def add_home(self, name: str, router: str, only_port: int | None = None) -> None:
        """A host at 192.168.1.2 behind `router`, which masquerades and lets no connection in."""
        self._add(name)
        link = f"link add lan up type veth peer name eth0 netns {self._prefix}-{name}"
        self._ip(router, link, "address add 192.168.1.1/24 dev lan")
        self._ip(name, "address add 192.168.1.2/24 dev eth0", "link set eth0 up", "route add default via 192.168.1.1")
        rules = _ROUTER.format(allowed=f"tcp dport {only_port}" if only_port else "")
        script = "echo 1 > /proc/sys/net/ipv4/ip_forward && nft -f -"
        subprocess.run([*self.launcher(router), "sh", "-c", script], input=rules, text=True, check=True)

    def limit(self, name: str, up: float, down: float) -> None:
        """In Mbit/s. Each end queues 100 ms, or 20 packets."""
        for host, device, rate in ((name, "eth0", up), ("switch", f"port{self.names.index(name)}", down)):
            per_second = rate * 1e6 / 8
            burst, limit = max(per_second / 200, 3100), max(per_second / 10, 30_000)
            bucket = f"tbf rate {rate * 1e6:.0f}bit burst {burst:.0f} limit {limit:.0f}".split()
            subprocess.run([*self.launcher(host), "tc", "qdisc", "replace", "dev", device, "root", *bucket], check=True)

    def split(self, cut_off: Container[str]) -> None:
        """Packets between these hosts and the rest vanish."""
        self._ip(
            "switch", *(f"link set port{n} master side{int(name in cut_off)}" for n, name in enumerate(self.names))
        )
