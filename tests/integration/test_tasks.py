"""Every task, source of data and kind of machine, end to end."""

import importlib.util
import re
import signal
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from potluck import UsageError
from potluck.peer.checkpoint.archive import Archive
from potluck.peer.data.order import SLOTS
from potluck.peer.optim import algorithms
from potluck.testing.swarm import LOOPBACK, assert_one_history, flags, is_running, positions, wait_until

from support import ROOT, tiny
from support.alone import command
from support.hub_data import publish

pytestmark = pytest.mark.swarm

QUICK = {"seq_length": 16, "target_batch_size": 16, "per_device_train_batch_size": 8, "per_device_eval_batch_size": 64}
QUICK |= {"learning_rate": 0.01, "total_steps": 20, "max_eval_samples": 64, "device": "cpu"}
TOGETHER = QUICK | {"min_trainers": 2, "eval_fraction": 0.2}


@pytest.fixture
def data(tmp_path):
    return tiny.write_rows(tmp_path / "data.jsonl", tiny.rows(600))


def losses(peer):
    return [event["loss"] for event in peer.events("eval")]


def printed_loss(capsys):
    return float(re.search(r"held-out loss ([\d.]+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize(
    ("task", "kind", "more", "most"),
    [
        (
            "masked-lm",
            "albert",
            {"optim": "lamb", "learning_rate": 0.08, "total_steps": 40, "target_batch_size": 48},
            0.92,
        ),
        ("instruction", "llama", {"sync": "local", "gradient_checkpointing": True}, 0.4),
        ("seq2seq", "t5", {"per_device_train_batch_size": "auto"}, 0.4),
        ("classification", "llama", {}, 0.6),
    ],
)
def test_each_task_learns(swarm, data, capsys, task, kind, more, most):
    settings = TOGETHER | tiny.from_scratch(swarm.root / "model", kind) | more
    founder = swarm.command("founder", "peer", task=task, dataset=data, share_data=True, fp16=True, **settings)
    joiner = swarm.command("joiner", *founder.printed_line[1:], bf16=True, device="cpu")
    assert_one_history(founder.finish(), joiner.finish())
    before, *_, after = losses(founder)
    assert after < most * before
    command("eval", joiner.folder / "model")
    assert printed_loss(capsys) == pytest.approx(after, abs=0.01)


@pytest.mark.slow
def test_the_docs_own_task_learns_from_each_members_own_data(swarm):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-task.md").read_text(), re.S)[1]
    for name, text in (
        ("task.py", example),
        ("windows.py", example.replace("\n", "\r\n")),
        ("other.py", example + "1"),
    ):
        (swarm.root / name).write_text(text)
    for seed, heading in enumerate(("text,stars", "Review;Stars")):
        rows = (f"{row['text']}{',;'[seed]}{tiny.ANIMALS.index(row['label'])}\n" for row in tiny.rows(99, seed))
        (swarm.root / f"{seed}.csv").write_text(f"{heading}\n{''.join(rows)}")
    settings = TOGETHER | tiny.from_scratch(swarm.root / "model", "llama") | {"total_steps": 40}
    founder = swarm.command("founder", "peer", task="rating", task_file="task.py", dataset="0.csv", **settings)
    assert founder.printed_line[-4:] == ["--task_file", "YOUR_TASK.py", "--dataset", str(swarm.root / "0.csv")]
    own = founder.address | {"dataset": "1.csv", "columns": "text=review", "device": "cpu"}
    assert "pass --task_file" in swarm.command("bare", "peer", **own).finish(2).output
    assert "differs from its founder's" in swarm.command("other", "peer", task_file="other.py", **own).finish(2).output
    aux = swarm.command("aux", "aux", **founder.address)
    assert aux.wait_for("ready")["step"] == 0, "the first to arrive went on alone"
    joiner = swarm.command("joiner", "peer", task_file="windows.py", eval_steps=0.5, **own)
    assert_one_history(founder.finish(), joiner.finish(), aux.finish())
    assert losses(founder)[-1] < 0.4 * losses(founder)[0]
    assert len(losses(joiner)) == 2
    assert losses(founder)[-1] != losses(joiner)[-1] < 0.4 * losses(founder)[0]
    assert not [path for peer in (founder, aux) for path in (peer.folder / "run-files").glob("data-*")]


@pytest.mark.slow
def test_lora_exchanges_backs_up_and_uploads_only_adapters(swarm, data, hub, capsys):
    model = tiny.model(tiny.task(), "llama", initializer_range=0.2)
    base = tiny.pretrained(swarm.root / "base", model)
    settings = TOGETHER | {"model_name_or_path": base, "lora_r": 4, "dataset": data, "share_data": True}
    aux = swarm.command("aux", "aux", env={"HF_TOKEN": "owner"}, repo_url="lab/run", eval_steps=99, **settings)
    assert aux.printed_line[-2:] == ["--model_name_or_path", base]
    first, second = (swarm.command(n, *aux.printed_line[1:], device="cpu", bf16=n == "b") for n in "ab")
    assert_one_history(first.finish(), second.finish(), aux.finish())
    assert losses(aux)[-1] < 0.85 * losses(aux)[0]
    adapters = load_file(aux.folder / "model" / "adapter_model.safetensors")
    assert all("lora_" in name for name in adapters)
    uploaded = hub.commits[-1]
    assert uploaded["adapter_model.safetensors"] == (second.folder / "model" / "adapter_model.safetensors").read_bytes()
    assert not any(bytes(swarm.root) in file for file in uploaded.values())
    frozen = model.lm_head.weight.detach().numpy().tobytes()
    assert frozen not in b"".join([*uploaded.values(), (aux.folder / "state.zip").read_bytes()])
    command("merge", aux.folder / "model")
    command("eval", aux.folder / "model-merged")
    assert printed_loss(capsys) == pytest.approx(losses(aux)[-1], abs=1e-3)


@pytest.mark.slow
def test_hub_data_is_read_once_in_each_pass_through_joins_kills_and_restarts(swarm, hub):
    settings = QUICK | publish(hub, rows=100) | tiny.from_scratch(swarm.root / "model", "bert")
    settings |= {"total_steps": 10**4, "averaging_expiration": 2}
    aux = swarm.command("aux", "aux", **settings)
    assert "--dataset" not in aux.printed_line
    trainers = [swarm.command(name, *aux.printed_line[1:], device="cpu") for name in "ab"]
    for victim in (0, 1):
        for trainer in trainers[-2:]:
            trainer.wait_for("step", lambda event: event["own_samples"])
        trainers[victim].signal_tree(signal.SIGKILL)
        trainers.append(swarm.again(trainers[victim]))
    last = trainers[-1].wait_for("step", lambda event: event["own_samples"])["step"]
    aux.wait_for_step(last + 40)
    for peer in (*trainers[-2:], aux):
        peer.stop()

    size = tiny.samples(swarm.root, **publish(hub, rows=100)).count()
    head = Archive.open(aux.folder / "state.zip").history.head.record
    passes = head.unread[0][0] // SLOTS
    read = Counter(p for peer in trainers for step in peer.steps for p in positions(peer, step))
    assert max(read.values()) == 1
    assert passes >= 2
    assert all(position % SLOTS < size for position in read)
    # A trainer that is killed may not have logged its last step, so the whole is counted from the run's record.
    unread = sum(position % SLOTS < size for a, b in head.unread for position in range(a, min(b, (passes + 3) * SLOTS)))
    assert head.total_samples == (passes + 3) * size - unread


def assert_same_as_one_process(peer, base, data, tolerance=1e-5):
    samples = tiny.samples(peer.folder, dataset=[data], task="instruction", seq_length=16, learning_rate=0.01)
    model, task = AutoModelForCausalLM.from_pretrained(base), samples.task
    optimizer = algorithms.from_settings(task.args.changed(adam_epsilon=0.1), model)(list(model.parameters()))
    for step, event in peer.steps.items():
        batch = task.collate([samples.part(p // SLOTS).samples[p % SLOTS] for p in positions(peer, step)])
        (loss := task.loss(model, batch)).backward()
        assert event["loss"] == pytest.approx(loss.item(), abs=10 * tolerance)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    trained = AutoModelForCausalLM.from_pretrained(peer.folder / "model")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=tolerance)


@pytest.fixture
def comparable(tmp_path):
    """A run of answers of unequal lengths, whose large adam_epsilon lets a gradient's scale show in the weights."""
    rows = ({"prompt": str(n), "completion": "the cat " * (1 + n % 4)} for n in range(40))
    base = tiny.pretrained(tmp_path / "base", tiny.model(tiny.task(), "llama", tie_word_embeddings=True))
    settings = QUICK | {"task": "instruction", "model_name_or_path": base, "compression": "none", "adam_epsilon": 0.1}
    settings |= {"lr_scheduler_type": "constant", "warmup_steps": 0, "per_device_train_batch_size": 2}
    return settings | {"dataset": tiny.write_rows(tmp_path / "data.jsonl", rows), "gradient_accumulation_steps": 2}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_two_ranks_under_torchrun_are_one_peer_and_end_together(swarm, comparable, device):
    settings = comparable | {"output_dir": swarm.root / "peer", "host_maddrs": LOOPBACK, "total_steps": 10**4}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    swarm.warm = False
    peer = swarm.start(
        "peer",
        [
            *launcher,
            "--nproc_per_node=2",
            "-m",
            "potluck",
            "peer",
            *flags(settings | {"max_steps": 6, "device": device, "precision": "float32"}),
        ],
        {"GLOO_SOCKET_IFNAME": "lo"},
    )
    peer.wait_for("ready")
    tree = peer.tree()
    peer.finish()
    wait_until(lambda: not any(map(is_running, tree)), "every process to end", timeout=10)
    assert {(event["trainers"], event["samples"]) for event in peer.events("step")} == {(1, 16)}
    assert len(peer.events("ready")) == 1
    assert_same_as_one_process(peer, comparable["model_name_or_path"], comparable["dataset"])


@pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="make test-xla runs this")
@pytest.mark.xla
def test_two_xla_devices_are_one_peer(swarm, comparable):
    settings = comparable | {"device": "auto", "num_tpus": 2, "total_steps": 6}
    peer = swarm.command("peer", "peer", env={"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2"}, **settings).finish()
    assert_same_as_one_process(peer, comparable["model_name_or_path"], comparable["dataset"])


@pytest.mark.gpu
@pytest.mark.parametrize("sync", ["gradients", "local"])
def test_gpus_and_a_cpu_in_three_precisions_agree(swarm, data, sync):
    settings = QUICK | tiny.from_scratch(swarm.root / "model", "llama") | {"min_trainers": 3, "device": "auto"}
    founder = swarm.command("founder", "peer", task="instruction", dataset=data, sync=sync, fp16=True, **settings)
    line = founder.printed_line[1:]
    peers = [founder, swarm.command("bf16", *line, bf16=True), swarm.command("cpu", *line, device="cpu")]
    founder.wait_for_step(1)
    on_gpu = [process for process in founder.tree() if any("nvidia-uvm" in m.path for m in process.memory_maps())]
    assert [process.pid for process in on_gpu] == [founder.process.pid], "the network side has touched CUDA"
    models = [load_file(peer.finish().folder / "model" / "model.safetensors") for peer in peers]
    assert len({peer.steps[20]["id"] for peer in peers}) == 1
    for other in models[1:]:
        torch.testing.assert_close(other, models[0], rtol=0, atol=0 if sync == "local" else 1e-5)
    assert losses(founder)[-1] < 0.4 * losses(founder)[0]


@pytest.mark.slow
def test_members_with_their_own_data_are_all_measured_on_the_founders_eval_dataset(swarm, capsys):
    root = swarm.root
    ours, theirs, measured = (tiny.numbered(root / f"{n}.jsonl", range(n * 40, n * 40 + 50)) for n in range(3))
    settings = tiny.from_scratch(root / "base", "llama") | {"seq_length": 16, "total_steps": 4, "target_batch_size": 8}
    founder = swarm.command("founder", "peer", dataset=ours, eval_dataset=measured, min_trainers=2, **settings)
    aux = swarm.command("aux", "aux", **founder.address)
    wrong = swarm.command("wrong", "peer", **founder.address, dataset=theirs, eval_dataset=theirs)
    assert "this is not what the run is measured on" in wrong.finish(2).output
    aux.wait_for("ready")
    member = swarm.command("member", "peer", **founder.address, dataset=theirs)
    assert_one_history(founder.finish(), member.finish(), aux.finish())
    last = [peer.events("eval")[-1]["loss"] for peer in (founder, member, aux)]
    assert last == pytest.approx([last[0]] * 3, abs=1e-5)
    assert "40 records to train on" in member.output
    command("eval", member.folder / "model", device="cpu")
    command("eval", founder.folder / "model", dataset=measured, device="cpu")
    as_run, as_file = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert (as_run, as_file) == pytest.approx((last[0], last[0]), abs=1e-4)
    with pytest.raises(UsageError, match="held out no share of its data"):
        command("eval", founder.folder / "model", dataset=ours, eval_fraction=0.05)
    assert "The run is complete" in swarm.again(founder).finish().output


@pytest.mark.slow
def test_a_run_with_no_tuning_flags_ends_with_a_better_model_and_resumes(swarm):
    base = tiny.pretrained(swarm.root / "base", tiny.model(tiny.task(), "llama", initializer_range=0.2))
    settings = {"model_name_or_path": base, "seq_length": 16}
    peer = swarm.command(
        "peer", "peer", **settings, dataset=tiny.write_rows(swarm.root / "a.jsonl", tiny.rows(60))
    ).finish()
    chosen, steps = peer.wait_for("defaults"), peer.events("step")
    assert (chosen["sync"], chosen["target_batch_size"]) == ("local", "auto")
    assert 0 <= sum(step["samples"] for step in steps) - chosen["total_samples"] < steps[-1]["samples"]
    assert 0 < max(step["learning_rate"] for step in steps) <= chosen["learning_rate"] * 1.001
    assert peer.events("eval")[-1]["loss"] < peer.events("eval")[0]["loss"]
    assert "The run is complete" in swarm.again(peer).finish().output
