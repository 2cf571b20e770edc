"""A run with tiny-lm's schedule, and its founder's amendments."""

from msgspec.structs import replace

from potluck.peer.protocol.history import History
from potluck.peer.protocol.manifest import Amendment, GroupSpec, OptimizerSpec, Run
from potluck.testing.runs import KEYS, A, make_run, make_step, member

TINY_LM = {"lr_scheduler_type": "linear", "warmup_steps": 10, "total_steps": 200, "target_batch_size": 72}


def founded(rate=6e-3, **settings):
    manifest, optimizer = make_run().manifest, OptimizerSpec("SGD", (GroupSpec((), {"lr": rate}),))
    return Run.open(
        KEYS[0].sign_value(replace(manifest, settings=manifest.settings | TINY_LM | settings, optimizer=optimizer))
    )


def history_of(*sizes):
    """With steps of so many samples."""
    history = History.starting_with(make_step(member(A)))
    for samples in sizes:
        history.append(make_step(member(A, samples), after=history.head))
    return history


def amended(run, from_step=0, **settings):
    return run.revised(KEYS[0], amendments=(*run.manifest.amendments, Amendment(from_step, settings)))
