"""A snapshot comes from all donors at once, through their faults and the joiner's own, and a repair ends."""

import signal
import time

import pytest

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.checkpoint.download import PIECE_BYTES, Download
from potluck.testing.startup import FAULTY
from potluck.testing.swarm import assert_one_history, read_lines, wait_until

pytestmark = [pytest.mark.swarm, pytest.mark.slow]

SHARD_BYTES = 2**20
MODELS = {"local": {"width": 1792}, "gradients": {"width": 1024}}  # both snapshots have 13 MB


def start(swarm, name, sync, through=None, **options):
    rounds = {"target_batch_size": 24, "sync": sync, "averaging_expiration": 5}
    place = {"peer": through.address} if through else {"rounds": rounds}
    usual = {"seconds": 0.1, "env": FAULTY, "shard_bytes": SHARD_BYTES}
    return swarm.script(name, **place | MODELS[sync] | usual | options)


def three_donors(swarm, sync, errors=(0, 0)):
    first = start(swarm, "first", sync)
    others = [start(swarm, f"other{number}", sync, first, step_error=error) for number, error in enumerate(errors)]
    step = first.wait_for("step", lambda event: event["trainers"] == 3)["step"]
    first.wait_for_step(step + 2)
    return [first, *others]


def id_of(peer):
    return peer.wait_for("ready")["peer_id"]


def bytes_on_disk(peer):
    found = Download.find(peer.folder / "journal" / "download.zip")
    stored = found.stored().items() if found else ()
    sizes = (found.listing.sizes[name] - piece * PIECE_BYTES for name, (_, pieces) in stored for piece in pieces)
    return sum(min(size, PIECE_BYTES) for size in sizes)


def received(joiner, donor=None):
    counts = (item for event in joiner.events("transfer") for item in event["received"].items())
    return sum(count for peer, count in counts if donor is None or peer == id_of(donor))


def first_own_step(peer):
    return peer.wait_for("step", lambda event: event["own_samples"])


@pytest.mark.parametrize(("sync", "errors", "steps_away"), [("local", (0, 0), 40), ("gradients", (2e-7, -2e-7), 3)])
def test_a_killed_joiner_goes_on_with_its_download_from_all_donors(swarm, sync, errors, steps_away):
    donors = three_donors(swarm, sync, errors)
    for donor in donors:
        donor.arm("slow", seconds=0.2)
    joiner = start(swarm, "joiner", sync, donors[0], prepares=True, env=FAULTY | {"FAULT_WATCH_DISK": "1"})
    wait_until(lambda: bytes_on_disk(joiner) > 3 * SHARD_BYTES, "a download beside the preparation")
    joiner.signal_tree(signal.SIGKILL)
    donors[0].wait_for_step(max(donors[0].steps) + steps_away)  # 40 is more than a journal keeps by itself
    kept, pinned = bytes_on_disk(joiner), Download.find(joiner.folder / "journal" / "download.zip").listing.step
    (joiner.folder / "prepared").touch()

    joiner = swarm.again(joiner)
    assert joiner.wait_for("downloaded")["step"] == pinned
    snapshot = Archive.open(joiner.folder / "journal" / "snapshot.zip")
    disk = read_lines(joiner.folder / "disk.jsonl")
    transfer = joiner.events("transfer")[0]
    assert 3 * SHARD_BYTES < transfer["kept"] == kept < transfer["size"] / 2
    assert received(joiner) <= transfer["size"] - kept + SHARD_BYTES
    assert min(received(joiner, donor) for donor in donors) >= SHARD_BYTES
    assert "Downloading the model: 100%" in joiner.output
    large = [entry for entry in disk if entry["bytes"] >= PIECE_BYTES]
    assert {"fsync", "piece_hash", "write"} <= {entry["call"] for entry in large}
    assert not [entry for entry in large if entry["on_loop"]]

    step = first_own_step(joiner)["step"]
    digests = {peer.wait_for_step(step)["digest"] for peer in (*donors, joiner)}
    assert (len(digests), snapshot.index.mixed) == ((1, False) if sync == "local" else (4, True))
    assert not [event for peer in (*donors, joiner) for event in peer.events("repair")]
    assert not list((joiner.folder / "journal").glob("download*"))
    for donor in donors:
        wait_until(lambda d=donor: len(list((d.folder / "journal").glob("*.step"))) <= 36, "the pin's release")


@pytest.mark.parametrize("fates", [("garble", "kill"), ("refuse", "freeze")])
def test_a_donor_that_fails_costs_only_its_own_pieces(swarm, fates):
    first, second, third = three_donors(swarm, "local")
    first.arm(fates[1], phase="serving")  # the reference
    second.arm(fates[0])
    third.arm("slow", seconds=0.02)
    joiner = start(swarm, "joiner", "local", first)
    downloaded, struck = joiner.wait_for("downloaded"), first.fired()[0]
    assert second.fired()
    assert downloaded["time"] - struck < 15
    transfers = joiner.events("transfer")
    assert {event["step"] for event in transfers} == {downloaded["step"]}
    assert received(joiner, third) <= transfers[-1]["size"] + SHARD_BYTES
    assert received(joiner, second) <= 3 * SHARD_BYTES
    assert ("does not match its hash" if fates[0] == "garble" else "on purpose") in transfers[-1]["errors"][
        id_of(second)
    ]
    third.wait_for_step(first_own_step(joiner)["step"])
    assert_one_history(third, joiner)


def test_weights_that_the_next_record_contradicts_are_not_loaded(swarm):
    first, second, _ = three_donors(swarm, "local")
    first.arm("counterfeit", seconds=1.5)  # for each chunk, so that the next step is made before its shard is in
    joiner = start(swarm, "joiner", "local", first)
    step = first_own_step(joiner)["step"]
    assert first.fired()
    (downloaded,) = joiner.events("downloaded")
    assert downloaded["digest"] == second.steps[downloaded["step"]]["digest"]
    assert not joiner.events("repair")
    assert second.wait_for_step(step)["digest"] == joiner.steps[step]["digest"]


def test_a_joiner_that_is_still_preparing_holds_nobody_up_and_can_be_refused(swarm):
    first = start(swarm, "first", "local", seconds=0.02)
    first.arm("slow", seconds=0.5)
    joiner = start(swarm, "joiner", "local", first, prepares=True, width=96)
    wait_until(lambda: bytes_on_disk(joiner), "a download beside the preparation")
    first.wait_for_step(max(first.steps) + 20)
    assert not first.events("waiting")
    assert bytes_on_disk(joiner) < 12 * SHARD_BYTES
    (joiner.folder / "prepared").touch()
    began = time.monotonic()
    joiner.process.wait(60)
    assert time.monotonic() - began < 5
    assert "the model differs from the run's" in joiner.output


def test_a_repair_loads_the_head_and_repairs_that_repeat_end_in_an_error(swarm):
    first = swarm.script("first", rounds={"target_batch_size": 32, "min_trainers": 2}, seconds=0.02)
    unlike = swarm.script("unlike", peer=first.address, seconds=0.02, step_error=0.01)
    assert unlike.process.wait(120) == 1
    assert "computes a step differently from the other peers: use the same optimizer" in unlike.output
    repairs, loads = unlike.events("repair"), unlike.events("downloaded")[1:]
    assert [event["step"] for event in repairs] == [event["step"] for event in loads] == [1, 2, 3]
    assert [event["digest"] for event in loads] == [first.steps[step]["digest"] for step in (1, 2, 3)]
    swarm.script("alike", peer=first.address).wait_for_step(8)
