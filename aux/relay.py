"""`potluck aux --relay_only`: a network process with no replica behind it, and no torch in this process."""

from typing import Any

from potluck.peer.errors import UsageError
from potluck.peer.network import ipc
from potluck.peer.optimizer.membership import Membership
from potluck.peer.protocol.manifest import Run
from potluck.peer.settings import multiaddrs
from potluck.peer.settings.arguments import AuxiliaryPeerArguments, CollaborativeArguments
from potluck.peer.settings.roles import RELAY_FLAGS


def serve_relay(values: dict[str, Any]) -> None:
    if idle := sorted(name for name, value in values.items() if name not in RELAY_FLAGS and value is not None):
        raise UsageError(f"{'a config' if 'operand' in idle else idle[0]} has no effect with relay_only; leave it out")
    with Membership(AuxiliaryPeerArguments.pick(values), CollaborativeArguments(), trains=False) as membership:
        if membership.connect():
            _begin(membership, first=True)
        else:
            where = " ".join(multiaddrs.furthest(membership.maddrs))
            text = f"Waiting for a member. Restart the founder's peer with: --initial_peers {where}"
            membership.events.emit("waiting", text, warning=True, maddrs=membership.maddrs)
        while True:
            note = membership.link.inbox.get()
            if isinstance(note, ipc.Amended | ipc.Connected) and note.manifest:
                first, membership.run = membership.run is None, Run.open(note.manifest)
                if first or isinstance(note, ipc.Connected):
                    _begin(membership, first=first)
            elif note:
                membership.report(note)


def _begin(membership: Membership, *, first: bool) -> None:
    assert membership.run is not None
    membership.link.send(
        ipc.Begin(membership.run.signed, membership.invite.token if membership.invite else None, None, {})
    )
    if first:
        membership.settle_in()
        membership.events.emit("ready", maddrs=membership.maddrs, peer_id=membership.key.peer_id)
        membership.invitation().show()
