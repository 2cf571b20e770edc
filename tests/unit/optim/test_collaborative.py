"""CollaborativeOptimizer in the test's own process, with its real network process."""

import contextlib
import copy
import signal
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from potluck import TrainingPeerArguments, UsageError
from potluck.peer.admin.commands import Admin
from potluck.peer.checkpoint import archive
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.errors import PotluckError
from potluck.peer.optim import device, gradients, packing, saving
from potluck.peer.optim.collaborative import MOST_BAD_BATCHES
from potluck.testing.swarm import wait_until
from potluck.testing.toy import Toy, loss_at

from support.in_process import adamw, collaborate, events, train


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    """So that a toy's tensors lie across shards and chunks, as a large model's do."""
    monkeypatch.setattr(archive, "SHARD_BYTES", 2**13)
    monkeypatch.setattr(device, "_HOST_CHUNK_VALUES", 2**12)
    monkeypatch.setattr(gradients, "_STEP_VALUES", 2**11)


def assert_same(first, second, atol=0.0):
    torch.testing.assert_close(dict(first.state_dict()), dict(second.state_dict()), rtol=0, atol=atol)


def test_nothing_changes_the_result_of_gradient_steps(tmp_path):
    """Not reuse_grad_buffers, a bad batch, non-finite weights, or a restart with a later end."""
    plain, troubled = Toy(batch_norm=True), Toy(batch_norm=True)
    with collaborate(plain, tmp_path / "plain", reuse_grad_buffers=False, update={"total_steps": 5}) as optimizer:
        assert isinstance(optimizer, torch.optim.Optimizer)
        train(plain, optimizer, 12)
        assert (optimizer.global_step, optimizer.finished) == (5, True)
        assert all(parameter.grad is None for parameter in plain.parameters())

    folder, peer = tmp_path / "troubled", {"backup_every_steps": 1}
    with collaborate(troubled, folder, peer=peer, update={"total_steps": 3}) as optimizer:
        train(troubled, optimizer, 2)
        troubled(torch.full((4, 16), torch.nan)).sum().backward()
        optimizer.step(batch_size=4)
        train(troubled, optimizer, 2, first=2)
        wait_until(lambda: len(events(folder, "backup")) == 2, "the backup")
        troubled.hidden.weight.data[0, 0] = torch.inf
        train(troubled, optimizer, 1, first=99)
        train(troubled, optimizer, 2, first=4)
    assert len(events(folder, "batch_dropped")) == 2
    assert [event["step"] for event in events(folder, "restored")] == [2]
    assert sorted(path.name for path in folder.glob("state*")) == ["state.step-2.zip", "state.zip"]

    troubled = Toy(batch_norm=True)
    with collaborate(troubled, folder, update={"total_steps": 5}) as optimizer:
        assert (optimizer.global_step, optimizer.finished) == (3, False)
        train(troubled, optimizer, 4, first=6)
    assert_same(plain, troubled)


def test_overlapped_local_steps_lose_nothing(tmp_path):
    """Alone and uncompressed, they are ordinary training, however the merges fall between the batches."""
    model, reference = Toy(), Toy()
    plain, snapshots = adamw([p for p in reference.parameters() if p.requires_grad]), {}
    for batch in range(40):
        loss_at(reference, range(4 * batch, 4 * batch + 4))[0].backward()
        plain.step()
        plain.zero_grad()
        snapshots[4 * batch + 4] = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    with collaborate(model, tmp_path, sync="local", compression="none") as optimizer:
        train(model, optimizer, 40)
        assert_same(model, reference, atol=1e-4)
        with optimizer.shared_weights() as step:
            merged = sum(event["samples"] for event in events(tmp_path, "step") if event["step"] <= step)
            torch.testing.assert_close(dict(model.state_dict()), snapshots[merged], rtol=0, atol=1e-4)
    merged = sum(event["samples"] for event in events(tmp_path, "step"))
    torch.testing.assert_close(dict(model.state_dict()), snapshots[merged], rtol=0, atol=1e-4)


def test_error_feedback_and_own_state_survive_a_restart(tmp_path):
    unbroken, broken = Toy(), Toy()
    with collaborate(unbroken, tmp_path / "unbroken", sync="local", overlap=False) as optimizer:
        train(unbroken, optimizer, 8)
        unbroken.head.weight.data[0, 0] = torch.nan
        train(unbroken, optimizer, 1)
        assert unbroken.head.weight.isfinite().all()
    for first in (0, 4):
        with collaborate(broken, tmp_path / "broken", sync="local", overlap=False) as optimizer:
            train(broken, optimizer, 4, first)
    assert_same(unbroken, broken)


