"""Hosts with links of a given speed, and the bytes that cross their interfaces."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from potluck.testing.namespaces import Hosts


class Links(Hosts):
    def __enter__(self):
        super().__enter__()
        for name in self.names:  # or the counters would see one header for many packets
            self._ip(name, "link set eth0 gso_max_segs 1")
        self._readings, self._closed = [], threading.Event()
        anchor = self._background(["cat"])
        counting = threading.Thread(target=self._count, args=(Path(f"/proc/{anchor.pid}/net/dev"),))
        counting.start()
        self._cleanup.callback(counting.join)
        self._cleanup.callback(self._closed.set)
        return self

    def _background(self, command):
        return self._cleanup.enter_context(
            subprocess.Popen([*self.launcher("switch"), *command], stdin=subprocess.PIPE)
        )

    def _count(self, counters):
        while not self._closed.wait(0.05):
            ports = {words[0]: words for words in map(str.split, counters.read_text().replace(":", " ").splitlines())}
            if all(f"port{number}" in ports for number in range(len(self.names))):
                rows = (ports[f"port{number}"] for number in range(len(self.names)))
                self._readings.append([time.time(), *(int(row[column]) for row in rows for column in (1, 9))])

    def traffic(self, name, since, until):
        """The bytes that a host sent and received, with their Ethernet, IP and TCP headers."""
        readings, first = np.array(self._readings), 1 + 2 * self.names.index(name)
        ends = (np.interp([since, until], readings[:, 0], readings[:, column]) for column in (first, first + 1))
        return [float(after - before) for before, after in ends]

    def when_received(self, name, count):
        readings = np.array(self._readings)
        return float(np.interp(count, readings[:, 2 + 2 * self.names.index(name)], readings[:, 0]))

    def delay(self, round_trip):
        taps = [(f"near{number}", f"far{number}") for number in range(len(self.names))]
        for number, (near, far) in enumerate(taps):
            self._ip(
                "switch",
                *(f"tuntap add {tap} mode tap" for tap in (near, far)),
                f"link add way{number} up type bridge",
                *(f"link set {device} up master way{number}" for device in (f"port{number}", near)),
                f"link set {far} up master side0",
            )
        self._background([sys.executable, Path(__file__).with_name("delay.py"), str(round_trip / 4), str(len(taps))])
