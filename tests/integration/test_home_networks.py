"""The commands of the pages for organisers and volunteers, with the volunteers behind masquerading routers."""

import re
import shlex
import subprocess

import pytest

from potluck import BasePeerArguments, UsageError
from potluck.peer.network import daemon
from potluck.testing.namespaces import Hosts
from potluck.testing.swarm import POTLUCK, assert_one_history

from support import ROOT
from support.marks import needs

pytestmark = pytest.mark.swarm

DOCS = ROOT / "docs"


def commands_in(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(), re.S)).replace("\\\n", " ")
    return [shlex.split(line) for line in blocks.splitlines() if line.startswith("potluck ")]


HOST, INVITE, HOST_STATUS, FOUND_AT_HOME, INVITE_RELAY, RELAY, GO_ON = commands_in("organisers.md")
DOCTOR, JOIN, STATUS = commands_in("volunteers.md")


@pytest.fixture
def run_on(swarm):
    def run(host, words, line=(), **more):
        given = {
            "ADDRESS": line[line.index("--initial_peers") + 1] if "--initial_peers" in line else "",
            "TOKEN": line and line[-1],
        }
        words, home = [given.get(word, word) for word in words], swarm.root / host
        home.mkdir(exist_ok=True)
        (home / "run.yaml").write_text(re.search(r"```yaml\n(.*?)```", (DOCS / "organisers.md").read_text(), re.S)[1])
        folder = words[words.index("--output_dir") + 1] if "--output_dir" in words else "outputs"
        name = home / (folder if words[1] in ("peer", "aux") else words[1])
        return swarm.start(name, [*hosts.launcher(host), *POTLUCK, *words[1:]], cwd=home, **more)

    with Hosts(["server", "router", "firewall"], network="203.0.113") as hosts:
        hosts.add_home("ada", "router")
        hosts.add_home("bob", "firewall", only_port=31337)
        yield run


def by_both(peer, since=0):
    return peer.wait_for("step", lambda event: event["trainers"] == 2 and event["time"] > since)


@pytest.mark.slow
@needs("ip", "nft", root=True)
def test_volunteers_behind_nat_need_no_flag(run_on):
    aux = run_on("server", HOST)
    guest_line = aux.printed_line
    assert guest_line[3].startswith("/ip4/203.0.113.1/tcp/31337/")
    assert "no address" not in aux.output
    line = shlex.split(run_on("server", INVITE).finish().output)

    doctor = run_on("ada", DOCTOR, line).finish().output
    assert re.search(r"ok +way there.*\nok +clock.*\nnote +way back +Others cannot dial this machine", doctor)
    closed_port = [word.replace("31337", "31338") for word in line]
    assert re.search(
        r"FAIL +way there .*nothing listens.*firewall", run_on("ada", DOCTOR, closed_port).finish(1).output
    )

    ada, bob = run_on("ada", JOIN, line), run_on("bob", guest_line)
    step = by_both(aux)
    assert (step["share"], step["credit"].keys()) == (1, {"lab-two", "guest"})
    for status in (run_on("ada", STATUS), run_on("server", HOST_STATUS)):
        assert re.search(r"my-laptop \(lab-two\) +\S+ +\S+ +outbound only", status.finish().output)
    for peer in (ada, bob, aux):
        peer.stop()
    assert ada.events("undialable")
    assert bob.events("undialable")
    assert "cannot dial" not in aux.output
    assert_one_history(aux, ada, bob)


@pytest.mark.slow
@needs("ip", "nft", root=True)
def test_two_homes_train_through_a_server_that_holds_no_model(run_on, swarm):
    alone = run_on("ada", FOUND_AT_HOME)
    assert "192.168.1.2" in alone.printed_line[3]
    assert "no address that can be reached from the internet" in alone.stop().output
    relay = run_on("server", RELAY, shlex.split(run_on("ada", INVITE_RELAY).finish().output))
    ada = run_on("ada", GO_ON, relay.wait_for("waiting")["message"].split())
    line = ada.printed_line
    assert line[3] == relay.wait_for("ready")["maddrs"][0]

    bob = run_on("bob", line)
    assert 0 < by_both(bob)["share"] < 1
    assert "/p2p-circuit/" in bob.wait_for("ready")["maddrs"][0]
    assert run_on("bob", STATUS).finish().output.count(" relayed ") == 2
    assert_one_history(ada, bob)

    relay = swarm.again(relay.stop())
    healed = by_both(bob, since=relay.wait_for("ready")["time"])
    ada.wait_for("step", lambda event: (event["id"], event["digest"]) == (healed["id"], healed["digest"]))
    assert not [path for path in relay.folder.rglob("*") if path.suffix in (".zip", ".step", ".safetensors")]


def test_use_ipfs_reaches_the_daemon_and_allows_a_bare_id():
    bare = {"initial_peers": ["/p2p/12D3KooWAFEW6Cofyeg743RB9VfB1YmMVYngR39PgvJtHhfb83P2"]}
    with pytest.raises(UsageError, match="needs use_ipfs"):
        BasePeerArguments(**bare)
    for args in (BasePeerArguments(**bare, use_ipfs=True), BasePeerArguments()):
        options = daemon.options(args, relays=False, relay=None)
        assert (options["use_ipfs"], options["dht_mode"] == "server") == (args.use_ipfs, args.use_ipfs)
        assert not options["nat_port_map"]


@pytest.mark.slow
@needs("ip", "tc", root=True)
def test_a_lone_trainer_waits_for_a_joiner_that_its_uplink_cannot_keep_up_to_date(swarm):
    with Hosts(["founder", "joiner"]) as hosts:
        swarm.launcher = hosts.launcher
        bucket = "tc qdisc add dev eth0 root tbf rate 2mbit burst 4000 limit 30000"
        subprocess.run([*hosts.launcher("founder"), *bucket.split()], check=True)
        at = {name: {"host_maddrs": [f"/ip4/{hosts.address(name)}/tcp/0"]} for name in hosts.names}
        founder = swarm.script("founder", rounds={"target_batch_size": 8, "compression": "none"}, peer=at["founder"])
        joiner = swarm.script("joiner", peer=founder.address | at["joiner"])
        joiner.wait_for("step", lambda event: event["trainers"] == 2)
    assert "to catch up" in founder.wait_for("waiting")["message"]
    assert len(joiner.events("downloaded")) <= 2
