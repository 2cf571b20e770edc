import ast
import subprocess
import sys

import pytest

from potluck import CollaborativeArguments, TrainingPeerArguments, UsageError
from potluck.cli import COMMANDS, read_command
from potluck.peer.config.parsing import ALL_SETTINGS
from potluck.peer.data.corpus import Corpus
from potluck.peer.training.peer_config import PeerConfig

from support import ROOT

PEER = "/ip4/127.0.0.1/tcp/1/p2p/12D3KooWPv7MuGcrxbMfga79Jn6qUU1GUy1yFRjT9c6JEXbyLSWo"


def read(tmp_path, config, *flags):
    path = tmp_path / "run.yaml"
    path.write_bytes(config)
    values = read_command(["peer", str(path), *flags])[1]
    return {key: value for key, value in values.items() if key != "operand"}


def test_a_file_as_people_save_it(tmp_path):
    config = (
        "\ufeff# run\r\nlearning_rate: 1e-3\r\ntotal-steps: 1e4\r\nclient_mode: Yes\r\nexperiment_prefix: 007\r\n"
        f"compression: none\r\nbackup_every_steps:\r\nannounce_maddrs: []\r\ninitial_peers:\r\n  - {PEER}\r\n"
        "dataset: my file.txt\r\nstore_checkpoints: true\r\n"
    )
    assert read(tmp_path, config.encode()) == {
        "learning_rate": 0.001,
        "total_steps": 10000,
        "client_mode": True,
        "experiment_prefix": "007",
        "compression": "none",
        "backup_every_steps": None,
        "initial_peers": [PEER],
        "dataset": ["my file.txt"],
    }


def test_flags_in_either_spelling_override_the_file(tmp_path):
    config = b"seq_length: 8\nwarmup_steps: 1\ndataset: [a, b]\nfp16: true\nseed: 3\n"
    flags = ["--seq-length", "16", "--warmup_steps=2", "--dataset", "c", "d", "--fp16", "false", "--client-mode"]
    expected = {"seq_length": 16, "warmup_steps": 2, "dataset": ["c", "d"], "fp16": False, "client_mode": True}
    assert read(tmp_path, config, *flags) == expected | {"seed": 3}


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (b"seed: 1\nlerning_rate: 1", [], "line 2: unknown setting 'lerning_rate'; the nearest is learning_rate"),
        (b"", ["--target_batchsize", "3"], "the nearest is target_batch_size"),
        (b"seed: 1\nseed: 2", [], "line 2: seed is set twice"),
        (b"seq_length: 1.5", [], "line 1: seq_length: expected a whole number, got '1.5'"),
        (b"learning_rate: 0,01", [], "expected a number, got '0,01'"),
        (b"learning_rate: [1]", [], "expected a single value"),
        (b"", ["--learning_rate", "nan"], "expected a finite number"),
        (b"", ["--total_steps", "1e999999999"], "expected a whole number"),
        (b"", ["--target_batch_size", "0"], "target_batch_size: must be at least 1"),
        (b"", ["--sync", "often"], "expected one of gradients, local"),
        (b"", ["--client_mode", "maybe"], "expected true or false"),
        (b"fp16_opt_level: O2", [], "use fp16 or bf16"),
        (b"", ["--fp16_opt_level", "O2"], "use fp16 or bf16"),
        (b"", ["--nickname", "<b>"], "nickname: '<b>' must be up to 48 letters"),
        (b"", ["--store_checkpoints"], "has no effect on potluck peer"),
        (b"", ["--initial_peers", "1.2.3.4:5"], "is not a multiaddr"),
        (b"", ["--initial_peers", "/ip4/127.0.0.1/tcp/5"], "must end in /p2p/"),
        (b"", ["--initial_peers", PEER[:-3]], "malformed peer id"),
        (b"", ["--host_maddrs", "/ip4/1.2.3/tcp/5"], "malformed ip4 address"),
        (b"", ["--announce_maddrs", "/ip4/127.0.0.1/tcp/0"], "a port other than 0"),
        (b"eval_steps: 2.5", [], "expected a whole number of steps, or a ratio below 1"),
        (b"eval_steps: 0", [], "must be above 0"),
        (b"warmup_ratio: 0.1", [], "give the ratio as warmup_steps"),
        (b"per_device_train_batch_size: big", [], "expected a whole number or auto"),
        (b"columns: [review]", [], "such as text=review"),
        (b"- a", [], "key: value"),
        (b"a: [", [], "not valid YAML"),
        ("seed: 1".encode("utf-16"), [], "not UTF-8"),
        (b"#" * 2**21, [], "over 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named(tmp_path, config, flags, message):
    with pytest.raises(UsageError) as refusal:
        read(tmp_path, config, *flags)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name a config"),
        (["--seed", "1"], "model_config_path: ./model.json does not exist"),
        (["tiny-lm", "--state_path", "events.jsonl"], "a name that Potluck uses"),
        (["tiny-lm", "--dataset", "none.txt"], "dataset: none.txt does not exist"),
        (["tiny-lm", "--tokenizer_path", "builtin:words"], "built in: builtin:bytes"),
        (["tiny-lm", "--encoding", "rot13"], "not a text encoding"),
        (["tiny-lm", "--total_samples", "9", "--num_train_epochs", "1"], "each give the run's length"),
        (["tiny-lm", "--dataset_split", "test"], "is for a Hub data set"),
        (["tiny-lm", "--lora_r", "4"], "adapts pretrained weights"),
        (["none.yaml"], "config file none.yaml does not exist"),
    ],
)
def test_missing_things_are_named(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        PeerConfig.of(read_command(["peer", *flags])[1], TrainingPeerArguments)


def test_a_users_files_are_neither_overwritten_nor_mixed_with_a_peers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "book.txt",
        "model/net.py",
        "outputs/.lock",
        "outputs/invite",
        "outputs/model/config.json",
        "outputs/state.zip",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match="would be overwritten"):
        PeerConfig.of(read_command(["peer", "tiny-lm", "--output_dir", "."])[1], TrainingPeerArguments)
    for source in (".", "**/*"):
        assert {path.name for path in Corpus("files", (source,)).files()} == {"book.txt", "net.py"}


