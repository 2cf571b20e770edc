"""Output is written in order, and holds nothing up when it is not read."""

import os
import pty
import re
import subprocess
import sys
import termios

import pytest

from potluck.testing.swarm import wait_until

MOST_QUEUED, LINES = 1000, 9000  # a pipe holds 6,700 of them
PREAMBLE = f"""
import logging, pathlib, sys
from potluck.peer.telemetry import console
console.MOST_QUEUED = {MOST_QUEUED}
console.DRAIN_SECONDS = float(sys.argv[2])
"""
WRITERS = {
    "command": """
console.open_closed_descriptors()
console.queue_streams()
say = lambda number: print("line", number, file=sys.stderr if number % 2 else sys.stdout)
""",
    "script": """
logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
say = lambda number: console.show(f"line {number}") if number % 2 else console.log(logging.INFO, f"line {number}")
""",
}
FLOOD = f"""
for number in range({LINES}):
    say(number)
pathlib.Path(sys.argv[1]).touch()
"""


def start(kind, output, done, patience, more=""):
    command = [sys.executable, "-c", PREAMBLE + WRITERS[kind] + more + FLOOD, done, str(patience)]
    return subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_late_reader_gets_the_newest_lines_in_order_and_the_count_of_the_rest(tmp_path, kind):
    with start(kind, subprocess.PIPE, tmp_path / "done", 60) as process:
        wait_until((tmp_path / "done").exists, "the last line")
        output = process.stdout.read().decode()
    numbers = [int(number) for number in re.findall(r"^line (\d+)$", output, re.M)]
    dropped = sum(int(count.replace(",", "")) for count in re.findall(r"^([\d,]+) lines were dropped", output, re.M))
    assert numbers == sorted(set(numbers))
    assert numbers[-MOST_QUEUED:] == list(range(LINES - MOST_QUEUED, LINES))
    assert dropped == LINES - len(numbers) > 0


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("console", ["full pipe", "closed pipe", "stopped terminal"])
def test_a_console_that_takes_nothing_delays_neither_the_work_nor_the_exit(tmp_path, kind, console):
    ours, theirs = pty.openpty() if console == "stopped terminal" else os.pipe()
    with os.fdopen(ours, "rb") as reader, os.fdopen(theirs, "wb"):
        if console == "stopped terminal":
            termios.tcflow(theirs, termios.TCOOFF)
        elif console == "closed pipe":
            reader.close()
        process = start(kind, theirs, tmp_path / "done", 0.1, "console.DownloadBar().update('it', 0, 10)")
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert (tmp_path / "done").exists()


def test_a_script_without_logging_is_shown_the_level_that_it_states():
    program = """
import logging
from potluck.peer.telemetry import console
with console.at_level("info"):
    console.log(logging.DEBUG, "hidden")
    console.log(logging.INFO, "shown")
console.log(logging.INFO, "afterwards")
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60).stderr == b"shown\n"
