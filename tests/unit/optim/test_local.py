"""Local mode's books, through steps that exchange fragments and damp what they send."""

import itertools

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from potluck.peer.compression.scheme import weights_of
from potluck.peer.optim import damping
from potluck.peer.optim.digest import fingerprint
from potluck.peer.optim.inner import Inner
from potluck.peer.optim.local import LocalMode
from potluck.peer.optim.tensors import ModelTensors
from potluck.peer.protocol.gain import gain_for
from potluck.peer.protocol.history import Member, Plan, Record, Work
from potluck.peer.protocol.layouts import DENSE, Layout
from potluck.peer.protocol.manifest import Run
from potluck.testing.runs import HASH, KEYS, A, make_run

SHAPES = [(300, 20), (7,), (), (0, 3), (3, 40, 30), (8, 3, 5, 5), (10, 900), (1, 50)]
pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("potluck.peer.checkpoint.archive.SHARD_BYTES", 2**14)
    with torch.no_grad():
        yield


def trainers(count, folder):
    modes = []
    for _ in range(count):
        tensors = ModelTensors.of(nn.ParameterList(torch.zeros(shape) for shape in SHAPES))
        manifest = make_run(sync="local", sparse_top_k="auto").manifest
        run = Run.open(KEYS[0].sign_value(replace(manifest, model=tensors.spec)))
        inner = Inner(lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.5), tensors.parameters)
        modes.append(LocalMode(run, tensors, inner, True, folder))
    return modes


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def learn(mode):
    """Towards weights of 1, through much noise."""
    for parameter in mode.tensors.parameters:
        parameter.grad = parameter - 1 + torch.randn_like(parameter)
    mode.take_gradients(1.0, 1.0, 0.0)


def step(modes, parent, layout, attempts=1, last_portion=1.0):
    parent = replace(parent, plan=Plan(1, 1, layout))
    for mode in modes:
        mode.follow(parent)
    sent = [
        [mode.prepare(1.0, last_portion if mode is modes[-1] else 1.0) for _ in range(attempts)][-1] for mode in modes
    ]
    members = tuple(Member(f"p{n}", True, True, Work(1, 1, 1, None, (), 1, each.norm)) for n, each in enumerate(sent))
    for each in sent:
        each.pack(lambda: None)
    scheme, weights = modes[0].scheme, weights_of(members)
    reduced = [scheme.reduce(i, [each.parts[i] for each in sent], weights) for i in range(scheme.part_count)]
    gain = gain_for(members, sum(each.squares for each in reduced) ** 0.5, parent.members)
    record = replace(parent, members=members, gain=gain)
    for mode, own in zip(modes, sent, strict=True):
        mode.apply(record, [each.part for each in reduced])
        mode.acknowledge(own)
        mode.refresh_model()
    return record


FOUNDING = Record(0, HASH, A, (), HASH, 1.0, 0, ())


@pytest.mark.parametrize("count", [2, 6])
def test_fragments_of_changing_layouts_bring_every_weight_along_and_to_the_same_bits(count, tmp_path):
    torch.manual_seed(0)
    modes, record = trainers(count, tmp_path), FOUNDING
    cycles = [(512, 2048, 4, 3), (DENSE, DENSE, 1, 1), (4096, DENSE, 4, 8), (1024, 4096, 6, 2)] * 3
    for *codecs, fragments in cycles:
        for fragment in range(fragments):
            for mode in modes:
                learn(mode)
            record = step(modes, record, Layout(*codecs, fragment, fragments))
            afresh = fingerprint(modes[0]._shared_shards(), [], exact=True, tick=lambda: None)
            assert {mode.fingerprint() for mode in modes} == {afresh}
    shared = flat(modes[0].shared_parameters())
    assert all(abs(piece.mean() - 1) < 0.1 for piece in shared.split(2000))
    assert shared.std() < 0.5


def test_a_lone_trainers_model_is_never_changed_by_a_step(tmp_path):
    (mode,), record = trainers(1, tmp_path), FOUNDING
    for fragment in itertools.islice(itertools.cycle(range(3)), 9):
        learn(mode)
        before = flat(mode.tensors.parameters)
        record = step([mode], record, Layout(64, 256, 4, fragment, 3))
        torch.testing.assert_close(flat(mode.tensors.parameters), before)


@pytest.mark.parametrize("layout", [Layout(DENSE, DENSE, 1), Layout(4096, DENSE, 4), Layout(4096, DENSE, 1)])
@pytest.mark.parametrize("count", [1, 3])
def test_portions_take_turns_until_all_of_a_trainers_progress_is_in_the_shared_weights(tmp_path, layout, count):
    modes, record, reached = trainers(count, tmp_path), FOUNDING, []
    for parameter in modes[-1].tensors.parameters:
        parameter.add_(1)
    for _ in modes[0].scheme.sizes:
        record = step(modes, record, layout, last_portion=0.01)
        reached.append(float((flat(modes[0].shared_parameters()) > 0.05).float().mean()))
    assert reached[0] < 0.25 < reached[3] < reached[-1] == 1
    assert len({mode.fingerprint() for mode in modes}) == 1


def test_progress_is_damped_once_however_often_it_is_prepared(tmp_path):
    found = []
    for attempts in (1, 4):
        torch.manual_seed(0)
        modes, record = trainers(4, tmp_path), FOUNDING
        for _ in range(3):
            for mode in modes:
                learn(mode)
            record = step(modes, record, Layout(DENSE, DENSE, 1), attempts)
        found.append(flat(modes[0].shared_parameters()))
    assert (found[0] - found[1]).norm() < 0.02 * found[0].norm()


@pytest.mark.parametrize(("batches", "kept"), [(2, 0.97), (16, 0.97), (32, 0.94), (1000, 0.88)])
def test_more_of_what_is_held_back_is_given_up_the_longer_a_visit_takes(tmp_path, batches, kept):
    (mode,) = trainers(1, tmp_path)
    members = tuple(Member(f"p{n}", True, True, Work(1, 1, 1, None, (), batches, 1.0)) for n in range(4))
    mode.follow(replace(FOUNDING, members=members))
    learn(mode)
    sizes = []
    for _ in range(2):
        sent = mode.prepare(1.0)
        sizes.append((sent.norm**2 + sent.held_back**2) ** 0.5)
        mode._decay_due = True  # as after a step, which would also take some away
    assert sizes[1] / sizes[0] == pytest.approx(kept, abs=0.002)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("shape", [(32, 200), (200, 32)])
def test_damping_is_the_inverse_of_both_covariances_at_any_scale(shape, scale):
    change, gradients = torch.randn(shape), torch.randn(shape) + 3 * torch.randn(shape[0], 1) * torch.randn(shape[1])
    unit = gradients.double() * (32**0.5 / gradients.norm())
    left, right = torch.eye(shape[0]) + 0.25 * unit @ unit.T, torch.eye(shape[1]) + 0.5 * unit.T @ unit
    expected = 0.25 * change + 0.75 * (left.inverse() @ change.double() @ right.inverse()).float()
    torch.testing.assert_close(damping.damped(change, gradients * scale, 1.0), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(damping.damped(change, gradients * 0, 1.0), change)


@pytest.mark.parametrize("columns", [1, 3, 5000])
def test_stretches_cover_their_values_once_and_in_whole_blocks(columns):
    rows = list(damping.stretches(7, 1000 * columns - 1, columns, 2**20))
    assert [row for each in rows for row in range(each.start, each.stop)] == list(
        range(7 // columns, 1000 - (columns == 1))
    )
    assert columns == 1 or all(count < 256 or count % 128 == 0 for count in (each.stop - each.start for each in rows))
