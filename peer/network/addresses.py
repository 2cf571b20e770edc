"""The addresses that a peer remembers across restarts: its own ports, and where it last saw others."""

import contextlib
import errno
import math
import socket
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from potluck.peer.config import multiaddrs
from potluck.peer.errors import UsageError
from potluck.peer.storage import files

_MOST_PEERS = 2048  # twice the largest group
_MOST_STABLE = 64  # of those, the ones that have been in touch the longest stay however many others come
_SAVE_SECONDS = 60  # between writes that only bring the order up to date
_RELEASE_SECONDS = 4  # the p2pd of a peer that was killed a moment ago may still hold its port


class _Saved(msgspec.Struct):
    ports: dict[str, int] = {}
    peers: dict[str, tuple[str, ...]] = {}  # the last in touch comes last
    seconds_in_touch: dict[str, float] = {}
    own: list[str] = []
    entrances: list[str] = []


class AddressBook:
    """The book orders peers by when they were last in touch. Those that pass by never push out one that stays."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = _Saved()
        self._dirty = False
        self._present: list[str] = []
        self._touched_at = time.monotonic()
        self._order_saved_at = -math.inf
        self.initial: dict[str, tuple[str, ...]] = {}  # the user's word, which no peer's can replace
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # all of it can be learnt again
            self._saved = msgspec.json.decode(path.read_bytes(), type=_Saved)

    def peers(self) -> list[str]:
        """The initial peers, then those that are in touch now, then those that were most recently."""
        return list(dict.fromkeys([*self.initial, *reversed(self._saved.peers)]))

    def of(self, peer: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, [*self.initial.get(peer, ()), *self._saved.peers.get(peer, ())])))[:16]

    def forget(self, peer: str) -> None:
        self._saved.peers.pop(peer, None)
        self._saved.seconds_in_touch.pop(peer, None)

    @property
    def entrances(self) -> list[str]:
        return self._saved.entrances

    def learn(self, addresses: Mapping[str, Sequence[str]]) -> None:
        known = self._saved.peers
        for peer, found in addresses.items():
            if found and known.get(peer) != tuple(found):
                known.pop(peer, None)
                known[peer] = tuple(found)
                self._dirty = True
        self._put_present_first()
        if (surplus := len(known) - _MOST_PEERS) > 0:
            stable = dict(Counter(self._saved.seconds_in_touch).most_common(_MOST_STABLE))
            for peer in [peer for peer in known if peer not in stable][:surplus]:
                self.forget(peer)

    def touch(self, peers: Iterable[str]) -> None:
        """Notes all the peers that are in touch now. It is called every few seconds."""
        now, seconds = time.monotonic(), self._saved.seconds_in_touch
        present = [peer for peer in peers if peer in self._saved.peers]
        for peer in set(present).intersection(self._present):
            seconds[peer] = seconds.get(peer, 0.0) + now - self._touched_at
        self._present = sorted(present, key=lambda peer: seconds.get(peer, 0.0))
        self._touched_at = now
        self._put_present_first()
        if present and now - self._order_saved_at > _SAVE_SECONDS:
            self._order_saved_at = now
            self._dirty = True

    def _put_present_first(self) -> None:
        known = self._saved.peers
        for peer in self._present:
            if peer in known:
                known[peer] = known.pop(peer)

    def note_own(self, maddrs: list[str], entrances: list[str]) -> None:
        self._saved.own = maddrs
        self._saved.entrances = entrances
        self._dirty = True
        self.save()

    def maddrs(self) -> tuple[list[str], list[str]]:
        """This peer's own, and those of the others."""
        return self._saved.own, [f"{address}/p2p/{peer}" for peer in self.peers() for address in self.of(peer)]

    def save(self) -> None:
        if self._dirty:
            files.write(self._path, msgspec.json.encode(self._saved), durable=False)
            self._dirty = False

    def with_port(self, host_maddr: str) -> str:
        """Fills in port 0 with last time's port, so that the printed line goes on working."""
        endpoint = multiaddrs.tcp_endpoint(host_maddr)
        if endpoint is None:
            return host_maddr
        host, asked = endpoint
        port = asked or self._saved.ports.get(host_maddr, 0)
        try:
            port = _free_port(host, port)
        except OSError as error:
            if asked or not port:
                cause = str(error.strerror).partition(" (while")[0]
                raise UsageError(f"host_maddrs: cannot listen on {host_maddr}: {cause}") from None
            del self._saved.ports[host_maddr]
            return self.with_port(host_maddr)
        self._saved.ports[host_maddr] = port
        self._dirty = True
        self.save()
        return host_maddr.replace(f"/tcp/{asked}", f"/tcp/{port}")


def _free_port(host: str, port: int) -> int:
    """p2pd sets SO_REUSEPORT, so it would share a taken port in silence."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                return int(probe.getsockname()[1])
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.1)
