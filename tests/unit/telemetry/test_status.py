"""The state of a run, and the reason for it."""

from types import SimpleNamespace

import pytest

from potluck.peer.protocol.messages import Profile, RosterEntry
from potluck.peer.telemetry import status, step_log
from potluck.testing.runs import A, B, make_run, make_step, member

from support.amending import founded, history_of


class Watched:
    """A run of two trainers with a target of 100 samples, on a clock that the test moves."""

    def __init__(self, monkeypatch, step_seconds, run=None):
        self.now = 0.0
        self.rate = 50 / step_seconds
        monkeypatch.setattr(status, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(status.summary, "pace", lambda _: (step_seconds, 2 * self.rate))
        run, history = run or make_run(target_batch_size=100, min_trainers=2), history_of()
        replica = SimpleNamespace(run=run, rules=run.rules, history=history, target=100, divergence=None)
        self.tracker = status.StatusTracker(replica, 15)

    def after(self, seconds, samples=0, *, peers=(A, B), waiting=None):
        self.now += seconds
        entry = RosterEntry(None, None, Profile(True, True, False, 1), self.rate, samples)
        self.tracker.take_gathering(peers and dict.fromkeys(peers, entry), {}, waiting)
        summary = self.tracker.summary([], "")
        return summary.state, summary.reason


def test_samples_that_are_thrown_away_over_and_over_are_not_training(monkeypatch):
    run = Watched(monkeypatch, 10)
    states = [run.after(5, samples) for samples in (10, 50, 0) * 8]
    assert states[5] == ("training", None)
    assert states[-3:-2] == [("stalled", "For 1m 45s, samples are computed, but no step takes them")]
    assert {state for state, _ in states[-3:]} == {"stalled"}
    run.tracker.take_step()
    assert run.after(1) == ("training", None)


@pytest.mark.parametrize(("step_seconds", "state"), [(1, "stalled"), (3600, "training")])
def test_a_stall_goes_by_the_pace(monkeypatch, step_seconds, state):
    run = Watched(monkeypatch, step_seconds)
    run.after(0)
    assert [run.after(100)[0], run.after(900)[0]] == [state, state]


def test_a_trainer_that_is_first_asked_in_a_stall_does_not_take_old_samples_for_progress(monkeypatch):
    run = Watched(monkeypatch, 10)
    run.tracker.take_trainers(2)
    assert run.after(1000, 30)[0] == "stalled"


def test_a_run_that_makes_no_step_says_why(monkeypatch):
    run = Watched(monkeypatch, 10)
    few = "Waiting for trainers: 1 present, and min_trainers is 2. The founder can lower it with potluck amend"
    assert run.after(1000, peers=[A]) == ("waiting", few)
    assert run.after(1) == ("training", None)
    assert run.after(1, waiting="The leader's reason") == ("waiting", "The leader's reason")
    assert run.after(1000, waiting="x" * 500) == ("stalled", "x" * 400)
    assert run.after(1, peers=None) == ("stalled", "No leader answers")
    run.rate = 0
    assert run.after(1) == ("stalled", "No trainer has finished a batch")


BY_SAMPLES = founded(sync="local", target_batch_size="auto", total_steps=None, total_samples=1000)


def test_the_time_left_of_a_run_by_samples_goes_by_its_speed(monkeypatch):
    watched = Watched(monkeypatch, 10, BY_SAMPLES)
    watched.after(1, samples=20)
    summary = watched.tracker.summary([], "")
    assert (summary.total_steps, summary.total_samples, summary.seconds_left) == (None, 1000, (1000 - 40) / 10)


def test_short_planned_steps_get_a_line_every_few_seconds_and_at_the_end(monkeypatch):
    lines, events, history = [], [], history_of()
    monkeypatch.setattr(step_log, "time", SimpleNamespace(monotonic=lambda: history.step / 2))
    log = step_log.StepLog(SimpleNamespace(say=lines.append, emit=lambda name, *_, **__: events.append(name)), A, 1.0)
    traffic = SimpleNamespace(exchange_seconds=0, sent_bytes=0, received_bytes=0)
    for _ in range(25):
        history.append(make_step(member(A, 40), after=history.head))
        log.write(history.head, "", traffic, BY_SAMPLES.latest, history)
    assert [line.split()[1] for line in lines] == ["1", "11", "21", "25"]
    assert lines[1].startswith("step 11 (44% of 1,000 samples)") and lines[1].endswith("0.50 s/step | 0m 07s left")
    assert events.count("step") == 25
