"""The role of a node that takes another's state."""

import contextlib

from potluck.peer.errors import SilentError, UnreachableError
from potluck.peer.protocol.discovery import Discovery
from potluck.peer.protocol.effects import FetchStep, LoadSnapshot
from potluck.peer.protocol.events import Event, Fetching
from potluck.peer.protocol.repairs import Repairs
from potluck.peer.protocol.roles.base import Elect, Follow, Role, Sync, Transition
from potluck.peer.protocol.scheduler import Procedure
from potluck.peer.protocol.state import NodeState


class Syncing(Role):
    """Replays the steps that it has missed or, if that costs more or cannot be done, loads a snapshot.

    Its history changes only once the replica has loaded the snapshot. Until then it neither leads nor serves weights.
    """

    name = "syncing"

    def __init__(self, state: NodeState, discovery: Discovery, plan: Sync, repairs: Repairs) -> None:
        super().__init__(state, discovery)
        self._plan = plan
        self._repairs = repairs
        self.donor = plan.donor

    def __str__(self) -> str:
        return f"{self.name} from {self.donor or 'its own checkpoint'}"

    def handle(self, event: Event) -> None:
        if isinstance(event, Fetching):
            self.fetched_through = event.step

    def run(self) -> Procedure[Transition]:
        state, plan = self.state, self._plan
        if plan.repair:
            self._repairs.check(state.history.step, state.run.rules.sync)
            text = f"This peer's weights have drifted from the swarm's; fetching them from {plan.donor}"
            state.notice("repair", text, warning=True, step=state.history.step, donor=plan.donor)
        with self.in_sight_of(plan.leader or plan.donor) if plan.donor else contextlib.nullcontext():
            if not (yield from self._replay()):
                yield from self._load_snapshot()
        if plan.repair:
            self._repairs.count(state.history.step)
        self.discovery.forks.forget()
        why = f"it has step {state.history.step}"
        if plan.leader is None or plan.leader in (state.me, *self.discovery.failures.suspects()):
            return Elect(why)
        if state.rolled_back or state.needs_state:
            return Elect(why)
        state.current = True
        return Follow(why, plan.leader)  # another survey could take longer than a round, and we would never arrive

    def _replay(self) -> Procedure[bool]:
        state, donor, last = self.state, self._plan.donor, self._plan.replay_to
        if not donor or last is None or state.needs_state or not state.env.replay_is_cheaper(last - state.history.step):
            return False
        state.trace(f"replays steps {state.history.step + 1} to {last}")
        try:
            while state.history.step < last:
                self.fetched_through = state.history.step
                yield from self.append((yield FetchStep(donor, state.history.head)))
        except SilentError:
            raise
        except UnreachableError:  # it may no longer have them
            return False
        return True

    def _load_snapshot(self) -> Procedure[None]:
        state, plan = self.state, self._plan
        state.current = False
        if state.known_history:  # the replica still reads our own steps from the journal
            yield from self.scheduler.until(lambda: state.needs_state or state.progress.head == state.history.head.id)
        state.trace("loads a snapshot")
        state.known_history, steps = yield LoadSnapshot(plan.donor, plan.abandons_branch, plan.repair)
        state.needs_state = False
        state.held = state.obstacle = None
        for step in steps:
            yield from self.append(step)
