"""All that an auxiliary peer does beside keeping its replica up to date."""

import contextlib
from collections.abc import Callable
from typing import Protocol, Self

from potluck.aux.dashboard.server import Dashboard
from potluck.aux.metrics_store import MetricsStore, last_held_out
from potluck.aux.monitor import Monitor
from potluck.aux.wandb import WandbLink
from potluck.peer.config.arguments import AuxiliaryPeerArguments, HFTrainerArguments
from potluck.peer.optim.session import Session
from potluck.peer.runtime.bootstrap import Bootstrap
from potluck.peer.runtime.observer import Applied, Observer
from potluck.peer.runtime.signals import Stop
from potluck.peer.telemetry.log_files import trim_log

_TICK = 0.5


class Duty(Protocol):
    """A background job's keeper. It is tended about twice a second, under the engine's lock."""

    def tend(self) -> None: ...

    def close(self) -> None: ...


class _Curves(Observer):
    """Keeps the stored curves on the replica's history."""

    def __init__(self, store: MetricsStore, session: Session) -> None:
        self._store = store
        self._session = session

    def on_step(self, applied: Applied) -> None:
        self._follow()

    def on_state_loaded(self, *, abandons_branch: bool) -> None:
        self._follow()
        self._session.reporter.status.take_held_out(last_held_out(self._store.path))

    def _follow(self) -> None:
        replica = self._session.replica
        self._store.follow(replica.history, replica.run.manifest.optimizer.rate, replica.run.rollbacks_by)


class Host:
    """Runs an auxiliary peer's dashboard, metrics store and duties, and closes them after its last upload."""

    def __init__(self, args: AuxiliaryPeerArguments, bootstrap: Bootstrap, stop: Stop) -> None:
        self._args = args
        self._bootstrap = bootstrap
        self._stop = stop
        self._cleanup = contextlib.ExitStack()
        self.metrics_store = MetricsStore(bootstrap.folder.metrics_store, bootstrap.events)
        self._cleanup.callback(self.metrics_store.close)
        self._duties: list[Duty] = []
        self._finish_uploads: Callable[[], None] = lambda: None
        self._dashboard = (
            Dashboard(args.dashboard_host, args.dashboard_port, self.metrics_store) if args.dashboard else None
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

    def serve(self, session: Session, trainer_args: HFTrainerArguments | None, *duties: Duty) -> None:
        """Call it before the session starts, so that no step is missed. `trainer_args` if the model can be built."""
        replica, observers = session.replica, session.engine.observers
        observers.append(_Curves(self.metrics_store, session))
        self._duties += duties
        if self._args.wandb_project:
            self._duties.append(WandbLink(self._args.wandb_project, self._bootstrap, replica))
        if self._args.repo_url:
            from potluck.aux.hub.publisher import Publisher  # with the Hub's client, which few peers need

            self._duties.append(publisher := Publisher(self._args, trainer_args, session))
            self._finish_uploads = publisher.finish
        for duty in self._duties:
            self._cleanup.callback(duty.close)
        observers += [duty for duty in self._duties if isinstance(duty, Observer)]

    def watch(self, session: Session, max_steps: int, after_step: Callable[[], None]) -> None:
        monitor, engine = Monitor(session, self._args.refresh_period), session.engine
        with engine.lock:
            engine.observers.append(monitor)
        try:
            while True:
                with engine.lock:
                    step = session.replica.history.step
                    for duty in self._duties:
                        duty.tend()
                    if self._dashboard:
                        self._dashboard.post(session.reporter.summary())
                self.metrics_store.store_incidents()
                trim_log(self._bootstrap.folder.jobs_log)
                if engine.ended or self._stop.requested or step >= max_steps:
                    return
                session.wait_for_step(step + 1, timeout=min(monitor.gather_if_due(), _TICK))
                after_step()
        finally:
            self._stop.hold_off()
