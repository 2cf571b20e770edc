"""What a node looks up, from the transport's tables and the run's sizes."""

import math
from collections.abc import Collection, Mapping, Sequence

from potluck.peer.network.allreduce import Exchanges, share_out
from potluck.peer.network.host import Host
from potluck.peer.network.state_transfer import client
from potluck.peer.network.transport import Transport


class TransportEnvironment:
    """The `Environment` of a real peer."""

    host: Host
    exchanges: Exchanges

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def initial_peers(self) -> Mapping[str, Sequence[str]]:
        return self._transport.book.initial

    def known_peers(self) -> Sequence[str]:
        return self._transport.book.peers()

    def connected_peers(self) -> Collection[str]:
        return self._transport.admitted.keys()

    def addresses_of(self, peer: str) -> tuple[str, ...]:
        return self._transport.addresses if peer == self.host.state.me else self._transport.book.of(peer)

    def name_of(self, peer: str) -> str:
        transport = self._transport
        holder = transport.credentials.invite if peer == self.host.state.me else transport.admitted.get(peer)
        return holder.name if holder else self.nickname_of(peer) or f"peer {peer[-6:]}"

    def nickname_of(self, peer: str) -> str | None:
        transport = self._transport
        return transport.credentials.nickname if peer == self.host.state.me else transport.nicknames.get(peer)

    def streamed_at(self) -> float:
        return self._transport.streamed_at

    def streamed_with(self, peer: str) -> float:
        transport = self._transport
        return max(transport.streamed_from.get(peer, -math.inf), transport.streamed_to.get(peer, -math.inf))

    def downloaded_bytes(self) -> int:
        return self._transport.downloaded_bytes

    def share_out(self, parts: int, bandwidths: tuple[float, ...]) -> list[int]:
        return share_out(parts, bandwidths)

    def part_count(self) -> int:
        self.host.follow_run()
        return self.host.scheme.part_count

    def arrived(self, revision: int) -> bytes:
        return exchange.arrived() if (exchange := self.exchanges.at(revision)) else b""

    def fetched(self, revision: int, parts: Sequence[int]) -> int:
        return exchange.fetched(parts) if (exchange := self.exchanges.at(revision)) else 0

    def replay_is_cheaper(self, steps: int) -> bool:
        scheme = self.host.scheme
        return client.replay_is_cheaper(scheme, steps, self.host.state.history.head, scheme.snapshot_bytes)

    def snapshot_is_small(self) -> bool:
        return client.is_small(self.host.scheme)
