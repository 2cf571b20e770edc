"""`potluck peer`."""

from typing import Any

from potluck.peer.config.arguments import HFTrainerArguments, TrainingPeerArguments
from potluck.peer.errors import UsageError
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.launcher import Place
from potluck.peer.runtime.signals import Stop
from potluck.peer.startup import slow_imports
from potluck.peer.training.peer_config import PeerConfig


def peer(values: dict[str, Any], stop: Stop) -> None:
    place = Place.here()
    args = HFTrainerArguments.pick(values)
    if place.size > 1 and args.num_tpus:
        raise UsageError("num_tpus drives its devices from one process: start it without a launcher")
    if place.rank:
        with slow_imports():
            from potluck.peer.training.ranks import assist

        return assist(args, place)
    peer_config = PeerConfig.of(values, TrainingPeerArguments)
    with Bootstrap(peer_config.peer_args, peer_config.collab_args, trains=args.do_train) as bootstrap:
        with slow_imports():
            from potluck.peer.training.loop import train

        train(peer_config, bootstrap, place, stop)
