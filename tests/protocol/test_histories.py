"""Plays the scripts in histories/ on the real node. POTLUCK_TEST_REWRITE=1 puts the traces that they give into them."""

import os
from pathlib import Path

import pytest

from potluck.testing.simulator.script import Script

SCRIPTS = sorted(Path(__file__).with_name("histories").glob("*.txt"))


@pytest.mark.parametrize("sync", ["gradients", "local"])
@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_a_history_goes_as_it_is_written(path, sync):
    played = Script(sync).play(path.read_text())
    if sync == "gradients":  # with overlap the same facts hold, but things happen in another order
        if os.environ.get("POTLUCK_TEST_REWRITE"):
            path.write_text(played)
        assert played == path.read_text()


@pytest.mark.parametrize("line", ["expect a step=5", "until a role=follower within=3", "expect a event=fork"])
def test_a_false_fact_fails_a_script(line):
    with pytest.raises(AssertionError, match="found"):
        Script("gradients").play(f"found a\n{line}")
