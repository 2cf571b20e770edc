"""`potluck aux --relay_only`: a network process with no replica behind it, and no torch in this process."""

from typing import Any

from potluck.peer.config.arguments import AuxiliaryPeerArguments, CollaborativeArguments
from potluck.peer.config.roles import RELAY_FLAGS
from potluck.peer.errors import UsageError
from potluck.peer.runtime.bootstrap import Bootstrap


def serve_relay(values: dict[str, Any]) -> None:
    if idle := sorted(name for name, value in values.items() if name not in RELAY_FLAGS and value is not None):
        raise UsageError(f"{'a config' if 'operand' in idle else idle[0]} has no effect with relay_only; leave it out")
    with Bootstrap(AuxiliaryPeerArguments.pick(values), CollaborativeArguments(), trains=False) as bootstrap:
        bootstrap.relay()
