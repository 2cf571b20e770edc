"""The parts of the training peer, without a swarm."""

import copy

import pytest
import torch
from transformers import AutoConfig

from potluck import HFTrainerArguments, UsageError
from potluck.peer.optimizer import algorithms, packing
from potluck.peer.optimizer.inner import Inner
from potluck.peer.optimizer.muon import MuonWithAdamW
from potluck.peer.training import models
from potluck.peer.training.corpus import Corpus
from potluck.peer.training.hardware import Hardware
from potluck.peer.training.samples import Samples

TEXT = "".join(f"café number {number}\n" for number in range(200))
TOKENIZER = models.load_tokenizer("builtin:bytes", None)
SMALL = {"vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def samples_of(tmp_path, data, encoding="utf-8", held_out=False, workers=1):
    (tmp_path / "text.txt").write_bytes(data)
    corpus = Corpus.find([str(tmp_path / "*.txt")], encoding)
    return Samples.load(
        corpus, TOKENIZER, tmp_path, seq_length=16, eval_fraction=0.1, held_out=held_out, workers=workers
    )


def text_in(samples):
    labels = samples.batch(range(samples.count), 8).labels
    return TOKENIZER.decode(labels[labels >= 0], skip_special_tokens=True)


def small_model(kind="llama", **more):
    return models.new_model(AutoConfig.for_model(kind, **SMALL, **more), seed=0)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        (TEXT.encode("utf-16"), "utf-16"),
    ],
    ids=["clean", "windows", "utf-16"],
)
def test_text_is_split_into_training_and_held_out(tmp_path, data, encoding):
    held_out = text_in(samples_of(tmp_path, data, encoding, held_out=True, workers=0))
    assert text_in(samples_of(tmp_path, data, encoding)) + held_out == TEXT
    assert len(held_out) == pytest.approx(len(TEXT) / 10, abs=1)


@pytest.mark.parametrize(
    ("data", "message"),
    [(TEXT.encode("cp1252"), "is not utf-8 text"), ("plain".encode("utf-16-le"), "NUL"), (b"", "too little text")],
    ids=["cp1252", "utf-16", "empty"],
)
def test_text_that_cannot_be_read_is_named(tmp_path, data, message):
    with pytest.raises(UsageError, match=message):
        samples_of(tmp_path, data)


def test_each_pass_reads_every_sample_once_in_a_new_order(tmp_path):
    samples = samples_of(tmp_path, TEXT.encode())
    first, second = (samples.at(range(n * samples.count, (n + 1) * samples.count), seed=1) for n in (0, 1))
    assert sorted(first) == sorted(second) == list(range(samples.count))
    assert first != second


def test_a_model_that_sees_later_tokens_is_refused():
    models.check_causal(small_model("bert", is_decoder=True))
    with pytest.raises(UsageError, match="not causal"):
        models.check_causal(small_model("bert"))


@pytest.mark.parametrize(("kind", "more"), [("llama", {}), ("mixtral", {"output_router_logits": True})])
def test_the_loss_is_transformers_own_and_counts_no_padding(tmp_path, kind, more):
    samples = samples_of(tmp_path, TEXT.encode())
    model = small_model(kind, intermediate_size=16, num_key_value_heads=2, **more)
    batch = samples.batch([0, samples.count - 1], 8)
    assert 15 < batch.scored_tokens < 30
    expected = model(input_ids=batch.input_ids, labels=batch.labels).loss
    torch.testing.assert_close(Hardware(HFTrainerArguments(device="cpu")).loss(model, batch), expected)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_gives_nearly_the_same_gradients(tmp_path, precision):
    batch, gradients = samples_of(tmp_path, TEXT.encode()).batch(range(8)), []
    for args in ({}, {precision: True}):
        model, hardware = small_model(intermediate_size=16), Hardware(HFTrainerArguments(device="cpu", **args))
        hardware.backward(hardware.loss(model, batch))
        hardware.unscale(model)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.02 * gradients[0].norm()


def test_a_joiner_rebuilds_a_pretrained_model_and_ignores_what_could_run_code(tmp_path):
    small_model("gpt2").save_pretrained(tmp_path / "pretrained")
    model = models.pretrained_model(str(tmp_path / "pretrained"), None)
    names = models.write_run_files(model, TOKENIZER, tmp_path / "run")
    assert not any(str(tmp_path) in (tmp_path / "run" / name).read_text() for name in names)
    config = tmp_path / "run" / "config.json"
    config.write_text(
        config.read_text().replace("{", '{"attn_implementation": "a/b", "auto_map": {"AutoConfig": "x.Y"},', 1)
    )
    rebuilt = models.run_model(tmp_path / "run", seed=1)
    assert rebuilt.config._attn_implementation == "sdpa"
    assert {n: p.shape for n, p in rebuilt.named_parameters()} == {n: p.shape for n, p in model.named_parameters()}
    assert models.run_tokenizer(tmp_path / "run").eos_token_id == 256


@pytest.mark.parametrize("optim", ["adamw", "lamb", "muon"])
def test_each_optimizer_learns_and_goes_on_exactly_from_its_stored_state(tmp_path, optim):
    batch, hardware = samples_of(tmp_path, TEXT.encode()).batch(range(8)), Hardware(HFTrainerArguments(device="cpu"))
    args = HFTrainerArguments(optim=optim, learning_rate=0.03)

    def learner(model):
        return model, Inner(algorithms.from_settings(args, model), list(model.parameters()))

    def learn(model, inner):
        for _ in range(15):
            model.zero_grad()
            (loss := hardware.loss(model, batch)).backward()
            inner.step(1.0)
        return loss.item()

    model, inner = learner(small_model(intermediate_size=16))
    before, after = hardware.loss(model, batch).item(), learn(model, inner)
    assert after < before - 0.3
    twin, twins_inner = learner(copy.deepcopy(model))
    tensors = {}
    described = packing.split(inner.state(), tensors, "state")
    twins_inner.load(packing.join(described, packing.unshard(data for _, data in packing.shards("state", tensors))))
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
