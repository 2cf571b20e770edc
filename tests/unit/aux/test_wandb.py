"""The job that feeds W&B, with the real client, against a stand-in for the service."""

import contextlib

import pytest

from potluck.aux.jobs import Job
from potluck.aux.metrics_store import MetricsStore, opened
from potluck.aux.workers.wandb_feed import FINISHING_SECONDS, WandbOrder
from potluck.peer.telemetry.events import Events
from potluck.testing.swarm import wait_until

from support.wandb_stand_in import Service

pytestmark = pytest.mark.slow


class Feed:
    def __init__(self, service, folder):
        self.service, self.folder, self.steps = service, folder, 0
        self.metrics_store = folder / "history.sqlite"
        with contextlib.closing(Events(folder / "events.jsonl")) as events:
            MetricsStore(self.metrics_store, events).close()

    def step(self):
        self.steps += 1
        with opened(self.metrics_store) as database:
            database.execute("INSERT INTO steps (step, loss) VALUES (?, 1.5)", (self.steps,))

    @contextlib.contextmanager
    def running(self, **more):
        job = Job(
            WandbOrder.__module__, WandbOrder("p", "run", str(self.metrics_store), {}, **more), self.folder / "jobs.log"
        )
        try:
            yield job
        finally:
            job.end(FINISHING_SECONDS)
            print((self.folder / "jobs.log").read_text())

    def wait_for_every_step_in(self, id):
        def logged():
            return [row["global_step"] for row in self.service.runs.get(id, ())]

        wait_until(lambda: len(logged()) >= self.steps, f"the rows of {id}", 40)
        assert logged() == list(range(1, self.steps + 1))


@pytest.fixture
def feed(tmp_path, monkeypatch):
    with Service() as service:
        settings = {"MODE": "online", "API_KEY": "k" * 40, "BASE_URL": service.url, "INIT_TIMEOUT": "4"}
        settings |= {"X_FILE_STREAM_TRANSMIT_INTERVAL": "1", "FINISH_TIMEOUT": "2"}
        settings |= dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield Feed(service, tmp_path)
        service.shutdown()


def test_a_deleted_run_is_replaced_with_its_history_and_the_new_one_is_resumed(feed):
    service = feed.service
    feed.step()
    with feed.running(look_seconds=1) as job:
        feed.wait_for_every_step_in("run")
        service.row_refusal = 200, {}  # nothing tells the client
        service.delete("run")
        feed.step()
        feed.wait_for_every_step_in("run-2")
        assert job.answer().value.endswith("/lab/p/runs/run-2, in place of one that was deleted")

    service.refused.clear()
    feed.step()
    with feed.running():
        feed.wait_for_every_step_in("run-2")
        assert not service.refused
        service.row_refusal, service.id_refusal = (404, {"error": "run not found"}), 410
        service.delete("run-2")
        feed.step()
        feed.wait_for_every_step_in("run-3")


def test_a_run_that_was_deleted_while_the_peer_was_away_gets_the_whole_history(feed):
    feed.step()
    with opened(feed.metrics_store) as database:
        database.execute("INSERT INTO cursors VALUES ('wandb p online steps', 1)")
    feed.service.deleted |= {"run", "run-2"}
    feed.service.id_refusal = 410
    feed.step()
    with feed.running():
        feed.wait_for_every_step_in("run-3")
