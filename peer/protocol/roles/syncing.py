"""The role of a node that takes another's state."""

import contextlib

from potluck.peer.errors import OutpacedError, SilentError, UnreachableError
from potluck.peer.protocol.discovery import Discovery
from potluck.peer.protocol.effects import FetchStep, LoadSnapshot, StoreStep
from potluck.peer.protocol.events import Event, Fetching
from potluck.peer.protocol.history import History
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
        self._leader = plan.leader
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
        if self._leader is None or self._leader in (state.me, *self.discovery.failures.suspects()):
            return Elect(why)
        if state.rolled_back or state.needs_state:
            return Elect(why)
        state.current = True
        return Follow(why, self._leader)  # another survey could take longer than a round, and we would never arrive

    def _replay(self) -> Procedure[bool]:
        state, claim = self.state, self._plan.claim
        if not claim or claim.forks or state.needs_state:
            return False
        donor, last = claim.peer, claim.step
        if claim.next and state.held and self.discovery.forks.is_witnessed(claim):
            # The rest of its claim has to win by itself.
            self._leader = self._leader if last == claim.next.record.step else None
            yield StoreStep(claim.next, state.held.parts)
            yield from self.append(claim.next)
            return True
        if not state.env.replay_is_cheaper(last - state.history.step):
            return False
        state.trace(f"replays steps {state.history.step + 1} to {last}")
        try:
            while state.history.step < last:
                self.fetched_through = state.history.step
                yield from self.append((yield FetchStep(donor, state.history.head)))
        except (SilentError, OutpacedError):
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
        least = plan.claim.step if plan.claim and plan.claim.forks else 0
        state.known_history, steps = yield LoadSnapshot(
            plan.donor, plan.abandons_branch, plan.repair, least, self._accepts
        )
        state.needs_state = False
        state.held = state.obstacle = None
        for step in steps:
            yield from self.append(step)

    def _accepts(self, offered: History) -> bool:
        """A donor must not use the occasion to replace our history with some other."""
        state, plan = self.state, self._plan
        if plan.claim and not (state.needs_state or state.rolled_back):
            return self.discovery.forks.bears_out(plan.claim, offered)
        return not plan.repair or offered.holds(state.history.step, state.history.head.id)
