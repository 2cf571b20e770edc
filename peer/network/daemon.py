"""How p2pd is started."""

import os
from typing import Any

from hivemind.p2p import P2P, P2PDaemonError
from hivemind.utils.multiaddr import Multiaddr

from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import BasePeerArguments
from potluck.peer.errors import PotluckError, one_line
from potluck.peer.network.transport import Transport

_START_SECONDS = 60
# By default a relay cuts a connection after 30 minutes or 4 GiB, and sets 32 MiB aside for each.
_RELAY_SERVICE = {
    "relayService": True,
    "relayTimeLimit": "8760h",
    "relayDataLimit": 2**62,
    "relayBufferSize": 2**16,
    "relayMaxCircuits": 1024,
    "relayMaxReservations": 1024,
}
_RELAY_STARTS = 100
_CONNECTIONS = {"connLo": 2048, "connHi": 4096}  # p2pd would trim them from 512 to 256, and a leader has up to 1,024
# Circuit relay v2's request for a place, and relayDataLimit as the answer's protobuf spells it.
_HOP_PROTOCOL, _RESERVE, _OUR_DATA_LIMIT = "/libp2p/circuit/relay/0.2.0/hop", b"\x02\x08\x00", b"\x80" * 8 + b"\x40"


class _PeerTransport(Transport):
    @staticmethod
    def _make_process_args(*args: Any, **flags: Any) -> Any:
        # Looking for more relays than the one named, it would wait three minutes before it used that.
        return P2P._make_process_args(*args, **flags, **_CONNECTIONS, relayService=False, relayDiscovery=False)


class _RelayTransport(Transport):
    @staticmethod
    def _make_process_args(*args: Any, **flags: Any) -> Any:
        return P2P._make_process_args(*args, **flags, **_CONNECTIONS, **_RELAY_SERVICE)


def options(args: BasePeerArguments, *, relays: bool, relay: str | None) -> dict[str, Any]:
    return {
        "announce_maddrs": args.announce_maddrs,
        "no_listen": args.client_mode,
        "use_ipfs": args.use_ipfs,
        # libp2p's own DHT asks for no greeting, and would tell strangers our members.
        "dht_mode": "server" if args.use_ipfs and not args.client_mode else "client",
        "force_reachability": "public" if relays else "private" if relay else None,
        "use_relay": relays or bool(relay),
        "use_auto_relay": bool(relay),
        "trusted_relays": [relay] if relay else None,
        "auto_nat": False,
        "nat_port_map": False,
        "check_if_identity_free": False,
        "startup_timeout": _START_SECONDS,
    }


async def start(
    args: BasePeerArguments, identity: str, listen: list[str], *, relays: bool, relay: str | None
) -> Transport:
    settings = {"identity_path": identity, "host_maddrs": listen or None, **options(args, relays=relays, relay=relay)}
    try:
        transport: Transport = await (_start_relay(settings) if relays else _PeerTransport.create(**settings))
    except P2PDaemonError as error:
        raise PotluckError(f"the libp2p daemon did not start: {one_line(error)}") from None
    transport.finds_by_id = args.use_ipfs
    return transport


async def _start_relay(settings: dict[str, Any]) -> Any:
    """p2pd starts two relay services, ours and one that cuts connections at 128 KiB, and the later one stays.

    Which that is varies from start to start, so we ask it for a place, and start again until it names our limit.
    """
    os.environ["GOMAXPROCS"] = "1"  # the odds, about two in five, then do not depend on the number of cores
    nearby = Multiaddr(multiaddrs.on_this_machine(settings["host_maddrs"][0]))
    asker = await _PeerTransport.create(**options(BasePeerArguments(client_mode=True), relays=False, relay=None))
    try:
        for _ in range(_RELAY_STARTS):
            transport = await _RelayTransport.create(**settings)
            await asker._client.connect(transport.peer_id, [nearby])
            _, reader, writer = await asker._client.stream_open(transport.peer_id, [_HOP_PROTOCOL])
            writer.write(_RESERVE)
            reply = await reader.read()
            writer.close()
            await asker._client.disconnect(transport.peer_id)
            if _OUR_DATA_LIMIT in reply:
                return transport
            await transport.shutdown()
    finally:
        await asker.shutdown()
    raise PotluckError(f"the libp2p daemon did not take the relay's limits in {_RELAY_STARTS} starts")
