"""Hosts in network namespaces of our own, on a switch that can be split in two. Needs root and iproute2."""

import contextlib
import os
import subprocess


class Hosts:
    def __init__(self, names):
        self.names, self._prefix = list(names), f"potluck{os.getpid()}"

    def _ip(self, name, line):
        subprocess.run(["ip", "-n", f"{self._prefix}-{name}", *line.split()], check=True)

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            for name in ("switch", *self.names):
                subprocess.run(["ip", "netns", "add", f"{self._prefix}-{name}"], check=True)
                cleanup.callback(subprocess.run, ["ip", "netns", "delete", f"{self._prefix}-{name}"])
            for side in (0, 1):
                self._ip("switch", f"link add side{side} up type bridge")
            for number, name in enumerate(self.names):
                self._ip("switch", f"link add port{number} up type veth peer name eth0 netns {self._prefix}-{name}")
                for line in (f"address add {self.address(name)}/24 dev eth0", "link set eth0 up", "link set lo up"):
                    self._ip(name, line)
            self.split(())
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def address(self, name):
        return f"10.77.0.{self.names.index(name) + 1}"

    def launcher(self, name):
        return ["ip", "netns", "exec", f"{self._prefix}-{name}"]

    def split(self, cut_off):
        """Packets between these hosts and the rest vanish."""
        for number, name in enumerate(self.names):
            self._ip("switch", f"link set port{number} master side{int(name in cut_off)}")
