"""On CUDA, what every peer must compute alike is what a CPU computes."""

import pytest
import torch

from potluck.peer.compression.dense import Float16, Float32, Int8
from potluck.peer.compression.merging import Merge, Weights
from potluck.peer.compression.sparse import BLOCK, Sparse
from potluck.peer.optim.digest import fingerprint
from potluck.peer.optim.inner import Inner
from potluck.peer.optim.muon import MuonWithAdamW

pytestmark = pytest.mark.gpu
SIZE = 64 * BLOCK + 640


def awkward(seed):
    """Every size of value from subnormals up, with zeros and ties."""
    generator = torch.Generator().manual_seed(seed)
    scales = (10.0 ** torch.linspace(-44, 10, SIZE, dtype=torch.float64)).float()
    return (4 * torch.randn(SIZE, generator=generator)).round() * scales


@pytest.mark.parametrize("senders", [1, 3, 6])
@pytest.mark.parametrize("codec", [Float32(), Float16(), Int8(), Sparse(128), Sparse(4096)])
def test_a_result_has_the_same_bits(codec, senders):
    merge = Merge(codec, Sparse(512), 4) if isinstance(codec, Sparse) else Merge(codec)
    shares = Weights(torch.rand(senders).softmax(0).tolist())
    parts = [
        next(codec.pack(codec.quantize(awkward(seed).cuda()).map(torch.Tensor.cpu), SIZE)) for seed in range(senders)
    ]
    on_cuda, on_cpu = (codec.decode(part, SIZE) for part in (parts[0], codec.encode(awkward(0))))
    assert (on_cuda - on_cpu).norm() <= 0.01 * on_cpu.norm()
    result = merge.reduce(parts, shares, SIZE).part
    here, there = (merge.values([result], shares, [SIZE], move).cpu() for move in (torch.Tensor.cpu, torch.Tensor.cuda))
    assert torch.equal(here.view(torch.int32), there.view(torch.int32))


def test_the_same_values_are_chosen_ties_and_all():
    values = torch.randn(SIZE).round()
    here, there = (Sparse(128).quantize(each).codes.cpu() >> 3 for each in (values, values.cuda()))
    assert torch.equal(here, there)


@pytest.mark.parametrize("exact", [False, True])
def test_equal_weights_have_one_digest(exact):
    shard = torch.randn(SIZE).view(torch.uint8)
    here, there = (fingerprint([each], [], exact=exact, tick=lambda: None) for each in (shard, shard.cuda()))
    assert here.digest == there.digest
    assert here.sketch == pytest.approx(there.sketch, abs=1e-6 * here.norm)


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_a_shared_step_of_muon_rounds_as_float32_does_whatever_a_script_allows(precision):
    gradient, steps = torch.randn(512, 1024), []
    torch.set_float32_matmul_precision(precision)
    try:
        for device in ("cpu", "cuda"):
            weight = torch.nn.Parameter(torch.zeros_like(gradient, device=device))
            settings = {"muon": True, "lr": 1.0, "weight_decay": 0.0, "momentum": 0.9}
            weight.grad = gradient.to(device)
            Inner(lambda params: MuonWithAdamW([{"params": params, **settings}]), [weight]).step_alike(1.0)  # noqa: B023
            steps.append(weight.detach().cpu())
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (steps[0] - steps[1]).norm() < 2e-5 * steps[0].norm()
