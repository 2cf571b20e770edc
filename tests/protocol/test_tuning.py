"""What a leader chooses for the next step, from the links and speeds in the records."""

import itertools

import pytest
import torch
from msgspec.structs import replace
from protocol.table import TRAINER, Table

from potluck import UsageError
from potluck.peer.compression.scheme import Scheme, merge_of
from potluck.peer.protocol.history import Member, Plan, Record, Work
from potluck.peer.protocol.layouts import BLOCK, DENSE, Layout, bits_at, bits_of
from potluck.peer.protocol.manifest import ModelSpec, Run, TensorSpec
from potluck.peer.protocol.tuning import plan_next
from potluck.testing.runs import HASH, KEYS, A, B, make_run

AUTO = {"sync": "local", "target_batch_size": "auto", "sparse_top_k": "auto"}
BATCH_SECONDS = 2.0


def run_of(parameters=10**9, settings=(), **rules):
    manifest = make_run(**AUTO | rules).manifest
    model = ModelSpec((TensorSpec("w", (parameters,), "float32"),), (), HASH)
    return Run.open(KEYS[0].sign_value(replace(manifest, model=model, settings=manifest.settings | dict(settings))))


def played(
    run,
    mbits,
    peers=4,
    steps=40,
    *,
    server=True,
    claimed=None,
    rate=1 / BATCH_SECONDS,
    records=None,
    latency=0.2,
    joiners=0,
):
    """Steps that take as long as their bytes do. A batch is one sample, and a server's link is no limit."""
    records, size = records or [Record(0, HASH, A, (), HASH, 1.0, 0, ())], run.manifest.model.parameters[0].size
    for _ in range(steps):
        parent = records[-1]
        own, back = (bits * size / mbits / 1e6 for bits in bits_of(run.rules, parent.layout, peers))
        exchange = latency + (max(own, back / 5) if server else (own + back) * (peers - 1) / peers)
        each = max(run.target_after(parent) // peers, int(exchange / BATCH_SECONDS), 1)
        figures = {"rate": rate, "share": (not server) / peers, "bandwidth": claimed or mbits}
        members = [
            Member(f"p{n}", True, True, Work(1, each, each, None, (), each, 1.0), **figures) for n in range(peers)
        ]
        members += [Member("server", False, True, share=1.0, bandwidth=1e7)] * server
        record = Record(parent.step + 1, HASH, A, tuple(members), HASH, 1.0, parent.total_samples + each * peers, ())
        record = replace(record, offer_seconds=0.1, exchange_seconds=exchange, joiners=joiners)
        records.append(replace(record, plan=plan_next(run, [*records[-64:], record])))
    return records


@pytest.mark.parametrize("top_k", [16, 128, 323, 1024, 3251, BLOCK, DENSE])
def test_the_estimate_of_a_codecs_bits_is_close(top_k):
    codec = merge_of(run_of().rules, Layout(top_k, top_k, 1)).codec
    assert bits_at(top_k) == pytest.approx(8 * len(codec.encode(torch.randn(2**18))) / 2**18, rel=0.1)


@pytest.mark.parametrize(("peers", "server"), [(2, True), (4, False), (16, True), (16, False)])
@pytest.mark.parametrize("mbits", [0.5, 5, 20, 200, 500])
def test_steps_keep_a_link_busy_and_no_trainer_waits_for_it(mbits, peers, server):
    for parent, record in itertools.pairwise(played(run_of(), mbits, peers, server=server)[-9:]):
        assert 0.5 * parent.plan.seconds < record.exchange_seconds < parent.plan.seconds
        assert parent.plan.samples == pytest.approx(parent.plan.seconds * peers / BATCH_SECONDS, abs=1)


def test_fast_links_get_short_dense_steps_and_thin_ones_sparse_fragments():
    thin, home, fast = (played(run_of(), mbits)[-1].plan for mbits in (2, 20, 20_000))
    assert fast.layout == Layout(DENSE, DENSE, 1) and fast.seconds == 2 * BATCH_SECONDS
    assert thin.layout.top_k < home.layout.top_k < 512 and thin.seconds > home.seconds
    assert thin.layout.fragments == home.layout.fragments == 8


def test_results_are_denser_where_a_server_sends_them():
    helped, alone = (played(run_of(), 20, 16, server=server)[-1].layout for server in (True, False))
    ratios = [bits_at(each.result_top_k) / bits_at(each.top_k) for each in (helped, alone)]
    assert ratios[0] > 4 and 2 < ratios[1] <= 3


@pytest.mark.parametrize("claimed", [8, 200])
def test_the_exchanges_own_times_outweigh_a_wrong_figure(claimed):
    right, wrong = (played(run_of(), 20, claimed=figure)[-1] for figure in (None, claimed))
    assert wrong.plan.seconds == pytest.approx(right.plan.seconds, rel=0.4)
    assert wrong.exchange_seconds < 1.1 * wrong.plan.seconds


def test_every_value_has_its_turn_while_the_links_change():
    run, records = run_of(10**7 + 64), None
    for mbits in (0.2, 200, 1, 3, 0.05, 50):
        records = played(run, mbits, steps=21, records=records)
    places = [Scheme(run, record).place for record in records]
    assert len({record.layout.fragments for record in records[1:]}) > 2
    assert all(later.start == first.stop % (10**7 + 64) for first, later in itertools.pairwise(places))


def test_the_last_step_exchanges_the_whole_model():
    records = played(run_of(settings={"total_steps": 12}), 20, steps=11)
    assert [record.layout.fragments for record in records[-2:]] == [8, 1]


def test_a_short_run_has_steps_enough_for_its_schedule():
    plan = played(run_of(settings={"total_samples": 2000}), 20, steps=12)[-1].plan
    assert plan.samples * plan.layout.fragments <= 2000 / 20


def test_a_lone_trainers_steps_are_whole_and_such_as_a_joiner_could_fetch():
    *_, plan, last = (record.plan for record in played(run_of(settings={"total_steps": 20}), 20, 1, 19, server=False))
    assert plan.layout.fragments == 1 and bits_at(plan.layout.top_k) * 1e9 / 20e6 < plan.seconds
    assert last.layout.top_k == DENSE


def test_a_joiner_is_left_most_of_the_links():
    last = played(run_of(), 20, server=False, joiners=1)[-1]
    assert last.exchange_seconds < 0.3 * last.plan.seconds


def test_latency_is_not_taken_for_a_thin_link():
    assert played(run_of(3 * 10**6), 1000, latency=4)[-1].layout == Layout(DENSE, DENSE, 1)


def test_a_speed_of_next_to_nothing_gives_no_plan():
    assert played(run_of(), 20, steps=2, rate=1e-310)[-1].plan is None


def test_stated_settings_are_kept():
    sized = played(run_of(target_batch_size=400), 20)[-1]
    assert sized.plan.samples == 400 and 100 < sized.exchange_seconds < 200
    assert played(run_of(target_batch_size=400, sparse_top_k=64), 20)[-1].plan is None
    for rules in ({"sparse_top_k": 64}, {"sparse_top_k": 64, "compression": "fp16"}):
        last = played(run := run_of(**rules), 20)[-1]
        assert last.layout is None and last.exchange_seconds == pytest.approx(0.9 * last.plan.seconds, rel=0.1)
        assert Scheme(run, replace(last, plan=Plan(1, 1, Layout(16, 16, 1, 1, 2)))).sizes == Scheme(run).sizes


def test_a_claim_of_speed_lengthens_a_step_only_so_far():
    for record in played(run_of(), 20, steps=5, rate=1e30)[1:]:
        assert record.plan.samples <= 4 * record.samples


def test_a_planned_step_does_not_wait_for_ever_for_a_trainer_that_has_left():
    table = Table({A: TRAINER, B: TRAINER}, **AUTO)
    plan = [table.step({A: 1.0, B: 1.0}) for _ in range(4)][-1].plan
    table.round.lose(B, table.now)
    table.say(A, samples=1)
    table.wait(2 * plan.seconds)
    assert plan.samples > 1 and table.round.phase == "collecting"
    table.wait(2 * plan.seconds + 3)
    assert table.round.phase == "preparing"


@pytest.mark.parametrize("rules", [{}, {"sync": "local", "compression": "int8"}])
def test_a_density_is_chosen_only_for_the_sparse_codec(rules):
    with pytest.raises(UsageError, match="sparse_top_k: auto needs sync: local and compression: sparse"):
        make_run(sparse_top_k="auto", **rules)
