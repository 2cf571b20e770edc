"""What can be checked of docker/ and deploy/ with no Docker engine, no systemd and no notebook service."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from potluck.cli import read_command
from potluck.testing.namespaces import Hosts
from potluck.testing.swarm import POTLUCK, assert_one_history, wait_until

from support import ROOT
from support.marks import needs

pytestmark = pytest.mark.swarm

BIN = Path(sys.executable).parent


def test_the_dockerfile_passes_hadolint():
    result = subprocess.run([BIN / "hadolint", ROOT / "docker" / "Dockerfile"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@needs("docker-compose", "ip", "unshare", root=True)
def test_the_compose_files_services_train_together(swarm):
    config = subprocess.run(
        ["docker-compose", "-f", ROOT / "docker/compose.yaml", "config"], capture_output=True, check=True
    )
    services = yaml.safe_load(config.stdout)["services"]
    assert "127.0.0.1" in str(services["aux"]["ports"])

    def in_container(name, service, command):
        """With the service's volumes and host names, in a mount namespace of its own."""
        steps = [f"mount --bind {swarm.root}/hosts /etc/hosts", "mount -t tmpfs tmpfs /srv"]
        for volume in service["volumes"]:
            source, target, mode = (
                volume.split(":") if isinstance(volume, str) else (volume["source"], volume["target"], "rw")
            )
            steps += [
                f"mkdir -p {swarm.root}/{source} {target}",
                f"mount --bind -o {mode} {swarm.root}/{source} {target}",
            ]
        env = {"PATH": f"{ROOT / 'docker'}:{BIN}:{os.environ['PATH']}", "HOME": str(swarm.root / f"home-{name}")}
        Path(env["HOME"]).mkdir(exist_ok=True)
        words = ["unshare", "-m", "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "-", *command]
        return [*hosts.launcher(name), *words], env | service["environment"]

    def healthy(name, service):
        kind, *test = service["healthcheck"]["test"]
        command, env = in_container(name, service, test if kind == "CMD" else ["sh", "-c", *test])
        return subprocess.run(command, env=env, capture_output=True).returncode == 0

    def up(name, service, folder):
        return swarm.start(folder, *in_container(name, service, service["command"]), cwd=swarm.root)

    with Hosts(["aux", "one", "two"]) as hosts:
        (swarm.root / "hosts").write_text(f"127.0.0.1 localhost\n{hosts.address('aux')} aux\n")
        assert not healthy("aux", services["aux"])
        assert not healthy("one", services["trainer"])
        aux = up("aux", services["aux"], "aux")
        aux.wait_for("ready")
        wait_until(lambda: healthy("aux", services["aux"]), "a healthy auxiliary peer")
        trainers = [up(name, services["trainer"], f"trainers/{n}") for n, name in enumerate(("one", "two"), start=1)]
        aux.wait_for_step(aux.wait_for("step", lambda event: event["trainers"] == 2)["step"] + 2)
        assert healthy("one", services["trainer"])
        for peer in trainers:
            peer.process.send_signal(signal.SIGTERM)
        assert_one_history(*[peer.finish() for peer in trainers], aux.stop())
    assert len({peer.wait_for("ready")["peer_id"] for peer in trainers}) == 2
    assert all(peer.events("backup") for peer in (*trainers, aux))


@needs("systemd-analyze")
def test_the_unit_is_valid_and_its_command_is_ours(tmp_path):
    unit = (
        (ROOT / "deploy" / "potluck.service")
        .read_text()
        .replace("%h/potluck/.venv/bin", str(BIN))
        .replace("%h", str(tmp_path))
    )
    (tmp_path / "potluck.service").write_text(unit)
    verdict = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "potluck.service"], capture_output=True, text=True
    )
    assert (verdict.returncode, "potluck.service" in verdict.stderr) == (0, False), verdict.stderr
    (tmp_path / ".config").mkdir()
    (tmp_path / ".config" / "potluck.yaml").write_text("nickname: ada")
    words = shlex.split(unit.partition("ExecStart=")[2].partition("\n")[0])
    assert read_command(words[1:])[1]["nickname"] == "ada"


@pytest.mark.slow
def test_the_notebook_joins_a_public_run_and_is_credited(swarm):
    aux = swarm.command("aux", "aux", "tiny-lm", public=True, total_steps=2, warmup_steps=0, max_eval_samples=8)
    cells = json.loads((ROOT / "deploy" / "volunteer.ipynb").read_text())["cells"]
    script = swarm.root / "notebook.py"
    script.write_text("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"))
    line = shlex.join([*aux.printed_line, "--host_maddrs", "/ip4/127.0.0.1/tcp/0"])
    assert "--invite" not in line
    notebook = swarm.start("outputs", [sys.executable, str(script)], {"POTLUCK_LINE": line})
    assert "The run is complete at step 2" in notebook.finish().output
    assert aux.finish().steps[2]["credit"].keys() == {"notebook"}
    status = swarm.start("status", [*POTLUCK, "status", "--output_dir", str(aux.folder)]).finish().output
    assert re.search(r"complete, at step 2 of 2.*\n.*held-out \S+ at step 2\n(.*\n)*notebook +\d+", status)
