"""What a leader chooses for the next step, in a run that leaves the choice to it."""

from collections.abc import Sequence

from potluck.peer.config.arguments import MAX_COUNT
from potluck.peer.protocol.history import Plan, Record
from potluck.peer.protocol.manifest import Run

_BATCHES_EACH = 4


def plan_next(run: Run, records: Sequence[Record]) -> Plan | None:
    """`records` are the recent ones, and end in the one that is being committed. None if the run states it all."""
    last = records[-1]
    if run.at(last.step + 1).rules.target_batch_size != "auto":
        return None
    samples = _BATCHES_EACH * sum(work.samples / work.batches for work in last.works.values())
    return Plan(min(max(round(samples), 1), MAX_COUNT))
