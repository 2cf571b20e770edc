"""Copies history.sqlite to Weights & Biases, from wherever it last left off."""

import os
import threading
from pathlib import Path
from typing import Any

import msgspec

from potluck.aux.jobs import Answer, Worker, work_on_order
from potluck.aux.metrics_store import opened
from potluck.peer.errors import PotluckError, one_line

FINISHING_SECONDS = 20
_MOST_OPENINGS = 5  # after which the peer waits, and starts this job again
_DELETED = "previously created and deleted"  # W&B's refusal of an id has no code of its own
_COLUMNS = {
    "steps": 'loss AS "train/loss", samples, total_samples, samples / seconds AS samples_per_second, trainers, '
    "learning_rate, rollbacks",
    "evals": 'loss AS "held_out/loss"',
}


class WandbOrder(msgspec.Struct):
    project: str
    id: str
    metrics_store: str
    settings: dict[str, Any]
    look_seconds: float = 60  # between looks at whether the run is still there


def _cursor(destination: str, table: str) -> str:
    return f"wandb {destination} {table}"


def _rewind(order: WandbOrder) -> None:
    with opened(Path(order.metrics_store)) as database:
        cursors = [(_cursor(f"{order.project} online", table),) for table in _COLUMNS]
        database.executemany("DELETE FROM cursors WHERE name = ?", cursors)


def _copy_news(run: Any, path: Path, destination: str) -> None:
    for table, columns in _COLUMNS.items():
        cursor = _cursor(destination, table)
        with opened(path) as database:
            since = "COALESCE((SELECT serial FROM cursors WHERE name = ?), 0)"
            query = f"SELECT serial, step AS global_step, {columns} FROM {table} WHERE serial > {since} ORDER BY serial"
            rows = list(map(dict, database.execute(query, (cursor,))))
        for row in rows:
            run.log({name: value for name, value in row.items() if name != "serial" and value is not None})
        if rows:
            with opened(path) as database:
                database.execute("REPLACE INTO cursors VALUES (?, ?)", (cursor, rows[-1]["serial"]))


def _open(order: WandbOrder, id: str, *, keyless: bool, interrupted: threading.Event) -> Any:
    import wandb

    run = wandb.init(
        project=order.project,
        id=id,
        name=str(order.settings.get("experiment_prefix")),
        config=order.settings,
        resume="allow",
        dir=Path(order.metrics_store).parent,
        mode="offline" if keyless else None,
        settings=wandb.Settings(
            # Or it would go on taking rows, and send none, once the service has refused some.
            stop_on_fatal_error=True,
            stop_fn=interrupted.set,
            # The curves are the swarm's: nothing about this machine goes with them.
            host="potluck",
            console="off",
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        ),
    )
    # W&B drops a step= that goes back, as the run's does in a rollback.
    run.define_metric("*", step_metric="global_step")
    return run


def _watch(path: str, seconds: float, interrupted: threading.Event) -> None:
    """The service need not refuse the rows of a deleted run, so this asks for it. The answer may take long."""
    import wandb
    from wandb.apis.public.runs import RunNotFoundError

    while not interrupted.wait(seconds):
        try:
            wandb.Api().run(path)
        except Exception as error:  # noqa: BLE001 - any other failure says nothing about the run
            if isinstance(getattr(error, "exc", error), RunNotFoundError):  # which a CommError may wrap
                interrupted.set()


def _follow(run: Any, order: WandbOrder, worker: Worker, interrupted: threading.Event) -> None:
    path, destination = Path(order.metrics_store), f"{order.project} {run.settings.mode}"
    if run.settings.mode == "online":
        threading.Thread(target=_watch, args=(run.path, order.look_seconds, interrupted), daemon=True).start()
        if not run.resumed:  # in time, W&B forgets a deleted run and takes its id again
            _rewind(order)
    while not (worker.dismissed.wait(1) or interrupted.is_set()):
        _copy_news(run, path, destination)
    if not interrupted.is_set():
        _copy_news(run, path, destination)
    run.finish()


def _feed(order: WandbOrder, worker: Worker) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(FINISHING_SECONDS))  # it would retry a deleted run for minutes
    import wandb

    path, counter = Path(order.metrics_store), _cursor(order.project, "deleted")
    for _ in range(_MOST_OPENINGS):
        with opened(path) as database:
            (deleted,) = database.execute("SELECT serial FROM cursors WHERE name = ?", (counter,)).fetchone() or (0,)
        id, interrupted = f"{order.id}-{deleted + 1}" if deleted else order.id, threading.Event()
        try:
            keyless = os.environ.get("WANDB_MODE", "online") == "online" and not wandb.login(prompt=False, verify=False)
            run = _open(order, id, keyless=keyless, interrupted=interrupted)
            remedy = ", since it has no key: run 'wandb login' and restart this peer" if keyless else ""
            place = f"is logged offline, in {path.parent / 'wandb'}{remedy}" if run.offline else f"is at {run.url}"
            worker.tell(Answer(place + ", in place of one that was deleted" * bool(deleted)))
            _follow(run, order, worker, interrupted)
        except wandb.Error as error:
            if _DELETED not in str(error):
                raise PotluckError(one_line(error)) from error
            _rewind(order)
            with opened(path) as database:
                database.execute("REPLACE INTO cursors VALUES (?, ?)", (counter, deleted + 1))
        if worker.dismissed.is_set():
            return
    raise PotluckError(f"it has stopped or refused the run {_MOST_OPENINGS} times")


if __name__ == "__main__":
    work_on_order(WandbOrder, _feed, grace=FINISHING_SECONDS)
