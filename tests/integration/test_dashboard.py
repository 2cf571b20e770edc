"""The dashboard in headless Chromium, and the other ways to watch a run."""

import json
import shutil
import time
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from potluck.aux.dashboard import server
from potluck.aux.metrics_store import MetricsStore, curves, opened
from potluck.peer.protocol.history import History
from potluck.peer.protocol.summary import Credit, HeldOut, Incident, PeerSummary, Summary
from potluck.peer.telemetry.events import Events
from potluck.testing.runs import A, make_run, make_step, member
from potluck.testing.swarm import POTLUCK, flags

from support.marks import needs

pytestmark = pytest.mark.swarm

MARKUP = "<img src=x onerror=document.title='hit'>"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.troubles = []
        page.on("request", lambda r: r.url.startswith(("http://127.0.0.1:", "data:")) or page.troubles.append(r.url))
        page.on("pageerror", lambda error: page.troubles.append(error))
        page.on("console", lambda line: "Content Security" in line.text and page.troubles.append(line.text))
        expect.set_options(timeout=60_000)
        yield page
        assert not page.troubles


def get(url, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.slow
@needs("chromium")
def test_a_real_run_is_shown_live_and_its_history_outlasts_a_restart(swarm, page):
    settings = {"seq_length": 16, "target_batch_size": 8, "per_device_train_batch_size": 4, "max_eval_samples": 8}
    settings |= {"total_steps": 10**5, "eval_steps": 5, "refresh_period": 0.5, "dashboard_port": 0}
    aux = swarm.command("aux", "aux", "tiny-lm", **settings)
    url, line = aux.wait_for("dashboard")["url"], aux.printed_line
    page.goto(url)
    expect(page.locator("#state")).to_have_text("waiting")
    reason = "Waiting for trainers: 0 present, and min_trainers is 1. A trainer has to join"
    expect(page.locator("#reason")).to_have_text(reason)
    assert (url.startswith("http://127.0.0.1:"), get(url, Host="rebound.example")[0]) == (True, 400)

    trainer = swarm.command("trainer", *line[1:], nickname="Zoë")
    expect(page.locator("#state")).to_have_text("training")
    row = page.locator("#peers tr", has_text="Zoë (guest)")
    for text in ("cpu", "direct", "%"):
        expect(row).to_contain_text(text)
    began = aux.wait_for_step(5)["step"]
    measured = aux.wait_for("eval", lambda event: event["step"] == began)
    assert measured["loss"] < aux.wait_for("eval")["loss"]
    assert aux.wait_for("best", lambda event: event["step"] == began)["loss"] == measured["loss"]
    assert aux.steps[began + 2]["time"] < measured["time"], "the rounds waited for the measurement"
    trainer.stop()
    expect(page.locator("#incidents")).to_contain_text("Zoë has left")
    samples, step = sum(event["samples"] for event in aux.events("step")), max(aux.steps)
    expect(page.locator("#leaderboard tbody td")).to_have_text(["1", "guest", f"{samples:,}"])
    expect(page.locator("#join")).to_contain_text(f"{line[3]} --invite YOUR_INVITE")

    status = swarm.start("status", [*POTLUCK, "status", *flags(aux.address), "--json"]).finish()
    printed, served = json.loads(status.output), json.loads(get(f"{url}summary.json")[1])
    assert printed | {"held_out": None} == served | {"held_out": None}  # a measurement may end in between
    assert (printed["step"], printed["held_out"]["step"] % 5) == (step, 0)
    gauges = {f.name: f.samples[0].value for f in text_string_to_metric_families(get(f"{url}metrics")[1]) if f.samples}
    assert (gauges["potluck_step"], gauges["potluck_credit"], gauges["potluck_trainers"]) == (step, samples, 0)
    assert get(f"{url}health") == (200, f'{{"state":"waiting","step":{step},"reason":"{reason}"}}')
    assert line[-1] not in page.content() + status.output

    aux.stop()
    expect(page.locator("#state")).to_contain_text("does not answer")
    page.goto(swarm.again(aux).wait_for("dashboard")["url"])
    expect(page.locator("#incidents")).to_contain_text("Zoë has left")
    expect(page.locator("#loss .scatterlayer .trace")).to_have_count(2)
    training, held_out = page.evaluate("document.getElementById('loss').data")
    assert (training["x"][-1], held_out["x"][:2], held_out["y"][1]) == (step, [0, 5], measured["loss"])


@needs("chromium")
def test_a_long_run_with_hostile_names_is_quick_and_fits_a_phone(tmp_path, page, monkeypatch):
    metrics_store = MetricsStore(tmp_path / "history.sqlite", Events(tmp_path / "events"))
    with opened(metrics_store.path) as database:
        rows = ((step, 1 + 1 / step) for step in range(1, 100_001))
        database.executemany("INSERT INTO steps (step, loss, samples, seconds) VALUES (?, ?, 64, 2.0)", rows)
    board = server.Dashboard("127.0.0.1", 0, metrics_store)
    assert get(f"{board.url}health")[0] == 503
    peers = [PeerSummary(A, MARKUP, "W" * 48, True, MARKUP, 1.0, "relayed", 0.5, 7)]
    credit, incidents = [Credit(MARKUP, 5)], [Incident(0, MARKUP + A)]
    board.post(Summary(MARKUP, "training", 10**5, 10**6, 0.5, 1, 1.0, None, 32, 1e6, peers, credit, incidents, MARKUP))

    began = time.process_time()
    drawn = json.loads(get(f"{board.url}curves.json")[1])
    assert time.process_time() - began < 1
    assert (len(drawn["training"]["steps"]), set(drawn["throughput"]["values"])) == (501, {32})

    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(board.url)
    expect(page.locator("#throughput .scatterlayer .trace")).to_have_count(1)
    for part in ("#name", "#peers", "#leaderboard", "#incidents", "#join"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    board.post(Summary("a", "training", 7, None, 0, 250, 1.0, None, 32, 9, [], [], [], "", total_samples=1000))
    expect(page.locator("#progress-text")).to_have_text("Step 7 (25% of 1,000 samples)")
    assert page.evaluate("document.getElementById('progress').value") == 0.25

    monkeypatch.setattr(server, "STALL_SECONDS", 0)
    status, health = get(f"{board.url}health")
    assert (status, json.loads(health)["state"]) == (503, "stalled")
    expect(page.locator("#reason")).to_contain_text("has stopped following")


def test_the_history_drops_undone_steps_and_survives_damage(tmp_path):
    path, events = tmp_path / "history.sqlite", Events(tmp_path / "events")
    path.write_bytes(b"not a database" * 100)
    metrics_store = MetricsStore(path, events)
    assert path.with_suffix(".sqlite.damaged").exists()
    for sizes in ([1, 1, 1, 1], [1, 1, 2]):
        history = History.starting_with(make_step(member(A)))
        for size in sizes:
            history.append(make_step(member(A, size), after=history.head))
        with opened(path) as editor:
            editor.execute("BEGIN IMMEDIATE")
            metrics_store.follow(history, 1.0, make_run().rollbacks_by)  # fails, and is made up for
        metrics_store.follow(history, 1.0, make_run().rollbacks_by)
        metrics_store.add_held_out(HeldOut(len(sizes) // 4 * 4 or 2, 1.0))
    assert (curves(path)["training"]["steps"], curves(path)["held_out"]["steps"]) == ([1, 2, 3], [2])
