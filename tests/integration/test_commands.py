"""The commands, run as users run them."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from potluck.testing.swarm import LOOPBACK, POTLUCK, assert_one_history, is_running, wait_until

from support import ROOT
from support.commands import QUICK, tensors_in

pytestmark = pytest.mark.swarm


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "my text.txt"
    path.write_text("".join(f"{a} plus {b} is {a + b}.\n" for a in range(60) for b in range(60)))
    return path


@pytest.mark.slow
def test_local_trains_a_model_that_opens_and_can_go_on(swarm):
    run = swarm.command("run", "local", "tiny-lm", peers=2, total_steps=12, warmup_steps=2, **QUICK).finish()
    before, after = map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", run.output).groups())
    assert after < before - 1
    assert re.search(r"step 6/12 \(50%\) \| loss \d.* from 2 trainers .* left\n", run.output)
    assert "Downloading the model: 100%" in run.output
    assert "Warning" not in run.output

    folder = run.folder / "aux" / "model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert tokenizer.decode(tokenizer("déjà vu").input_ids) == "déjà vu"
    for name, tensor in tensors_in(run.folder / "trainer-2" / "state.zip", "weights").items():
        assert torch.equal(model.state_dict()[name], tensor)
    printed = subprocess.run([*POTLUCK, "eval", folder], capture_output=True, text=True, check=True, timeout=120)
    assert re.fullmatch(rf"held-out loss {after:.4f}, perplexity [\d.]+, on \d+ tokens\n", printed.stdout)

    (folder / "README.md").write_text("my model card")
    longer = swarm.command("run", "local", "tiny-lm", peers=1, total_steps=15, warmup_steps=2, **QUICK).finish()
    assert re.findall(r"step (\d+)/15", longer.output) == ["13", "14", "15"]
    assert json.loads((folder / "potluck.json").read_text())["step"] == 15
    assert (folder / "README.md").read_text() == "my model card"


def test_clients_train_through_an_auxiliary_peer_and_resume_from_its_backup(swarm, text):
    settings = QUICK | {"optim": "adamw", "total_steps": 5000, "warmup_steps": 1000, "min_trainers": 2}
    aux = swarm.command(
        "aux",
        "aux",
        "tiny-lm",
        dataset=text,
        share_data=True,
        assist_in_averaging=False,
        save_total_limit=3,
        save_checkpoint_step_interval=1,
        **settings,
    )
    line = aux.printed_line
    assert line[:2] == ["potluck", "peer"]
    first, second = (swarm.command(name, *line[1:], client_mode=True) for name in ("first", "second"))
    aux.wait_for_step(3)
    third = swarm.command("third", *line[1:], client_mode=True, save_steps=2, logging_steps=2)
    joined = third.wait_for("ready")
    together = third.wait_for("step", lambda event: event["own_samples"] and event["trainers"] == 3)
    third.wait_for("export")
    third.wait_for("summary")
    for peer in (third, second, first, aux):
        peer.stop()

    assert_one_history(aux, first, second, third)
    assert joined["maddrs"] == []
    assert joined["step"] >= 3
    assert joined["digest"] == aux.steps[joined["step"]]["digest"]
    assert aux.steps[together["step"]]["share"] == 1
    assert line[-1] not in (aux.folder / "events.jsonl").read_text()
    assert len(list(aux.folder.glob("state*.zip"))) == 3

    # Nothing is left but the one file: no identity, no key, no text.
    stopped, backup = aux.steps[max(aux.steps)], shutil.copy(aux.folder / "state.zip", swarm.root / "kept.zip")
    for path in (aux.folder, first.folder, second.folder, third.folder):
        shutil.rmtree(path)
    text.unlink()
    aux.folder.mkdir()
    shutil.copy(backup, aux.folder / "state.zip")
    aux = swarm.command("aux", "aux")
    ready = aux.wait_for("ready")
    assert (ready["step"], ready["digest"]) == (stopped["step"], stopped["digest"])
    first = swarm.command("first", *aux.printed_line[1:], max_steps=stopped["step"] + 2)
    second = swarm.command("second", *aux.printed_line[1:], max_steps=stopped["step"] + 2)
    assert first.wait_for("ready")["digest"] == stopped["digest"]
    for peer in (first, second):
        peer.finish()
    aux.stop()

    assert_one_history(aux, first, second)
    assert first.steps[stopped["step"] + 1]["learning_rate"] == pytest.approx(6e-3 * (stopped["step"] + 1) / 1000)
    fetched, saved = tensors_in(first.folder / "journal" / "snapshot.zip", "shared"), tensors_in(backup, "shared")
    assert any(name.endswith("exp_avg_sq") for name in saved)
    torch.testing.assert_close(fetched, saved, rtol=0, atol=0)
    with zipfile.ZipFile(backup) as archive:
        unread = json.loads(json.loads(archive.read("state.json"))["history"]["recent"][-1]["payload"])["unread"]
    for start, stop in first.steps[stopped["step"] + 1]["own_positions"]:
        assert any(low <= start and stop <= high for low, high in unread), "samples were read again"


@pytest.mark.slow
def test_a_joiner_waits_for_its_peer_and_is_told_why_it_is_refused(swarm, text):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = [f"/ip4/127.0.0.1/tcp/{probe.getsockname()[1]}"]
    founder = swarm.command("founder", "aux", "tiny-lm", dataset=text, host_maddrs=host, sync="local", **QUICK)
    address, line = founder.address, founder.printed_line
    assert line[-2:] == ["--dataset", str(text)]
    founder.stop()

    early = swarm.command("early", *line[1:], learning_rate="1e-2")
    assert "nothing listens on that port" in early.wait_for("waiting")["message"]
    founder = swarm.again(founder)
    assert "learning_rate is 0.01 here but 0.006 in this run" in early.finish(2).output
    assert founder.address == address

    uninvited = swarm.command("uninvited", "aux", initial_peers=address["initial_peers"])
    assert "the run is private" in uninvited.finish(2).output
    assert not (uninvited.folder / "run-files").exists()
    assert "another peer is using" in swarm.command("founder", "aux", "tiny-lm").finish(2).output


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(swarm, text, number):
    # SIGKILL goes to `local`, whose children have children too, and then to a trainer itself.
    settings, swarm.warm = QUICK | {"dataset": text, "total_steps": 100_000}, False
    peer = swarm.command("peer", "peer", "tiny-lm", sync="local", **settings)
    victims = [peer]
    if number == signal.SIGKILL:
        victims.append(swarm.command("run", "local", "tiny-lm", peers=1, **settings))
        wait_until(lambda: "step 2/" in victims[1].output, "the local swarm's second step")
    peer.wait_for_step(2)
    tree = [process for victim in victims for process in victim.tree()]
    assert sum(process.name() == "p2pd" for process in tree) == 2 * len(victims) - 1
    for victim in victims:
        victim.process.send_signal(number)
    wait_until(lambda: not any(map(is_running, tree)), "every process to end", timeout=10)
    if number != signal.SIGKILL:
        assert peer.finish().events("backup")[-1]["step"] == max(peer.steps)
        assert tensors_in(peer.folder / "state.zip", "own")["own.unsent.0"].abs().sum() > 0
        assert (peer.folder / "model" / "model.safetensors").exists()


def test_the_example_in_the_library_docs_trains(swarm):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S)[1]
    script = swarm.root / "peer.py"
    script.write_text(example.replace("invite=invite", f"invite=invite, host_maddrs={LOOPBACK}"))
    founder = swarm.start("founder", [sys.executable, script])
    words = wait_until(lambda: re.search(r"joiner \S+ \S+\n", founder.output), "the printed words")[0].split()
    joiner = swarm.start("joiner", [sys.executable, script, *words])
    assert_one_history(founder.finish(), joiner.finish())
    assert float(joiner.output.split()[-1]) == pytest.approx(1, abs=0.1)