def run_without_torch(tmp_path, *words):
    program = "import sys; sys.modules['torch'] = None; from potluck.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, cwd=tmp_path, timeout=60
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_whole_and_needs_no_torch(tmp_path, command):
    result = run_without_torch(tmp_path, command, "--help")
    assert result.returncode == 0, result.stderr
    assert command not in ("peer", "aux", "local") or "Model, data and optimizer:" in result.stdout
    assert all(f"--{flag} " in result.stdout for flag in COMMANDS[command].flags)


@pytest.mark.parametrize("flags", [["--seed", "x"], ["--compression", "sparse"], ["--client_mode"], ["--invite", "x"]])
def test_a_mistake_is_one_line_and_status_2(tmp_path, flags):
    result = run_without_torch(tmp_path, "peer", "tiny-lm", *flags)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith(f"potluck: {flags[0][2:]}")


def test_only_a_stated_setting_contradicts_a_run():
    run = CollaborativeArguments(sync="local", target_batch_size=8, averaging_expiration=3).resolved().shared()
    joiner = CollaborativeArguments(bandwidth=5).within(run)
    assert (joiner.sync, joiner.compression, joiner.overlap) == ("local", "sparse", True)
    assert (joiner.bandwidth, joiner.averaging_expiration) == (5, 3)
    assert CollaborativeArguments(averaging_expiration=15).within(run).averaging_expiration == 15
    with pytest.raises(UsageError, match="sync is gradients here but local in this run"):
        CollaborativeArguments(sync="gradients").within(run)


def test_every_setting_is_read_somewhere():
    sources = [
        path for folder in ("peer", "aux") for path in (ROOT / folder).rglob("*.py") if path.name != "arguments.py"
    ]
    nodes = [
        node for path in [*sources, *(ROOT / "potluck").glob("*.py")] for node in ast.walk(ast.parse(path.read_text()))
    ]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert ALL_SETTINGS.keys() <= used
