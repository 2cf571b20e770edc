"""events.jsonl and the logs stay within their bounds."""

import json

import pytest

from potluck.peer.telemetry import log_files
from potluck.peer.telemetry.events import Events
from potluck.testing.swarm import read_lines

KEPT, EVERY = 2**12, 2**15


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    monkeypatch.setattr(log_files, "KEPT_BYTES", KEPT)
    monkeypatch.setattr(log_files, "TRIM_EVERY_BYTES", EVERY)


def test_a_flood_pushes_out_only_the_oldest_of_its_own_kind(tmp_path):
    events = Events(path := tmp_path / "events.jsonl")
    events.emit("ready")
    for number in range(4000):
        events.emit("step" if number % 10 == 0 else "round_failed", number=number, cause="x" * 100)
        if number == 3500:
            events.close()  # until here, trimming has run beside the writes
    events.close()
    kept = read_lines(path)
    steps = [event for event in kept if event["event"] == "step"]
    numbers = [event["number"] for event in kept[1:]]
    assert (kept[0]["event"], numbers, numbers[-20:]) == ("ready", sorted(numbers), list(range(3980, 4000)))
    assert [event["number"] for event in steps] == list(range(0, 4000, 10))
    assert path.stat().st_size - sum(len(json.dumps(event)) + 1 for event in steps) < 3 * EVERY


@pytest.mark.parametrize("whole", [0, 2])
@pytest.mark.parametrize("broken", [1, 100_000])
def test_a_line_that_a_kill_has_cut_short_does_not_spoil_the_next(tmp_path, whole, broken):
    (path := tmp_path / "events.jsonl").write_text('{"event": "step"}\n' * whole + "{" * broken)
    Events(path).emit("ready")
    assert [event["event"] for event in read_lines(path)] == ["step"] * whole + ["ready"]


def test_a_log_keeps_its_end_while_its_writer_holds_it_open(tmp_path):
    with (path := tmp_path / "jobs.log").open("a", buffering=1) as writer:
        for number in range(5000):
            print(number, file=writer)
            log_files.trim_log(path)
            assert path.stat().st_size <= 2 * KEPT
    numbers = [int(line) for line in path.read_text().splitlines()]
    assert numbers == list(range(numbers[0], 5000))
    assert path.stat().st_size > KEPT - 10
