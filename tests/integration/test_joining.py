"""Peers find one swarm, or are told why they cannot."""

import asyncio
import contextlib
import shutil
import socket

import msgspec
import pytest

from potluck.peer.auth.admission import Credentials
from potluck.peer.auth.keyring import load_key
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.config.multiaddrs import split_peer, tcp_endpoint
from potluck.peer.network.addresses import AddressBook
from potluck.peer.network.dht import Dht
from potluck.peer.network.service import Service
from potluck.peer.network.transport import Transport
from potluck.peer.protocol.invites import Invite
from potluck.peer.protocol.messages import AskSnapshots, Parcel, Presence, Snapshots, WantSnapshot
from potluck.testing.runs import A
from potluck.testing.startup import FAULTY
from potluck.testing.swarm import LOOPBACK, assert_one_history

pytestmark = [pytest.mark.swarm, pytest.mark.slow]


@contextlib.asynccontextmanager
async def guest_of(host, folder):
    """A member that is nothing but a transport. Gives that, its key, the run, and the host's id."""
    key, run = load_key(folder / "key"), Archive.open(host.folder / "journal" / "snapshot.zip").run
    book, (address, peer) = AddressBook(folder / "addresses"), split_peer(host.address["initial_peers"][0])
    book.initial[peer] = (address,)
    quiet = {"nat_port_map": False, "auto_nat": False, "check_if_identity_free": False}
    transport = await Transport.create(identity_path=str(folder / "key"), host_maddrs=LOOPBACK, **quiet)
    try:
        await transport.open(Credentials(key.peer_id, Invite.parse(host.address["invite"]), run, "0"), book)
        yield transport, key, run, peer
    finally:
        await transport.shutdown()
    await transport._child.wait()


async def come_and_go(host, folder):
    """Enters the run and its DHT, and leaves behind a port that never answers, as a home router does."""
    async with guest_of(host, folder) as (transport, key, run, peer):
        dht = await Dht.create(transport, key, run, client_mode=False)
        await dht.introduce(peer)
        await dht.publish(Presence(transport.addresses, (0, "")), 600)  # false if the DHT has passed it on already
        assert peer in transport.admitted
    return tcp_endpoint(transport.addresses[0])


def test_joiners_arrive_together_through_an_old_and_slow_peer(swarm):
    first = swarm.script("first", rounds={"target_batch_size": 32}, seconds=0.02, env=FAULTY)
    address = first.address
    with contextlib.ExitStack() as ports:
        for number in range(20):
            endpoint = asyncio.run(come_and_go(first, swarm.root / f"gone-{number}"))
            ports.enter_context(socket.create_server(endpoint, reuse_port=True))
        closed = ports.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        nowhere = {"announce_maddrs": [f"/ip4/127.0.0.1/tcp/{closed.getsockname()[1]}"]}

        second = swarm.script("second", peer=address, seconds=0.02)  # a lone trainer would wait for the joiners
        first.wait_for("step", lambda event: event["trainers"] == 2)
        first.arm("slow")
        more = {"third": {}, "hidden": nowhere}
        joiners = [swarm.script(name, peer=address | own, seconds=0.02) for name, own in more.items()]
        first.wait_for("step", lambda event: event["trainers"] == 4)
    for joiner in joiners:
        downloaded, ready = joiner.wait_for("downloaded"), joiner.wait_for("ready")
        assert ready["step"] > downloaded["step"] + 2, "the swarm did not outpace the download"
        assert ready["time"] - downloaded["time"] < 3.5, "it waited for peers that have gone"
    assert "announce_maddrs" in joiners[1].wait_for("undialable")["message"]
    assert {event["share"] for event in joiners[1].events("step")} == {0}
    first.arm()

    peers = [first, second, *joiners]
    for peer in peers:
        (peer.folder / "leave").touch()
    assert_one_history(*[peer.stop_script() for peer in peers])
    peers = [swarm.again(peer) for peer in reversed(peers)]
    step = peers[0].wait_for("step", lambda event: event["trainers"] == 4)
    for peer in peers:
        peer.wait_for("step", lambda event: (event["id"], event["digest"]) == (step["id"], step["digest"]))


def test_a_member_cannot_make_a_donor_write_snapshots_without_end(swarm):
    first = swarm.script("first", rounds={"target_batch_size": 16}, seconds=0.05)

    async def ask_again_and_again():
        async with guest_of(first, swarm.root / "guest") as (transport, _, _, peer):
            service, answers, step = Service(transport, 10), [], 0
            for _ in range(12):
                step = max(step, (await service.ask(peer, AskSnapshots(), Snapshots, 10)).step) + 1
                async with contextlib.aclosing(service.download(peer, WantSnapshot(step), 10, 10)) as chunks:
                    async for chunk in chunks:
                        if (state := msgspec.msgpack.decode(chunk, type=Parcel).state) != "pending":
                            break
                answers.append(state)
            return answers, await service.ask(peer, AskSnapshots(), Snapshots, 10)

    first.wait_for("step")
    answers, offer = asyncio.run(ask_again_and_again())
    assert answers[:8] == ["follows"] * 8
    assert answers.count("missing") >= 3  # one can meet a snapshot that was due anyway
    assert offer.next is None
    assert len(offer.held) <= 2, "it keeps more than one snapshot for one member"
    swarm.script("second", peer=first.address).wait_for("step", lambda event: event["own_samples"])


def test_each_reason_for_not_joining_has_its_own_message(swarm):
    first = swarm.script("first", rounds={"target_batch_size": 32}, seconds=0.05)
    other = swarm.script("other", rounds={"target_batch_size": 4}, update={"total_steps": 20})
    address, maddr = first.address, first.address["initial_peers"][0]
    member = swarm.command("member", "aux", **address)

    wrong = swarm.command("wrong", "aux", **address | {"initial_peers": f"{split_peer(maddr)[0]}/p2p/{A}"})
    assert "its id is wrong" in wrong.wait_for("waiting")["message"]
    assert not wrong.stop().events("ready")

    newer = swarm.command("newer", "aux", **address, env=FAULTY | {"FAULT_PROTOCOL": "3"})
    assert "speaks protocol 2, not 3: install Potluck 0." in newer.finish(2).output

    backup = (other.finish().folder / "state.zip").read_bytes()
    assert "in another run" in swarm.command("other", "aux", initial_peers=maddr).finish(2).output
    assert (other.folder / "state.zip").read_bytes() == backup

    member.wait_for("step")
    key = shutil.copy(member.folder / "identity.key", swarm.root / "copy.key")
    twin = swarm.command("twin", "aux", **address, identity_path=key)
    assert "another running peer has this identity" in twin.finish(2).output
    member.wait_for_step(max(first.steps) + 2)
    assert_one_history(first, member)
