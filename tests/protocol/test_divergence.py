"""When a run counts as diverged, and what is kept to go back to."""

import json
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from potluck import HFTrainerArguments, TrainingPeerArguments, UsageError
from potluck.peer.checkpoint.folder import Folder
from potluck.peer.data.corpus import Corpus
from potluck.peer.protocol.changes import rollback_risks
from potluck.peer.protocol.divergence import find_divergence, last_proven, rate_is_untried
from potluck.peer.protocol.history import History, Step
from potluck.peer.protocol.manifest import ModelSpec, TensorSpec
from potluck.peer.telemetry.events import Events
from potluck.peer.training import lifecycle
from potluck.peer.training.evaluation import Score
from potluck.peer.training.exporter import Exporter
from potluck.testing.runs import KEYS, A, B, make_run, make_step, member

from support.amending import amended, founded

RUN = founded(task="causal-lm")
CALM = [3.0] * 20
FAR_UP = [30, 50, 40, 30] * 4


def history_of(losses, rates=(), data_from=None):
    """A loss is one trainer's, or a pair. `rates` are those of the last steps."""
    history = History.starting_with(make_step(member(A)))
    for number, (loss, rate) in enumerate(zip(losses, [1.0] * (len(losses) - len(rates)) + [*rates], strict=True), 1):
        own = zip((A, B), loss if isinstance(loss, tuple) else [loss], strict=False)
        members = [member(peer, work=replace(member(peer, 4).work, loss=each)) for peer, each in own]
        record = make_step(*members, after=history.head).record
        data = int(data_from is not None and number >= data_from)
        history.append(Step.open(KEYS[0].sign_value(replace(record, lr_factor=rate, data=data))))
    return history


@pytest.mark.parametrize(
    ("run", "history", "last_good"),
    [
        (RUN, history_of([*CALM, 9, 12, 10, 9], rates=[10] * 5), 18),
        (RUN, history_of([5.5, *[0.5] * 35, 7.9, 14.2, 9.9, 9.7], rates=[300] * 5), 34),  # a young run
        (RUN, history_of([*CALM, 5, 7, 9, 12, 10, 9], rates=[3] * 7), 20),
        (RUN, history_of([*CALM, *FAR_UP]), 18),
        (RUN, history_of([*CALM, 12, *FAR_UP]), 19),
        (RUN, history_of([5, *FAR_UP]), 0),
        (RUN, history_of([*CALM, *FAR_UP[1:]]), None),  # a spike can pass
        (RUN, history_of([*CALM, *FAR_UP[1:], 3, 40, 30]), None),
        (RUN, history_of([*CALM, *range(60, 20, -2)]), None),
        (RUN, history_of([0.1] * 20 + [8] * 40), None),  # a restart with other data
        (RUN, history_of([0.1] * 20 + [8] * 5, rates=[10] * 5), None),  # and with more steps
        (RUN, history_of([(0.1, 20)] * 20 + [20] * 20), None),  # the member with easy data has left
        (RUN, history_of([0.002, 3.5, 2.1, 3.7, 2.2], rates=range(1, 6)), None),  # a confident classifier warms up
        (RUN, history_of([*CALM, 9, 12, 10, 9]), None),  # harder data, at the same rate
        (RUN, history_of([0.01] * 20 + [1.5] * 4, rates=[10] * 5), None),
        (RUN, history_of([*CALM, *[(3.0, 1e6)] * 16]), None),  # one trainer's fault
        (RUN, history_of([*CALM, *FAR_UP], data_from=21), None),
        (founded(), history_of([*CALM, *FAR_UP]), None),  # a script's loss
        (founded(task="classification", problem_type="regression"), history_of([*CALM, *FAR_UP]), None),
    ],
)
def test_a_loss_is_ruinous_only_if_it_stays_far_up_for_everyone(run, history, last_good):
    found = find_divergence(run, history, 1.0, 1.0)
    assert (found and found.last_good) == last_good


def test_weights_that_explode_are_found_at_once_but_zeros_may_grow():
    run = make_run().revised(KEYS[0], model=ModelSpec((TensorSpec("w", (100,), "float32"),), (), "0" * 64))
    history = history_of(CALM)
    assert find_divergence(run, history, 2.0, 3e4).last_good == 19
    assert find_divergence(run, history, 0.0, 5.0) is None
    assert len(text := str(find_divergence(run, history, 2.0, 3e4))) < 370  # a summary has room for it
    assert "--detect_divergence false" in text


def test_a_rate_that_has_jumped_is_untried_until_a_loss_shows_its_effect():
    assert [rate_is_untried(history_of(CALM, rates=[5] * steps)) for steps in range(4)] == [False, True, True, False]
    assert not any(rate_is_untried(history_of([3] * steps, rates=range(1, steps + 1))) for steps in range(1, 9))


def test_no_step_of_a_spike_is_proven_however_long_it_lasts():
    assert last_proven(RUN, history_of(CALM)) == 18
    assert {last_proven(RUN, history_of([*CALM, *FAR_UP[:steps]])) for steps in (1, 7, 16)} == {18}


