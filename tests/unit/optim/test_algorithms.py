"""The optimizers that a config can name."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from potluck import HFTrainerArguments
from potluck.peer.errors import DamagedError
from potluck.peer.optim import algorithms, packing
from potluck.peer.optim.inner import Inner
from potluck.peer.optim.muon import MuonWithAdamW

from support import architectures, tiny


@pytest.mark.parametrize("optim", ["adamw", "lamb", "muon"])
def test_each_optimizer_learns_and_goes_on_exactly_from_its_stored_state(optim):
    task = tiny.task(seq_length=16)
    batch = task.collate(list(task.samples(list(tiny.rows(20)), np.random.RandomState(0))))
    args = HFTrainerArguments(optim=optim, learning_rate=0.03)

    def forward_backward(model):
        return model, Inner(algorithms.from_settings(args, model), list(model.parameters()))

    def learn(model, inner):
        for _ in range(15):
            model.zero_grad()
            (loss := task.loss(model, batch)).backward()
            inner.step(1.0)
        return loss.item()

    model, inner = forward_backward(tiny.model(task, "llama"))
    before, after = task.loss(model, batch).item(), learn(model, inner)
    assert after < before - 0.3
    twin, twins_inner = forward_backward(copy.deepcopy(model))
    tensors = {}
    described = packing.split(inner.state(), tensors, "state")
    twins_inner.load(packing.join(described, copy.deepcopy(tensors)))
    rebuilt = Inner(algorithms.from_spec(inner.spec), list(twin.parameters()))
    rebuilt.check_same(inner.spec)
    assert learn(twin, twins_inner) == learn(model, inner)
    assert ("momentum_buffer" in inner.optimizer.state[model.model.layers[0].mlp.up_proj.weight]) == (optim == "muon")
    assert "exp_avg" in inner.optimizer.state[model.lm_head.weight]


@pytest.mark.parametrize(("clamp_value", "trusted_norm"), [(10000, 20), (5, 5)])
def test_lambs_step_is_as_long_as_the_clamped_weight_norm(clamp_value, trusted_norm):
    model = torch.nn.Linear(10, 10, bias=False)
    torch.nn.init.constant_(model.weight, 2.0)
    args = HFTrainerArguments(optim="lamb", learning_rate=0.01, clamp_value=clamp_value)
    model.weight.grad = torch.arange(100.0).view(10, 10) - 30
    algorithms.from_settings(args, model)([model.weight]).step()
    assert (model.weight - 2).norm().item() == pytest.approx(0.01 * trusted_norm, rel=1e-3)


def test_muon_takes_the_steps_of_torchs_own():
    shapes = [(24, 8), (8, 24), (24, 8)]
    ours, theirs = ([torch.nn.Parameter(torch.ones(shape)) for shape in shapes] for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.8}
    optimizers = (
        MuonWithAdamW([{"params": ours, "muon": True, **settings}]),
        torch.optim.Muon(theirs, adjust_lr_fn="match_rms_adamw", **settings),
    )
    torch.manual_seed(0)
    for _ in range(3):
        for mine, reference in zip(ours, theirs, strict=True):
            mine.grad = reference.grad = torch.randn_like(mine)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.003)  # torch's rounds to bfloat16


@pytest.mark.parametrize("optim", ["adamw", "lamb", "muon"])
def test_the_betas_reach_each_optimizer_and_an_auxiliary_peers(optim):
    def after_two_steps(build):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = build([weight])
        for _ in range(2):
            weight.grad = torch.full((3,), 2.0)
            optimizer.step()
        return [optimizer.state[weight][key][0].item() for key in ("exp_avg", "exp_avg_sq")]

    model = torch.nn.LayerNorm(3, bias=False)
    for stated, (first, second) in (({}, (0.9, 0.999)), ({"adam_beta1": 0.5, "adam_beta2": 0.8}, (0.5, 0.8))):
        spec = Inner(algorithms.from_settings(HFTrainerArguments(optim=optim, **stated), model), [model.weight]).spec
        assert after_two_steps(algorithms.from_spec(spec)) == pytest.approx([2 - 2 * first**2, 4 - 4 * second**2], 1e-4)


def groups_of_a_mixture(run=None):
    model = AutoModelForCausalLM.from_config(architectures.config("gpt_oss"))
    model.mixer = torch.nn.Conv1d(4, 4, 3)
    optimizer = algorithms.from_settings(HFTrainerArguments(optim="muon"), model, run=run)(list(model.parameters()))
    groups = {
        id(p): (group["muon"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]
    }
    mlp = model.model.layers[0].mlp
    return [
        groups[id(p)]
        for p in (mlp.experts.down_proj, mlp.experts.down_proj_bias, mlp.router.weight, model.mixer.weight)
    ]


def test_experts_are_matrices_and_their_biases_are_not_except_in_a_run_of_0_1_0():
    assert groups_of_a_mixture() == [(True, 0.01), (False, 0.0), (True, 0.01), (False, 0.01)]
    released = SimpleNamespace(manifest=SimpleNamespace(protocol=1))
    assert groups_of_a_mixture(released) == [(False, 0.01), (True, 0.01), (True, 0.01), (False, 0.01)]


def test_muon_steps_each_expert_as_a_matrix_of_its_own():
    torch.manual_seed(0)
    stacks = [torch.nn.Parameter(torch.randn(30, 12, 8)) for _ in range(2)]
    matrices = [torch.nn.Parameter(matrix.detach().clone()) for stack in stacks for matrix in stack]
    gradients = torch.randn(60, 12, 8) * torch.arange(60)[:, None, None]  # the first was sent no token
    for parameters in (stacks, matrices):
        for parameter, gradient in zip(parameters, gradients.view(-1, *parameters[0].shape), strict=True):
            parameter.grad = gradient
        MuonWithAdamW([{"params": parameters, "muon": True, "lr": 0.1, "weight_decay": 0.1, "momentum": 0.8}]).step()
    torch.testing.assert_close(torch.cat(stacks), torch.stack(matrices))


def test_lambs_one_trust_ratio_for_a_stack_moves_each_expert_by_its_own_share():
    torch.manual_seed(0)
    model = torch.nn.ParameterList([torch.randn(4, 32, 32)])
    before, model[0].grad = model[0].detach().clone(), torch.randn(4, 32, 32) * 10 ** torch.arange(4.0)[:, None, None]
    algorithms.from_settings(HFTrainerArguments(optim="lamb", learning_rate=0.01), model)([model[0]]).step()
    shares = (model[0] - before).norm(dim=(1, 2)) / before.norm(dim=(1, 2))
    assert shares.tolist() == pytest.approx([0.01] * 4, rel=0.05)


def stepped(fused, channels_last=False):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(2, 3, 4, 5))
    weight.grad = torch.randn_like(weight)
    if channels_last:
        weight.data, weight.grad = (t.contiguous(memory_format=torch.channels_last) for t in (weight.data, weight.grad))
    inner = Inner(lambda params: torch.optim.AdamW(params, fused=fused), [weight])
    inner.step(1.0)
    return weight, inner


def test_a_loaded_state_takes_this_peers_strides_and_leaves_its_settings():
    (theirs, donor), (ours, inner) = stepped(fused=False), stepped(fused=True, channels_last=True)
    saved = copy.deepcopy(donor.state())
    saved["param_groups"][0] |= {"weight_decay": 50, "maximize": True}
    inner.load(saved)
    for each in (donor, inner):
        each.step(1.0)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("change", [{"exp_avg": 1.0}, {"exp_avg_sq": torch.ones(1)}, {"step": torch.ones(3)}, None])
def test_a_state_that_would_fail_the_next_step_is_refused(change):
    _, inner = stepped(fused=True)
    saved = copy.deepcopy(inner.state())
    saved["state"][0] = saved["state"][0] | change if change else {"step": torch.tensor(1.0)}
    with pytest.raises(DamagedError, match="does not fit"):
        inner.load(saved)