def test_a_loop_with_a_grad_scaler_pauses_and_a_fused_optimizer_matches_plain_torch(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    model.bias.requires_grad_(False)
    reference, inputs, scaler = copy.deepcopy(model), torch.randn(6, 4, 3, 5, 5), torch.amp.GradScaler("cpu")

    def fused(_):
        return torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)

    with collaborate(model, tmp_path, fused, compression="none", averaging_expiration=0.2) as optimizer:
        for number, batch in enumerate([inputs[0] * torch.inf, *inputs]):
            time.sleep(0.5 * (number in (2, 3, 4)))  # longer than the round waits for a batch
            scaler.scale(model(batch).square().mean()).backward()
            scaler.step(optimizer, batch_size=4)
            scaler.update()
        assert (optimizer.global_step, scaler.get_scale()) == (3, 2**15)
        assert len(optimizer.param_groups[0]["params"]) == 1
    plain = torch.optim.AdamW(reference.parameters(), lr=0.1)
    for batches in inputs.split(2):
        reference(batches.flatten(0, 1)).square().mean().backward()
        plain.step()
        plain.zero_grad()
    assert_same(model, reference, atol=1e-5)


def test_a_joiner_that_differs_is_refused_by_name(tmp_path):
    with collaborate(Toy(), tmp_path / "founder", peer={"public": True}) as founder:
        assert founder.invite is None
        other_frozen = Toy()
        other_frozen.frozen.bias.data += 1
        peer = {"initial_peers": founder.maddrs}
        for model, optimizer, message in (
            (Toy(width=8), adamw, r"first.weight \[8, 16\] where the run has first.weight \[96, 16\]"),
            (other_frozen, adamw, "frozen weights differ"),
            (Toy(), lambda params: torch.optim.AdamW(params, lr=0.5), "lr is 0.5 here but 0.01 in this run"),
        ):
            with pytest.raises(UsageError, match=message):
                collaborate(model, tmp_path / "joiner", optimizer, peer)

        with pytest.raises(UsageError, match="no gradients"):
            founder.step(batch_size=4)
        founder.param_groups[0]["lr"] = 1.0
        with pytest.raises(UsageError, match="changed from outside"):
            founder.step(batch_size=4)


@contextlib.contextmanager
def when_diverged(folder, action):
    """Acts from another thread, since the training loop is waiting."""

    def act():
        wait_until(lambda: (folder / "events.jsonl").exists() and len(events(folder, "diverged")) > seen, "divergence")
        action()

    seen = len(events(folder, "diverged")) if (folder / "events.jsonl").exists() else 0
    with ThreadPoolExecutor() as pool:
        acting = pool.submit(act)
        yield
        acting.result()


def test_a_peer_leaves_although_an_interrupt_has_left_the_loop_holding_the_lock(tmp_path):
    with collaborate(model := Toy(), tmp_path) as optimizer:
        train(model, optimizer, 2)
        optimizer._engine.lock.acquire()
    assert Archive.open(tmp_path / "state.zip").verified().history.step >= 1


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def explosive(params):
    return torch.optim.SGD(params, lr=1e15)


def test_a_step_that_is_not_finite_halts_the_peer_and_spares_its_backup(tmp_path):
    model = Toy()
    with (
        when_diverged(tmp_path, ctrl_c),
        pytest.raises(KeyboardInterrupt),
        collaborate(model, tmp_path, explosive, {"backup_every_steps": 1}, detect_divergence=False) as optimizer,
    ):
        train(model, optimizer, 20)
    assert "diverged at step 2: the weights are not finite" in events(tmp_path, "diverged")[0]["message"]
    backup = tmp_path / "state.zip"
    assert Archive.open(backup).verified().history.step == 1
    with zipfile.ZipFile(backup) as stored:
        assert {name.partition("/")[0] for name in stored.namelist()} == {"state.json", "weights"}

    (tmp_path / "journal" / "snapshot.zip").unlink()
    backup.write_bytes(damaged := backup.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"state\.zip is damaged"):
        collaborate(model, tmp_path)
    assert backup.read_bytes() == damaged


def test_a_diverged_run_is_rolled_back_with_default_settings(tmp_path):
    model = Toy()
    with (
        when_diverged(tmp_path, ctrl_c),
        pytest.raises(KeyboardInterrupt),
        collaborate(model, tmp_path, explosive) as optimizer,
    ):
        train(model, optimizer, 20)
    admin = Admin(TrainingPeerArguments(output_dir=tmp_path))
    admin.amend({"learning_rate": 1e-2}, None, [])
    for _ in range(2):
        assert "next starts" in admin.roll_back("0")
    assert admin.run.manifest.rollbacks[-1].credit == {"founder": 8}

    with collaborate(model := Toy(), tmp_path, explosive) as optimizer:
        assert optimizer.global_step == 0
        train(model, optimizer, 20)
    assert events(tmp_path, "step")[-1]["learning_rate"] == pytest.approx(1e-2)


