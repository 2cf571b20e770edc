"""All that an auxiliary peer does beside keeping its replica up to date."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol, Self

from potluck.aux.chronicle import Chronicle, last_held_out, last_incidents
from potluck.aux.dashboard import Dashboard
from potluck.aux.monitor import Monitor
from potluck.aux.wandb_link import WandbLink
from potluck.peer.optimizer.membership import Membership
from potluck.peer.optimizer.participation import Participation
from potluck.peer.settings.arguments import AuxiliaryPeerArguments, HFTrainerArguments
from potluck.peer.training.stopping import Stop

_TICK = 0.5


class Duty(Protocol):
    """Is tended, and hears of steps, only by whoever has the engine's turn."""

    def tend(self) -> None: ...

    def close(self) -> None: ...


class Host:
    def __init__(self, args: AuxiliaryPeerArguments, membership: Membership, stop: Stop) -> None:
        self._args, self._membership, self._stop = args, membership, stop
        self._cleanup = contextlib.ExitStack()
        self._chronicle = Chronicle(membership.folder.chronicle, membership.events)
        self._cleanup.callback(self._chronicle.close)
        self._duties: list[Duty] = []
        self._finish_uploads: Callable[[], None] = lambda: None
        self._dashboard = (
            Dashboard(args.dashboard_host, args.dashboard_port, self._chronicle) if args.dashboard else None
        )
        if self._dashboard:
            membership.events.emit("dashboard", f"The dashboard is at {self._dashboard.url}", url=self._dashboard.url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if kind in (None, KeyboardInterrupt):
                self._stop.allow_ctrl_c()
                self._finish_uploads()

    def attend(self, participation: Participation, trainer_args: HFTrainerArguments | None, *duties: Duty) -> None:
        """Before the participation starts, so that no step is missed. `trainer_args` if the model can be built."""
        replica, overview = participation.replica, participation.engine.overview
        overview.incidents.extend(last_incidents(self._chronicle.path))

        def follow(event: dict[str, Any]) -> None:
            if event["event"] in ("step", "ready", "downloaded"):
                self._chronicle.follow(replica.history, replica.run.manifest.optimizer.rate)
                if event["event"] != "step":
                    overview.held_out = last_held_out(self._chronicle.path)

        self._membership.events.listeners.append(follow)
        self._duties += duties
        if self._args.wandb_project:
            self._duties.append(WandbLink(self._args.wandb_project, self._membership, replica))
        if self._args.repo_url:
            from potluck.aux.publisher import Publisher  # with the Hub's client, which few peers need

            self._duties.append(publisher := Publisher(self._args, trainer_args, participation))
            self._finish_uploads = publisher.finish
        for duty in self._duties:
            self._cleanup.callback(duty.close)

    def watch(self, participation: Participation, max_steps: int, after_step: Callable[[], None]) -> None:
        monitor, engine = Monitor(participation, self._args.refresh_period), participation.engine
        try:
            while True:
                with engine.turn:
                    step = participation.replica.history.step
                    for duty in self._duties:
                        duty.tend()
                    if self._dashboard:
                        self._dashboard.post(engine.overview.summary())
                if engine.ended or self._stop.requested or step >= max_steps:
                    return
                participation.wait_for_step(step + 1, timeout=min(monitor.gather_if_due(), _TICK))
                after_step()
        finally:
            self._stop.hold_off()