def test_rollbacks_that_look_like_slips():
    assert rollback_risks(RUN, RUN, 9000, 8500, [0, 8500, 9000]) == []
    assert rollback_risks(RUN, RUN, 9000, 500, [0, 500]) == []
    assert "undo most of the run" in rollback_risks(RUN, RUN, 9000, 500, [500, 8500])[0]
    assert "already being ruined" in rollback_risks(RUN, RUN, 9000, 8999, [8500])[0]
    ruinous = amended(RUN, learning_rate=3e3)
    assert "at the rate 3000" in rollback_risks(ruinous, RUN, 50, 32, [32])[0]
    assert rollback_risks(amended(RUN, from_step=51, learning_rate=3e3), RUN, 50, 32, [32])
    assert rollback_risks(amended(ruinous, learning_rate=3e-3), RUN, 50, 32, [32]) == []


@pytest.fixture
def workload(tmp_path):
    """Its models are strings."""

    def export(model, target, stays_here):
        target.mkdir()
        (target / "model.safetensors").write_text(str(model))

    folder, held_out = Folder(TrainingPeerArguments(output_dir=tmp_path)), [{"input_ids": torch.arange(3).numpy()}]
    return SimpleNamespace(
        bootstrap=SimpleNamespace(folder=folder, events=Events(folder.events)),
        factory=SimpleNamespace(export=export, task=None),
        args=HFTrainerArguments(),
        schedule=None,
        held_out=lambda _: held_out,
        measured_on=lambda _: Corpus("files", ()),
    )


def step_in(export):
    return json.loads((export / "potluck.json").read_text())["step"]


@pytest.fixture
def leave(workload, monkeypatch):
    """Leaves a run with these training losses, and gives the closing line."""

    def leave(losses, held_out, *, ended=True):
        monkeypatch.setattr(lifecycle, "evaluate", lambda *_: Score(held_out, 1, False, {}))
        replica = SimpleNamespace(run=RUN, rules=RUN.rules, history=history_of(losses), weights=True, in_doubt=False)
        replica.divergence, replica.halt = None, lambda found: setattr(replica, "divergence", found)
        session = SimpleNamespace(close=lambda: None, replica=replica, engine=SimpleNamespace(ended=ended))
        lifecycle.Lifecycle(workload, len(losses), None, lambda: None).leave(session)
        return json.loads(workload.bootstrap.folder.events.read_text().splitlines()[-1])["message"]

    return leave


def test_ruined_weights_do_not_replace_the_model_but_overfitted_ones_do(workload, leave):
    folder, good = workload.bootstrap.folder, [0.5] * 10
    leave(good, 0.47)
    assert "is left as it was" in leave([*good, 7.9, 9.9], 7.9, ended=False)
    with pytest.raises(UsageError, match=r"was not written.* the held-out loss is 7\.9"):
        leave([*good, 7.9, 9.9], 7.9)
    assert step_in(folder.model) == 10
    assert "at step 10: that model" in leave([*good, 0.001, 2.0], 3.5)
    assert (step_in(folder.model), step_in(folder.best)) == (12, 10)


def test_a_best_model_that_cannot_be_written_costs_only_a_warning(workload, leave, caplog):
    folder = workload.bootstrap.folder
    leave([3] * 3, 3.0)
    folder.best.with_name("best.partial").touch()
    assert leave([3] * 5, 2.0) == f"The run is complete at step 5; the model is in {folder.model}"
    assert (step_in(folder.model), step_in(folder.best)) == (5, 3)
    workload.bootstrap.events.close()
    assert "but is not kept: cannot write" in caplog.text


def test_step_0_is_called_the_best_only_against_a_measured_step(workload, leave):
    Exporter(workload).offer(lambda: 0, 0, 5.0, None)
    assert "lowest" not in leave([3] * 3, 2.0, ended=False)
    assert "at step 0: that model" in leave([3] * 3, 6.0)


def test_the_best_model_follows_rollbacks_and_data_and_shares_its_weights_with_the_last(workload):
    folder, held_out = workload.bootstrap.folder, workload.held_out(0)

    def offer(step, loss, history):
        Exporter(workload).offer(lambda: f"weights of {loss}", step, loss, history)
        return step_in(folder.best)

    history, rolled_back = history_of([3] * 9), history_of([3] * 2 + [4] * 7)
    assert [offer(0, 5.0, None), offer(3, 2.0, history), offer(4, 2.5, history)] == [0, 3, 3]
    assert offer(5, 2.8, rolled_back) == 5
    assert Exporter(workload).best(5, rolled_back).first_loss == 5.0
    held_out.append({"input_ids": [7]})
    assert offer(6, 4.0, rolled_back) == 6
    assert [(path / "model.safetensors").read_text() for path in folder.forks.iterdir()] == ["weights of 2.8"]
    assert Exporter(workload).best(6, rolled_back).first_loss is None
    Exporter(workload).write_last("weights of 4.0", 6)
    assert (folder.model / "model.safetensors").samefile(folder.best / "model.safetensors")
    assert offer(7, 3.0, rolled_back) == 7
    assert (folder.model / "model.safetensors").read_text() == "weights of 4.0"
