"""The addresses that a peer remembers across restarts: its own ports, and where it last saw others."""

import contextlib
import errno
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from potluck.peer.config import multiaddrs
from potluck.peer.errors import UsageError
from potluck.peer.storage import files

_MOST_PEERS = 512
_RELEASE_SECONDS = 4  # the p2pd of a peer that was killed a moment ago may still hold its port


class _Saved(msgspec.Struct):
    ports: dict[str, int] = {}
    peers: dict[str, tuple[str, ...]] = {}
    own: list[str] = []
    entrances: list[str] = []


class AddressBook:
    def __init__(self, path: Path) -> None:
        self._path, self._saved, self._dirty = path, _Saved(), False
        self.initial: dict[str, tuple[str, ...]] = {}  # the user's word, which no peer's can replace
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # all of it can be learnt again
            self._saved = msgspec.json.decode(path.read_bytes(), type=_Saved)

    def peers(self) -> list[str]:
        """The initial peers, then those learnt of most recently."""
        return list(dict.fromkeys([*self.initial, *reversed(self._saved.peers)]))

    def of(self, peer: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, [*self.initial.get(peer, ()), *self._saved.peers.get(peer, ())])))[:16]

    def forget(self, peer: str) -> None:
        self._saved.peers.pop(peer, None)

    @property
    def entrances(self) -> list[str]:
        return self._saved.entrances

    def learn(self, addresses: Mapping[str, Sequence[str]]) -> None:
        known = self._saved.peers
        for peer, found in addresses.items():
            if found and known.get(peer) != tuple(found):
                known.pop(peer, None)
                known[peer], self._dirty = tuple(found), True
        for peer in list(known)[:-_MOST_PEERS]:
            del known[peer]

    def note_own(self, maddrs: list[str], entrances: list[str]) -> None:
        self._saved.own, self._saved.entrances, self._dirty = maddrs, entrances, True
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
        self._saved.ports[host_maddr], self._dirty = port, True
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
