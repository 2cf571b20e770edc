"""All that an auxiliary peer does beside keeping its replica up to date."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol, Self

from potluck.aux.dashboard.server import Dashboard
from potluck.aux.metrics_store import MetricsStore, last_held_out, last_incidents
from potluck.aux.monitor import Monitor
from potluck.aux.wandb import WandbLink
from potluck.peer.config.arguments import AuxiliaryPeerArguments, HFTrainerArguments
from potluck.peer.optim.session import Session
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.signals import Stop

_TICK = 0.5


class Duty(Protocol):
    """Is tended, and hears of steps, only by whoever has the engine's turn."""

    def tend(self) -> None: ...

    def close(self) -> None: ...


class Host:
    def __init__(self, args: AuxiliaryPeerArguments, bootstrap: Bootstrap, stop: Stop) -> None:
        self._args, self._bootstrap, self._stop = args, bootstrap, stop
        self._cleanup = contextlib.ExitStack()
        self._metrics_store = MetricsStore(bootstrap.folder.metrics_store, bootstrap.events)
        self._cleanup.callback(self._metrics_store.close)
        self._duties: list[Duty] = []
        self._finish_uploads: Callable[[], None] = lambda: None
        self._dashboard = (
            Dashboard(args.dashboard_host, args.dashboard_port, self._metrics_store) if args.dashboard else None
        )
        if self._dashboard:
            bootstrap.events.emit("dashboard", f"The dashboard is at {self._dashboard.url}", url=self._dashboard.url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if kind in (None, KeyboardInterrupt):
                self._stop.allow_ctrl_c()
                self._finish_uploads()

    def attend(self, session: Session, trainer_args: HFTrainerArguments | None, *duties: Duty) -> None:
        """Before the participation starts, so that no step is missed. `trainer_args` if the model can be built."""
        replica, status_tracker = session.replica, session.engine.status_tracker
        status_tracker.incidents.extend(last_incidents(self._metrics_store.path))

        def follow(event: dict[str, Any]) -> None:
            if event["event"] in ("step", "ready", "downloaded"):
                self._metrics_store.follow(
                    replica.history, replica.run.manifest.optimizer.rate, replica.run.rollbacks_by
                )
                if event["event"] != "step":
                    status_tracker.held_out = last_held_out(self._metrics_store.path)

        self._bootstrap.events.listeners.append(follow)
        self._duties += duties
        if self._args.wandb_project:
            self._duties.append(WandbLink(self._args.wandb_project, self._bootstrap, replica))
        if self._args.repo_url:
            from potluck.aux.hub.publisher import Publisher  # with the Hub's client, which few peers need

            self._duties.append(publisher := Publisher(self._args, trainer_args, session))
            self._finish_uploads = publisher.finish
        for duty in self._duties:
            self._cleanup.callback(duty.close)

    def watch(self, session: Session, max_steps: int, after_step: Callable[[], None]) -> None:
        monitor, engine = Monitor(session, self._args.refresh_period), session.engine
        try:
            while True:
                with engine.lock:
                    step = session.replica.history.step
                    for duty in self._duties:
                        duty.tend()
                    if self._dashboard:
                        self._dashboard.post(engine.status_tracker.summary())
                if engine.ended or self._stop.requested or step >= max_steps:
                    return
                session.wait_for_step(step + 1, timeout=min(monitor.gather_if_due(), _TICK))
                after_step()
        finally:
            self._stop.hold_off()
