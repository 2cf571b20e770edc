"""`potluck aux`."""

from typing import Any

from potluck.peer.config.arguments import AuxiliaryPeerArguments
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.signals import Stop
from potluck.peer.startup import slow_imports
from potluck.peer.training.peer_config import PeerConfig


def aux(values: dict[str, Any], stop: Stop) -> None:
    args = AuxiliaryPeerArguments.pick(values)
    if args.relay_only:
        from potluck.aux.relay import serve_relay

        return serve_relay(values)
    preflight = None
    if args.repo_url:
        from potluck.aux.hub.preflight import Preflight

        preflight = Preflight(args)
        preflight.restore_if_lost()
    peer_config = PeerConfig.of(values, AuxiliaryPeerArguments)
    if preflight:
        preflight.check_writable()
    with Bootstrap(args, peer_config.collab_args, trains=False) as bootstrap:
        with slow_imports():
            from potluck.aux.main import serve

        serve(peer_config, args, bootstrap, stop, preflight.check_same_run if preflight else None)
