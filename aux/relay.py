"""`potluck aux --relay_only`: a network process with no replica behind it, and no torch in this process."""

from typing import Any

from potluck.peer.config import multiaddrs
from potluck.peer.config.arguments import AuxiliaryPeerArguments, CollaborativeArguments
from potluck.peer.config.roles import RELAY_FLAGS
from potluck.peer.errors import UsageError
from potluck.peer.network import ipc
from potluck.peer.protocol import notes
from potluck.peer.protocol.manifest import Run
from potluck.peer.runtime.bootstrap import Bootstrap


def serve_relay(values: dict[str, Any]) -> None:
    if idle := sorted(name for name, value in values.items() if name not in RELAY_FLAGS and value is not None):
        raise UsageError(f"{'a config' if 'operand' in idle else idle[0]} has no effect with relay_only; leave it out")
    with Bootstrap(AuxiliaryPeerArguments.pick(values), CollaborativeArguments(), trains=False) as bootstrap:
        if bootstrap.connect():
            _begin(bootstrap, first=True)
        else:
            where = " ".join(multiaddrs.furthest(bootstrap.maddrs))
            text = f"Waiting for a member. Restart the founder's peer with: --initial_peers {where}"
            bootstrap.events.emit("waiting", text, warning=True, maddrs=bootstrap.maddrs)
        while True:
            note = bootstrap.link.inbox.get()
            if isinstance(note, notes.Amended | ipc.Connected) and note.manifest:
                first, run = bootstrap.run is None, Run.open(note.manifest)
                bootstrap.run = run.merged(bootstrap.run or run)
                if first or isinstance(note, ipc.Connected):
                    _begin(bootstrap, first=first)
            elif note:
                bootstrap.report(note)


def _begin(bootstrap: Bootstrap, *, first: bool) -> None:
    assert bootstrap.run is not None
    bootstrap.link.send(ipc.Begin(bootstrap.run.signed, bootstrap.invite.token if bootstrap.invite else None, None, {}))
    if first:
        bootstrap.settle_in()
        bootstrap.events.emit("ready", maddrs=bootstrap.maddrs, peer_id=bootstrap.key.peer_id)
        bootstrap.invitation().show()
