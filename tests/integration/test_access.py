"""Who gets in, and what the founder can do to a run."""

import asyncio
import base64
import re
import shlex
import signal
import stat
import time

import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from hivemind.dht.node import DHTNode
from hivemind.p2p import P2P, P2PHandlerError, PeerID
from msgspec import msgpack

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.network.service import Service
from potluck.peer.protocol.messages import AskManifest, Hello, WantSnapshot
from potluck.testing.swarm import assert_one_history

from support.commands import as_founder

pytestmark = pytest.mark.swarm


async def try_everything_as_a_stranger(maddr, run):
    dht_key = f"my-model.{run.id[:16]}.presence"
    p2p = await P2P.create([maddr], nat_port_map=False, auto_nat=False)
    try:
        told = []

        async def claim_to_belong(request, _):
            told.append(request.value)
            return BytesValue(value=msgpack.encode(Hello(1, "0", run=run.id)))

        for name in ("potluck.hello", "potluck.who"):
            await p2p.add_protobuf_handler(name, claim_to_belong, BytesValue)
        dht = await DHTNode.create(p2p=p2p, initial_peers=[maddr], ensure_bootstrap_success=False)
        assert await dht.get(dht_key, latest=True) is None
        assert not await dht.store(dht_key, b"x", time.time() + 60, subkey="me", exclude_self=True)
        stub = Service.get_stub(p2p, PeerID.from_base58(maddr.rpartition("/")[2]))
        with pytest.raises(P2PHandlerError):
            await stub.rpc_ask(BytesValue(value=msgpack.encode(AskManifest())))
        with pytest.raises(P2PHandlerError):
            await p2p.call_protobuf_handler(stub._peer, "potluck.hello", BytesValue(value=bytes(2**20)), BytesValue)
        for call, request in (
            (stub.rpc_download, BytesValue(value=msgpack.encode(WantSnapshot()))),
            (stub.rpc_upload, BytesValue()),
        ):
            try:
                received = [message async for message in await call(request)]
            except ConnectionError:
                received = []
            assert received == []
        assert set(told) == {b""}
    finally:
        await p2p.shutdown()


