"""A peer whose own machine fails it goes on, or says why it cannot, and loses nothing."""

import signal
import socket
import subprocess

import psutil
import pytest

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.network import link
from potluck.testing.swarm import is_running, wait_until
from potluck.testing.toy import Toy

from support.in_process import collaborate, events, train

pytestmark = pytest.mark.swarm


def test_a_dead_or_hung_network_side_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_SILENT_SECONDS", 4)
    model, before = Toy(), set(psutil.Process().children(recursive=True))

    def network_side():
        return {p.name() == "p2pd": p for p in set(psutil.Process().children(recursive=True)) - before}

    with collaborate(model, tmp_path) as optimizer:
        for daemon, number in ((True, signal.SIGKILL), (False, signal.SIGKILL), (True, signal.SIGSTOP)):
            old, step = network_side(), optimizer.global_step
            old[daemon].send_signal(number)
            wait_until(lambda old=old: not any(map(is_running, old.values())), "the old ones to be ended")
            train(model, optimizer, 8)
            assert optimizer.global_step >= step + 3
            assert len(network_side()) == 2
            assert not set(old.values()) & set(network_side().values())
    causes = [event["cause"] for event in events(tmp_path, "network_restarted")]
    assert causes == ["p2pd has ended", "it has ended", "it stopped answering"]
    assert len({event["leader"] for event in events(tmp_path, "step")}) == 1
    assert not events(tmp_path, "work_dropped")


@pytest.mark.slow
def test_a_peer_that_cannot_go_on_says_why(swarm):
    def failure(limit):
        run = swarm.start("peer", ["bash", "-c", f'ulimit {limit} && exec "$@"', "-", *peer.command])
        assert run.process.wait(120) == 1
        return run.output.splitlines()[-1]

    peer = swarm.script("peer", rounds={"target_batch_size": 8}, peer={"backup_every_steps": 2})
    peer.wait_for_step(3)
    port, backup = int(peer.stop_script().address["initial_peers"][0].split("/")[4]), peer.folder / "state.zip"
    saved = backup.read_bytes()

    assert "raise ulimit -n" in failure("-n 64")
    assert "free some space" in failure(f"-f {len(saved) // 1024 - 20}")
    assert backup.read_bytes() == saved
    assert not list(peer.folder.rglob("*.partial"))
    with socket.create_server(("127.0.0.1", port)):
        taken = swarm.command("other", "aux", "tiny-lm", host_maddrs=f"/ip4/127.0.0.1/tcp/{port}")
        assert "Address already in use" in taken.finish(2).output
    (peer.folder / "identity.key").write_bytes(b"\x08\x01")
    assert "identity.key is damaged" in swarm.command("peer", "aux").finish(2).output


def test_a_kill_during_a_save_and_a_truncated_backup_lose_no_step(swarm):
    peer = swarm.script("peer", rounds={"target_batch_size": 8}, peer={"backup_every_steps": 1})
    peer.wait_for("backup", lambda event: event["step"] == 3)
    backup, partial = peer.folder / "state.zip", peer.folder / "state.zip.partial"

    def caught_saving():
        peer.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: peer.tree()[0].status() == psutil.STATUS_STOPPED, "it to stop")
        return partial.exists() or peer.process.send_signal(signal.SIGCONT)

    wait_until(caught_saving, "a save")
    peer.signal_tree(signal.SIGKILL)
    assert Archive.open(backup).verified().history.step >= peer.events("backup")[-1]["step"]
    backup.write_bytes(backup.read_bytes()[:5000])

    back = swarm.again(peer)
    assert back.wait_for("resumed")["step"] >= max(peer.steps)
    assert back.wait_for("damaged")["path"] == f"{backup}.damaged"
    back.wait_for("backup")


@pytest.mark.slow
@pytest.mark.skipif(subprocess.run("unshare -rm true", shell=True).returncode, reason="needs mount namespaces")
def test_a_small_dev_shm_is_enough(swarm):
    script = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
    swarm.launcher = lambda name: ["unshare", "-rm", "sh", "-c", script, "-"]
    peer = swarm.script("peer", rounds={"target_batch_size": 8}, update={"total_steps": 5}).finish()
    assert list(peer.steps) == [1, 2, 3, 4, 5]
