"""What the founder's commands do to a simulated run, from one machine's folder."""

from typing import Any

from potluck.peer.protocol import events
from potluck.peer.protocol.manifest import Amendment, Rollback, Run, Values
from potluck.peer.protocol.messages import Announce
from potluck.testing.simulator.machine import Machine
from potluck.testing.simulator.replica import Checkpoint
from potluck.testing.simulator.world import FOUNDER_KEY, UNIX_START


def amend(machine: Machine, settings: Values) -> None:
    _sign(machine, amendments=(*_run(machine).manifest.amendments, Amendment(0, settings)))


def revoke(machine: Machine, name: str) -> None:
    _sign(machine, revoked=_run(machine).manifest.revoked | {name: _milliseconds(machine)})


def roll_back(machine: Machine, checkpoint: Checkpoint) -> None:
    machine.disk.rollback, head = checkpoint, checkpoint.history.head
    _sign(machine, rollbacks=(*_run(machine).manifest.rollbacks, Rollback(head.record.step, head.id, {})))


def _run(machine: Machine) -> Run:
    assert machine.disk.run is not None
    return machine.disk.run


def _milliseconds(machine: Machine) -> int:
    return int(1000 * (UNIX_START + machine.world.now + machine.clock_error))


def _sign(machine: Machine, **changes: Any) -> None:
    run = _run(machine).revised(FOUNDER_KEY, _milliseconds(machine), **changes)
    machine.keep(run)
    machine.dispatch(events.Request(FOUNDER_KEY.peer_id, Announce(run.signed)))
