"""Mixtures of experts: their balancing loss, and adapters on them."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from potluck import UsageError
from potluck.peer.optim.tensors import ModelTensors, trainable_in
from potluck.peer.training.router_loss import training_loss

from support import tiny
from support.marks import slow
from support.pretrained import assert_exports_agree, built, run_on


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "gpt_oss"])
def test_the_balancing_loss_is_transformers_own_without_the_padding(kind):
    model = built(kind, router_aux_loss_coef=1.0, num_hidden_layers=2, initializer_range=0.2).train()
    task = tiny.task()
    batch = task.collate([{"input_ids": ids, "labels": ids} for ids in ([6, 10], [7, 11, 8, 12, 9, 13])])
    expected = gradients(model, model(**batch, output_router_logits=True).loss)
    model.activation_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(gradients(model, loss := training_loss(task, model, batch)), expected)
    torch.testing.assert_close(loss, model.eval()(**batch).loss)


@pytest.mark.parametrize(
    ("kind", "task"), [("mixtral", "causal-lm"), ("mixtral", "classification"), ("switch_transformers", "seq2seq")]
)
def test_the_balancing_loss_counts_in_training_alone(tmp_path, kind, task):
    saved_as, scores, routers = AutoModelForSeq2SeqLM if task == "seq2seq" else AutoModelForCausalLM, [], []
    quiet = {"dropout_rate": 0.0, "router_jitter_noise": 0.0}
    for coefficient, multiple in ((0.001, 1), (1.0, 1), (1.0, 16)):
        base = built(kind, saved_as, router_aux_loss_coef=coefficient, **quiet)
        run = run_on(tmp_path, base, task=task, pad_to_multiple_of=multiple)
        scores.append(run.score().loss)
        run.forward_backward.compute(run.samples.first(4))
        found = [p.grad for name, p in run.model.named_parameters() if ".gate." in name or ".router." in name]
        routers.append(torch.cat(found))
    assert scores == pytest.approx([scores[0]] * 3)
    assert (routers[1] - routers[0]).norm() > 0.1 * routers[0].norm()
    torch.testing.assert_close(routers[1], routers[2])
    assert not json.loads((run.export() / "config.json").read_text()).get("output_router_logits")


USUAL = ["gate_proj", "up_proj", "down_proj"]
STACKS = {"experts.gate_up_proj", "experts.down_proj"}


@pytest.mark.parametrize(
    ("kind", "targets", "parameters"),
    [
        ("mixtral", ["w1", "w2", "w3"], STACKS),
        ("mixtral", ["q_proj", "w2", "gate"], {"experts.down_proj", "gate.weight"}),
        ("gpt_oss", [], STACKS),
        *slow(("mixtral", ["q_proj"], set()), ("qwen3_moe", [], STACKS), ("granitemoe", USUAL, STACKS)),
        *slow(("deepseek_v3", USUAL, STACKS), ("llama4", ["experts", "router"], STACKS | {"router.weight"})),
    ],
)
def test_experts_get_adapters_by_their_usual_names(tmp_path, kind, targets, parameters):
    run = run_on(tmp_path, built(kind), lora_r=2, **{"lora_target_modules": targets} if targets else {}).train(1)
    assert {".".join(name.split(".")[-2:]) for name in run.model.base_model.targeted_parameter_names} == parameters
    assert all(tensor.grad.any() for name, tensor in trainable_in(run.model).items() if "lora_B" in name)
    assert_exports_agree(run)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"lora_target_modules": ["up_proj"]}, "one matrix: name both"), ({"lora_dropout": 0.1}, "none for experts")],
)
def test_adapters_that_experts_cannot_have_are_refused(tmp_path, settings, cause):
    with pytest.raises(UsageError, match=cause):
        run_on(tmp_path, built("mixtral"), lora_r=2, **settings)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "gemma3"])
def test_a_run_of_0_1_0_keeps_the_adapters_that_peft_picked(tmp_path, kind):
    run = run_on(tmp_path, built(kind), lora_r=2)
    frozen = json.loads((path := run.factory.run_files / "frozen.json").read_text())
    path.write_text(json.dumps({key: frozen[key] for key in ("name", "repo", "revision", "hashes", "new", "folder")}))
    then = peft.get_peft_model(built(kind), peft.LoraConfig("CAUSAL_LM", r=2, target_modules="all-linear"))
    specs = [ModelTensors.of(each, "base").spec for each in (then, run.factory.model(), run.model)]
    assert specs[0] == specs[1] != specs[2]