def test_only_the_invited_get_in_and_only_while_they_are_invited(swarm, hub):
    by_account, rounds = {"authorize": True, "invite_repo": "lab/run"}, {"target_batch_size": 32}
    founder = swarm.script("founder", rounds=rounds, peer=by_account, seconds=0.05, env={"HF_TOKEN": "owner"})
    address = {"initial_peers": founder.address["initial_peers"]}
    member = swarm.script("member", peer=address | by_account, seconds=0.05, env={"HF_TOKEN": "member"})
    stranger = swarm.command("stranger", "aux", **address, **by_account, env={"HF_TOKEN": "other"})
    assert "the Hub refuses lab/run" in stranger.finish(2).output
    assert hub.private
    member.wait_for("step", lambda event: event["own_samples"])

    token = shlex.split(as_founder(founder, "invite", "--name", "Ada L.", "--expires", "7d"))[-1]
    ada = swarm.script("ada", peer=address, seconds=0.05, env={"POTLUCK_INVITE": token})
    assert founder.wait_for("step", lambda event: event["trainers"] == 3)["credit"].keys() == {
        "founder",
        "guest",
        "Ada L.",
    }

    run = Archive.open(founder.folder / "journal" / "snapshot.zip").run
    asyncio.run(try_everything_as_a_stranger(address["initial_peers"][0], run))

    assert "there are: Ada L., guest" in as_founder(founder, "revoke", "ada", status=2)
    assert "only the founder" in as_founder(ada, "invite", "eve", status=2)
    as_founder(founder, "revoke", "Ada L.")
    revoked = founder.wait_for("amended")["time"]
    assert ada.process.wait(60) == 1
    assert "the founder has revoked the invite of Ada L." in ada.output
    founder.wait_for_step(max(founder.steps) + 3)
    assert not any(
        "Ada L." in event["credit"] for event in [e for e in founder.events("step") if e["time"] > revoked][2:]
    )
    assert "revoked" in swarm.command("again", "aux", **address, invite=token).finish(2).output
    expired = shlex.split(as_founder(founder, "invite", "Ada L.", "--expires", "0s"))[-1]
    assert "has expired" in swarm.command("late", "aux", **address, invite=expired).finish(2).output

    for peer in (member, founder):
        peer.stop_script()
    assert_one_history(founder, member)
    secrets = [founder.folder / name for name in ("founder.key", "identity.key", "invite", "invites/guest")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    written = b"".join(
        (peer.folder / name).read_bytes() for peer in (founder, member) for name in ("events.jsonl", "state.zip")
    )
    assert not any(secret.read_bytes().strip() in written for secret in secrets)
    key = base64.b64encode(secrets[0].read_bytes()).decode()
    secrets[0].unlink()
    assert "--invite potluck1-" in as_founder(founder, "invite", "bob", env={"POTLUCK_FOUNDER_KEY": key})


@pytest.mark.slow
def test_the_swarm_follows_an_amendment_and_a_rollback(swarm, tmp_path):
    (tmp_path / "old.txt").write_text("the same old text. " * 500)
    (tmp_path / "new.txt").write_text("0123456789" * 500)
    settings = {"seq_length": 16, "target_batch_size": 8, "per_device_train_batch_size": 4, "max_eval_samples": 8}
    settings |= {"optim": "adamw", "lr_scheduler_type": "constant", "warmup_steps": 0, "total_steps": 10**5}
    settings |= {"dataset": tmp_path / "old.txt", "share_data": True, "save_total_limit": 1000}
    aux = swarm.command("aux", "aux", "tiny-lm", **settings)
    trainer = swarm.command("trainer", *aux.printed_line[1:])
    aux.wait_for_step(30)

    assert "already at step" in as_founder(aux, "amend", "--learning_rate", "1e-3", "--from_step", 2, status=2)
    changes = ["--learning_rate", "1e-3", "--target_batch_size", 16, "--dataset", tmp_path / "new.txt", "--share_data"]
    trainer.signal_tree(signal.SIGSTOP)  # so that the step is still ahead when the amendment arrives
    start = max(aux.steps) + 5
    as_founder(aux, "amend", *changes, "--from_step", start)
    trainer.signal_tree(signal.SIGCONT)
    trainer.wait_for_step(start + 1)
    before, after = trainer.steps[start - 1], trainer.steps[start]
    assert (before["learning_rate"], before["samples"]) == (pytest.approx(6e-3), 8)
    assert (after["learning_rate"], after["samples"]) == (pytest.approx(1e-3), 16)
    assert after["loss"] > before["loss"] + 2, "the new text was not read"

    assert re.search(r"there are: (\d+, )*25\b", as_founder(aux, "rollback", 24, status=2))
    kept = aux.steps[25]["digest"]
    as_founder(aux, "rollback", 25, "--force")
    undone = trainer.wait_for("fork")
    again = trainer.wait_for("step", lambda event: event["time"] > undone["time"])
    assert (again["step"], again["credit"]) == (26, {"guest": 8})
    assert trainer.events("downloaded")[-1]["digest"] == kept
    aux.wait_for("step", lambda event: event["id"] == again["id"] and event["digest"] == again["digest"])
    trainer.stop()
    aux.stop()
    backup = Archive.open(aux.folder / "state.zip")
    assert backup.run.manifest.rollbacks[0].credit["guest"] >= 8 * (start - 26)

    # The founder's first command still resumes, though it states settings that have been amended.
    assert swarm.again(aux).wait_for("ready")["step"] == backup.history.step


@pytest.mark.slow
def test_an_invite_that_expires_or_is_revoked_in_its_holders_absence(swarm):
    founder = swarm.script("founder", rounds={"target_batch_size": 32}, seconds=0.05)
    address = {"initial_peers": founder.address["initial_peers"]}
    ada = swarm.command("ada", "aux", **address, invite=as_founder(founder, "invite", "ada").split()[-1])
    ada.wait_for("step")
    ada.signal_tree(signal.SIGSTOP)
    as_founder(founder, "revoke", "ada")
    ada.signal_tree(signal.SIGCONT)
    assert "no longer admitted: the founder has revoked" in ada.finish(2).output

    token = as_founder(founder, "invite", "ada", "--expires", "5s").split()[-1]
    ada = swarm.command("ada", "aux", **address, invite=token)
    assert "has expired" in ada.finish(2).output
