"""What we rely on inside hivemind is still there."""

import asyncio
import inspect

import pytest
from hivemind.p2p import P2P, PeerID

from potluck.peer.auth.keyring import load_key
from potluck.peer.network import daemon
from potluck.peer.network.transport import Transport


@pytest.mark.parametrize(
    ("ours", "theirs", "name"),
    [
        (Transport, P2P, "_call_unary_protobuf_handler"),
        (Transport, P2P, "_add_protobuf_unary_handler"),
        (daemon._PeerTransport, P2P, "_make_process_args"),
    ],
)
def test_hivemind_still_calls_what_we_override(ours, theirs, name):
    assert len(inspect.signature(vars(ours)[name]).parameters) == len(inspect.signature(vars(theirs)[name]).parameters)
    assert f"self.{name}(" in inspect.getsource(theirs)


def test_hivemind_still_has_the_private_names_that_we_read(tmp_path):
    key = load_key(tmp_path / "key")

    async def start_and_kill():
        transport = await Transport.create(identity_path=str(tmp_path / "key"), nat_port_map=False, auto_nat=False)
        try:
            assert str(transport.peer_id) == key.peer_id
            assert str(transport._visible_maddrs[0]).startswith("/ip4/127.0.0.1/")
            assert callable(transport._client.connect)
            transport._child.kill()
            await asyncio.wait_for(transport.wait_until_broken(), 30)
        finally:
            await transport.shutdown()

    asyncio.run(start_and_kill())


def test_an_identity_made_by_hivemind_is_read(tmp_path):
    P2P.generate_identity(str(tmp_path / "key"))
    assert load_key(tmp_path / "key").peer_id == str(PeerID.from_identity((tmp_path / "key").read_bytes()))
