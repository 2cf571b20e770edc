"""Reading multiaddrs. hivemind's own parser would import torch, which takes seconds."""

import ipaddress
import re

import base58

_MULTIADDR = re.compile(
    r"/(?P<family>ip4|ip6|dns|dns4|dns6)/(?P<host>[\w.:-]+)"
    r"/(?:tcp/(?P<tcp>\d+)(?:/ws)?|udp/(?P<udp>\d+)/quic(?:-v1)?)"
    r"(?:/p2p/\w+/p2p-circuit)?(?:/p2p/(?P<peer>\w+))?",
    re.ASCII,
)
_LOCAL_NETWORKS = [
    ipaddress.ip_network(network)
    for network in (
        "10.0.0.0/8",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "169.254.0.0/16",
        "100.64.0.0/10",
        "fc00::/7",
        "fe80::/10",
    )
]


def _parse(text: str) -> re.Match[str]:
    match = _MULTIADDR.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a multiaddr such as /ip4/203.0.113.1/tcp/31337")
    family, host = match["family"], match["host"]
    try:
        if family.startswith("ip"):
            (ipaddress.IPv4Address if family == "ip4" else ipaddress.IPv6Address)(host)
    except ValueError:
        raise ValueError(f"multiaddr {text!r} has a malformed {family} address, {host}") from None
    if port_of(match) > 65535:
        raise ValueError(f"multiaddr {text!r} has a port above 65535")
    return match


def port_of(match: re.Match[str]) -> int:
    return int(match["tcp"] or match["udp"])


def check_listening(text: str) -> None:
    match = _parse(text)
    if match["peer"] or match["family"].startswith("dns"):
        raise ValueError(f"multiaddr {text!r} must be an IP address of this machine and a port, with no /p2p/ part")


def check_announced(text: str) -> None:
    match = _parse(text)
    if match["peer"] or port_of(match) == 0:
        raise ValueError(f"multiaddr {text!r} must have a port other than 0, and no /p2p/ part")


def check_peer(text: str) -> None:
    peer = text.removeprefix("/p2p/") if text.startswith("/p2p/") else _parse(text)["peer"]
    if not peer:
        raise ValueError(f"multiaddr {text!r} must end in /p2p/ and the peer's id")
    try:
        multihash = base58.b58decode(peer)
    except ValueError:
        multihash = b""
    if len(multihash) < 34 or multihash[1] != len(multihash) - 2:
        raise ValueError(f"multiaddr {text!r} has a malformed peer id; was it cut short?")


def split_peer(text: str) -> tuple[str, str]:
    """The address and the peer id in a peer's multiaddr."""
    address, _, peer = text.rpartition("/p2p/")
    return address, peer


def tcp_endpoint(text: str) -> tuple[str, int] | None:
    match = _MULTIADDR.fullmatch(text)
    return (match["host"], port_of(match)) if match and match["tcp"] and port_of(match) <= 65535 else None


def reach(text: str) -> int:
    """From how far an address can be dialled: 0 this machine, 1 its network, 2 anywhere."""
    try:
        address = ipaddress.ip_address(_parse(text)["host"])
    except ValueError:
        return 2  # a name
    return 0 if address.is_loopback else 1 if any(address in network for network in _LOCAL_NETWORKS) else 2


def on_this_machine(listening: str) -> str:
    """Where a peer that listens on this address is dialled from its own machine."""
    return listening.replace("/ip4/0.0.0.0/", "/ip4/127.0.0.1/").replace("/ip6/::/", "/ip6/::1/")


def furthest(maddrs: list[str]) -> list[str]:
    """The one or two that can be dialled from furthest away."""
    best = max(map(reach, maddrs), default=0)
    return [maddr for maddr in maddrs if reach(maddr) == best][:2]