def test_the_model_keeps_what_the_codec_holds_back(tmp_path, monkeypatch):
    model, plain, start = Toy(), Toy(), Toy().hidden.weight
    reference = adamw([p for p in plain.parameters() if p.requires_grad])
    for batch in range(2):
        loss_at(plain, range(4 * batch, 4 * batch + 4))[0].backward()
        reference.step()
        reference.zero_grad()
    with collaborate(model, tmp_path, sync="local", overlap=False) as optimizer:
        train(model, optimizer, 2)
        with optimizer.shared_weights() as step, optimizer.shared_weights():
            shared = model.hidden.weight.clone()
        assert step == 1
        assert 0 < (shared != start).float().mean() < 0.05
        torch.testing.assert_close(model.hidden.weight, plain.hidden.weight)
    with collaborate(resumed := Toy(), tmp_path) as optimizer:
        torch.testing.assert_close(resumed.hidden.weight, plain.hidden.weight)
        with pytest.raises(UsageError, match="inside shared_weights"), optimizer.shared_weights():
            train(resumed, optimizer, 1)

        # Ctrl-C lands when the anchor has been changed for one tensor, and the model has not.
        with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
            patch.setattr(resumed.first.weight, "copy_", lambda _: signal.raise_signal(signal.SIGINT), raising=False)
            optimizer.shared_weights().__enter__()
    with collaborate(resumed := Toy(), tmp_path):
        torch.testing.assert_close(resumed.hidden.weight, shared)
        torch.testing.assert_close(resumed.first.weight, Toy().first.weight, rtol=0, atol=0.05)


@pytest.mark.parametrize("sync", ["gradients", "local"])
@pytest.mark.parametrize("has_room", [True, False])
def test_a_slow_disk_does_not_stop_training_and_a_backup_is_of_its_own_step(tmp_path, monkeypatch, sync, has_room):
    """Without memory for a copy, training waits instead."""
    disk, write = threading.Event(), saving.write_archive
    monkeypatch.setattr(device, "available_memory", lambda: 2**40 * has_room)
    with collaborate(expected := Toy(), tmp_path / "expected", sync=sync, overlap=False) as optimizer:
        train(expected, optimizer, 6)
    peer = {"backup_every_steps": 3, "save_total_limit": 3}
    with collaborate(model := Toy(), tmp_path / "slow", peer=peer, sync=sync, overlap=False) as optimizer:
        monkeypatch.setattr(saving, "write_archive", lambda *arguments: disk.wait(60) and write(*arguments))
        (spinning_up := threading.Timer(60 if has_room else 2, disk.set)).start()
        train(model, optimizer, 10)
        assert (optimizer.global_step, disk.is_set()) == (5, not has_room)
        spinning_up.cancel()
        disk.set()
    ours, theirs = (Archive.open(tmp_path / path) for path in ("slow/state.step-3.zip", "expected/state.zip"))
    assert ours.verified().index.digest == theirs.index.digest
    for section in ("weights", "shared", "own"):
        torch.testing.assert_close(*(packing.read_section(each, section) for each in (ours, theirs)), rtol=0, atol=1e-7)


def test_weights_in_doubt_are_not_published_and_displace_no_checkpoint(tmp_path):
    model, peer = Toy(), {"backup_every_steps": 1, "save_total_limit": 1}
    with collaborate(model, tmp_path, peer=peer) as optimizer:
        Admin(TrainingPeerArguments(output_dir=tmp_path)).amend({"learning_rate": 0.1}, 32, [], force=True)
        train(model, optimizer, 2 * 32)
        with optimizer.session.engine.lock, pytest.raises(saving.NonFiniteError, match="step 32 may be ruined"):
            optimizer.session.replica.save_copy(tmp_path / "upload.zip")
    kept = [tmp_path / name for name in ("journal/earlier.zip", "journal/snapshot.zip", "state.step-31.zip")]
    assert [Archive.open(path).history.step for path in kept] == [0, 32, 31]


def test_a_large_models_frequent_snapshots_leave_a_recent_one_to_roll_back_to(tmp_path, monkeypatch):
    monkeypatch.setattr("potluck.peer.optim.replica.steps_kept", lambda *_: 4)
    monkeypatch.setattr("potluck.peer.optim.replica._MOST_TIME_LOST", 1e9)
    with collaborate(model := Toy(), tmp_path) as optimizer:
        for _ in range(13):
            train(model, optimizer, 2)
            with optimizer.session.engine.lock:
                optimizer.session.replica.finish_saves()
    kept = [tmp_path / "journal" / name for name in ("earlier.zip", "snapshot.zip")]
    assert [Archive.open(path).history.step for path in kept] == [8, 12]


def test_local_steps_that_keep_giving_no_finite_loss_halt_and_a_peers_own_fault_is_an_error(tmp_path):
    def bad_batches():
        for _ in range(MOST_BAD_BATCHES):
            (loss_at(model, range(4))[0] * torch.nan).backward()
            optimizer.step(batch_size=4)

    with collaborate(model := Toy(), tmp_path, sync="local") as optimizer:
        with pytest.raises(PotluckError, match="check the data"):
            bad_batches()
        model.zero_grad()
        train(model, optimizer, 1)
        bad_batches()
        assert_same(model, Toy())
        train(model, optimizer, 1)
        with when_diverged(tmp_path, ctrl_c), pytest.raises(KeyboardInterrupt):
            bad_batches()
    assert "local steps from there" in events(tmp_path, "diverged")[0]["message"]
