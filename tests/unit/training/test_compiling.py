"""torch_compile changes no gradient and no name, and compiles a bounded number of times."""

import functools

import pytest
import torch

from potluck import HFTrainerArguments, UsageError
from potluck.cli import read_command
from potluck.peer.training import compiling
from potluck.peer.training.evaluation import evaluate

from support.bench import Bench
from support.marks import DEVICES


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """Those that are traced. They run as they are, since generating code takes most of a minute."""
    traced = []

    def backend(graph, _):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    return traced


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"kind": "gpt2"}, {"gradient_checkpointing": True}, {"kind": "gpt2", "gradient_checkpointing": True}],
    ids=str,
)
def test_layers_share_one_graph_and_other_shapes_add_few(graphs, device, settings):
    if settings == {"gradient_checkpointing": True} and not hasattr(torch._dynamo.config, compiling.SIDE_EFFECTS):
        pytest.skip("this torch compiles that only without the package kernels, which a peer hides and pytest does not")
    plain = Bench(layers=3, device=device, **settings)
    bench = Bench(layers=3, device=device, torch_compile=True, per_device_train_batch_size="auto", **settings)
    bench.forward_backward.find_size(bench.samples, 8, copies=1)
    evaluate(bench.task, bench.model, bench.samples, bench.hardware)
    assert not graphs
    bench.forward_backward.warm_up(bench.samples)
    assert len(graphs) == 2  # a layer, and the loss
    assert all(parameter.grad is None for parameter in bench.model.parameters())
    torch.testing.assert_close(bench.gradient(), plain.gradient())
    assert bench.model.state_dict().keys() == plain.model.state_dict().keys()
    for count in range(8, 0, -1):  # as halving does
        bench.forward_backward.compute(bench.samples[:count])
    assert len(graphs) <= 6


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_generated_code_gives_the_same_gradient(precision):
    expected, bench = (
        Bench(layers=2).gradient(),
        Bench(layers=2, device="cuda", torch_compile=True, precision=precision),
    )
    assert (bench.gradient() - expected).norm() < 0.02 * expected.norm()


def test_a_missing_compiler_is_told_plainly(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    bench = Bench(torch_compile=True)
    with (
        torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}),
        pytest.raises(UsageError, match=r"torch_compile failed: .*No working C\+\+ compiler.*or leave it out$"),
    ):
        bench.forward_backward.warm_up(bench.samples)


def test_it_is_refused_where_it_would_do_nothing():
    for command in ("aux", "eval", "plan"):
        with pytest.raises(UsageError, match="--torch_compile has no effect"):
            read_command([command, "--torch_compile"])
    for clash in ({"num_tpus": 1}, {"do_train": False}):
        with pytest.raises(UsageError, match="torch_compile"):
            HFTrainerArguments(torch_compile=True, **clash)
