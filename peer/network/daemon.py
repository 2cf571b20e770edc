"""How p2pd is started."""

from typing import Any

from hivemind.p2p import P2P, P2PDaemonError

from potluck.peer.errors import PotluckError, one_line
from potluck.peer.network.gate import Gate
from potluck.peer.settings.arguments import BasePeerArguments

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


class _PeerGate(Gate):
    @staticmethod
    def _make_process_args(*args: Any, **flags: Any) -> Any:
        # Looking for more relays than the one named, it would wait three minutes before it used that.
        return P2P._make_process_args(*args, **flags, relayService=False, relayDiscovery=False)


class _RelayGate(Gate):
    @staticmethod
    def _make_process_args(*args: Any, **flags: Any) -> Any:
        return P2P._make_process_args(*args, **flags, **_RELAY_SERVICE)


def options(args: BasePeerArguments, *, relays: bool, relay: str | None) -> dict[str, Any]:
    return {
        "announce_maddrs": args.announce_maddrs,
        "no_listen": args.client_mode,
        "use_ipfs": args.use_ipfs,
        # libp2p's own DHT is not behind the gate, and would tell strangers our members.
        "dht_mode": "server" if args.use_ipfs and not args.client_mode else "client",
        "force_reachability": "public" if relays else "private" if relay else None,
        "use_auto_relay": bool(relay),
        "trusted_relays": [relay] if relay else None,
        "auto_nat": False,
        "nat_port_map": False,
        "check_if_identity_free": False,
        "startup_timeout": _START_SECONDS,
    }


async def start(args: BasePeerArguments, identity: str, listen: list[str], *, relays: bool, relay: str | None) -> Gate:
    kind = _RelayGate if relays else _PeerGate
    try:
        gate: Gate = await kind.create(
            identity_path=identity, host_maddrs=listen or None, **options(args, relays=relays, relay=relay)
        )
    except P2PDaemonError as error:
        raise PotluckError(f"the libp2p daemon did not start: {one_line(error)}") from None
    gate.finds_by_id = args.use_ipfs
    return gate
