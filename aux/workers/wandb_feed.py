"""Copies history.sqlite to Weights & Biases, from wherever it last left off."""

import os
from pathlib import Path
from typing import Any

import msgspec

from potluck.aux.chronicle import opened
from potluck.aux.jobs import Answer, Worker, work_on_order
from potluck.peer.errors import PotluckError, one_line

FINISHING_SECONDS = 20
_COLUMNS = {
    "steps": 'loss AS "train/loss", samples, total_samples, samples / seconds AS samples_per_second, trainers, '
    "learning_rate, rollbacks",
    "evals": 'loss AS "held_out/loss"',
}


class Order(msgspec.Struct):
    project: str
    id: str
    chronicle: str
    settings: dict[str, Any]


def _copy_news(run: Any, path: Path, destination: str) -> None:
    for table, columns in _COLUMNS.items():
        cursor = f"wandb {destination} {table}"
        with opened(path) as database:
            since = "COALESCE((SELECT serial FROM cursors WHERE name = ?), 0)"
            query = f"SELECT serial, step AS global_step, {columns} FROM {table} WHERE serial > {since} ORDER BY serial"
            rows = list(map(dict, database.execute(query, (cursor,))))
        for row in rows:
            run.log({name: value for name, value in row.items() if name != "serial" and value is not None})
        if rows:
            with opened(path) as database:
                database.execute("REPLACE INTO cursors VALUES (?, ?)", (cursor, rows[-1]["serial"]))


def _feed(order: Order, worker: Worker) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    path, mode = Path(order.chronicle), os.environ.get("WANDB_MODE", "online")
    try:
        keyless = mode == "online" and not wandb.login(prompt=False, verify=False)
        run = wandb.init(
            project=order.project,
            id=order.id,
            name=str(order.settings.get("experiment_prefix")),
            config=order.settings,
            resume="allow",
            dir=path.parent,
            mode="offline" if keyless else None,
            # The curves are the swarm's: nothing about this machine goes with them.
            settings=wandb.Settings(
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
        remedy = ", since it has no key: run 'wandb login' and restart this peer" if keyless else ""
        worker.tell(
            Answer(f"is logged offline, in {path.parent / 'wandb'}{remedy}" if run.offline else f"is at {run.url}")
        )
        destination = f"{order.project} {run.settings.mode}"
        while not worker.dismissed.wait(1):
            _copy_news(run, path, destination)
        _copy_news(run, path, destination)
        run.finish()
    except wandb.Error as error:
        raise PotluckError(one_line(error)) from error


if __name__ == "__main__":
    work_on_order(Order, _feed, grace=FINISHING_SECONDS)
