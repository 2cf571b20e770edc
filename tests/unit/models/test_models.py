"""What is loaded is the checkpoint's function, and what is exported is what was trained."""

import contextlib
import json
import shutil
import socket

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from potluck import UsageError
from potluck.peer.errors import PotluckError
from potluck.peer.models import export_metadata, from_export, loading
from potluck.peer.optim.tensors import trainable_in

from support import architectures, tiny
from support.marks import slow
from support.pretrained import IDS, assert_exports_agree, built, joiner, run_on


def edited(folder, model, change, **config):
    """A checkpoint whose tensors `change` has been at."""
    tiny.pretrained(folder, model)
    change(tensors := load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


def publish(hub, folder):
    hub.public[name := f"lab/{folder.parent.name}"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    return name


def in_fp8(block, scale_name="weight_scale_inv"):
    def change(tensors):
        for name in [
            name for name in tensors if ".layers." in name and tensors[name].shape[1:] and "gate." not in name
        ]:
            rows, columns = block or tensors[name].shape
            scales = torch.nn.functional.max_pool2d(tensors[name].abs()[None], (rows, columns), ceil_mode=True)[0] / 448
            spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            spread = spread[: tensors[name].shape[0], : tensors[name].shape[1]]
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[name.removesuffix("weight") + scale_name] = scales if block else scales.squeeze()

    return change


def fp8_config(block):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}


@pytest.mark.parametrize(
    ("kind", "block", "lora_r", "on_hub"),
    [("llama", None, 0, False), ("llama", (16, 8), 2, True), ("qwen3_moe", (8, 8), 0, True)],
)
def test_fp8_is_dequantised_at_every_peer(tmp_path, hub, kind, block, lora_r, on_hub):
    original = built(kind, initializer_range=0.1)
    base = edited(tmp_path / "base", original, in_fp8(block), **fp8_config(block))
    run = run_on(tmp_path, publish(hub, tmp_path / "base") if on_hub else base, lora_r=lora_r)
    expected = original(IDS).logits
    for model in (run.model, joiner(run)):
        assert (model.eval()(IDS).logits - expected).norm() < 0.08 * expected.norm()  # FP8 has three bits
    assert "quantization_config" not in (assert_exports_agree(run) / "config.json").read_text()


@pytest.mark.parametrize("lora_r", [0, 2])
def test_mxfp4_is_dequantised_at_every_peer(tmp_path, hub, lora_r):
    original = built("gpt_oss")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def change(tensors):
        for name in [name for name in tensors if tensors[name].ndim == 3]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{name}_scales"] = powers = torch.randint(120, 124, codes.shape[:-1]).byte()
            original.get_parameter(name).data = (values[codes] * 2.0 ** (powers[..., None] - 127.0)).flatten(2).mT

    base = edited(tmp_path / "base", original, change, quantization_config={"quant_method": "mxfp4"})
    run = run_on(tmp_path, base, lora_r=lora_r)
    for model in (run.model, joiner(run)):
        torch.testing.assert_close(model.eval()(IDS).logits, original(IDS).logits)
    assert_exports_agree(run.train(1))
    assert not hub.requests  # for kernels


def with_tensor(name, value=None):
    return lambda tensors: tensors.update({name: torch.ones(32) if value is None else value})


@pytest.mark.parametrize(
    ("kind", "config", "name", "is_leftover"),
    [
        ("electra", {"embedding_size": 32}, "electra.embeddings_project.bias", True),
        ("electra", {"embedding_size": 16}, "electra.embeddings_project.gain", False),
        ("deberta-v2", {}, "deberta.embeddings.word_embeddings._weight", True),
        ("deberta-v2", {}, "deberta.embeddings.position_embeddings._weight", True),
        ("deberta-v2", {"position_biased_input": False}, "deberta.embeddings.position_embeddings.weight", True),
        ("deberta-v2", {}, "deberta.embeddings.word_embeddings.bias", False),
    ],
)
def test_what_published_encoders_hold_but_never_use_is_left_out(tmp_path, kind, config, name, is_leftover):
    config = transformers.AutoConfig.for_model(kind, **tiny._SIZES | tiny._LAYERS | config, pooler_hidden_size=32)
    base = edited(tmp_path / "base", transformers.AutoModelForMaskedLM.from_config(config), with_tensor(name))
    with contextlib.nullcontext() if is_leftover else pytest.raises(UsageError, match=f"holds {name}"):
        assert name not in run_on(tmp_path, base, task="classification").model.state_dict()


QUERY = "model.layers.0.self_attn.q_proj"
UNCHANGED = dict.keys


@pytest.mark.parametrize(
    ("change", "config", "cause"),
    [
        *(
            (UNCHANGED, {"quantization_config": {"quant_method": method}}, f"quantised with {method}")
            for method in ("bitsandbytes", "gptq", "awq", "compressed-tensors")
        ),
        (UNCHANGED, {"quantization": {"group_size": 64, "bits": 4}}, "is quantised, which"),  # MLX
        (UNCHANGED, {"text_config": {"quantization_config": {"quant_method": "awq"}}}, "quantised with awq"),
        (in_fp8((24, 24)), fp8_config((24, 24)), "blocks that do not tile"),
        (in_fp8(None, "weight_scale"), fp8_config(None), "weight as float8_e4m3fn"),
        (in_fp8(None), {}, "fp8 weights that its config does not describe"),
        (with_tensor(f"{QUERY}.weight", torch.ones(32, 32, dtype=torch.int8)), {}, "q_proj.weight as int8"),
        (with_tensor(f"{QUERY}.bias"), {}, "holds .*q_proj.bias, which .* would ignore"),
        (with_tensor("model.layers.1.input_layernorm.weight"), {}, "holds model.layers.1"),
        (with_tensor("lm_head.bias"), {}, "holds lm_head.bias"),
        (with_tensor("output_gain"), {}, "holds output_gain"),
        (UNCHANGED, {"intermediate_size": 8}, r"as \[32, 64\], but its config makes that \[32, 8\]"),
    ],
)
def test_a_checkpoint_that_would_compute_something_else_is_refused(tmp_path, change, config, cause):
    base = edited(tmp_path / "base", built("llama"), change, **config)
    for lora_r in (0, 2):
        with pytest.raises(UsageError, match=cause):
            run_on(tmp_path, base, lora_r=lora_r)


def test_a_quantised_model_on_the_hub_is_refused_before_its_weights_are_downloaded(tmp_path, hub):
    edited(tmp_path / "base", built("llama"), UNCHANGED, quantization_config={"quant_method": "gptq"})
    with pytest.raises(UsageError, match="quantised with gptq"):
        run_on(tmp_path, publish(hub, tmp_path / "base"))
    assert not any("safetensors" in path for path, _ in hub.requests)


@pytest.mark.parametrize(
    ("name", "task", "told"),
    [
        ("model.layers.0.self_attn.rotary_emb.cos_cached", "causal-lm", None),
        ("model.layers.1.eh_proj.weight", "causal-lm", "multi-token prediction"),
        ("model.visual.merger.weight", "causal-lm", "visual"),
        ("v_head.summary.weight", "causal-lm", "v_head"),
        ("mask_predictions.dense.weight", "classification", None),
    ],
)
def test_what_is_no_part_of_the_function_is_left_out(tmp_path, monkeypatch, name, task, told):
    monkeypatch.setattr("potluck.peer.telemetry.console.logger.warning", lambda _, text: said.append(text))
    original, said = built("llama", num_nextn_predict_layers=1), []
    run = run_on(tmp_path, edited(tmp_path / "base", original, with_tensor(name)), task=task)
    assert torch.equal(run.model.model(IDS)[0], original.model(IDS)[0])
    assert [text.rpartition("leaves them out: ")[2] for text in said] == [told] * bool(told)


def test_weights_in_torchs_own_format_are_read_and_adapters_beside_weights_refused(tmp_path):
    base = tiny.pretrained(folder := tmp_path / "base", original := built("llama"))
    (folder / "model.safetensors").unlink()
    torch.save(original.state_dict(), folder / "pytorch_model.bin")
    assert torch.equal(run_on(tmp_path, base).model(IDS).logits, original(IDS).logits)
    with pytest.raises(UsageError, match=r"has no model\.safetensors"):
        run_on(tmp_path, base, lora_r=2)
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(UsageError, match="holds adapters"):
        run_on(tmp_path, base)


@pytest.mark.filterwarnings("ignore:.*ensure_weight_tying")
@pytest.mark.parametrize(
    ("kind", "task", "targets", "tied"),
    [
        ("llama", "causal-lm", ["lm_head", "q_proj"], False),
        ("llama", "causal-lm", ["q_proj"], True),
        ("gemma3", "causal-lm", ["embed_tokens", "lm_head"], False),
        ("gpt2", "causal-lm", ["wte"], False),
        ("bert", "masked-lm", ["decoder"], False),
        ("t5", "seq2seq", ["lm_head"], True),
    ],
)
def test_adapters_on_tied_embeddings_merge_into_the_same_model(tmp_path, kind, task, targets, tied):
    base = built(kind, tiny.task(task=task).model_class, tie_word_embeddings=True)
    merged = assert_exports_agree(run_on(tmp_path, base, task=task, lora_r=2, lora_target_modules=targets))
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == tied


@pytest.mark.filterwarnings("ignore:.*ensure_weight_tying")
def test_a_head_that_is_untied_against_its_config_stays_so(tmp_path):
    base = built("t5", AutoModelForSeq2SeqLM, tie_word_embeddings=False)
    base.lm_head.weight = torch.nn.Parameter(torch.randn_like(base.lm_head.weight))
    assert_exports_agree(run_on(tmp_path, base, task="seq2seq", lora_r=2, lora_target_modules=["lm_head", "q"]))


def test_the_stop_tokens_of_an_export_are_those_of_the_merged_model(tmp_path):
    run = run_on(tmp_path, built("llama"), lora_r=2)
    run.task.stop_tokens = lambda: [3]
    merged = assert_exports_agree(run)
    assert AutoModelForCausalLM.from_pretrained(merged).generation_config.eos_token_id == [3, 5]
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id == [3, 5]


@pytest.mark.parametrize(
    ("kind", "task", "lora_r", "precision"),
    [
        ("gemma3", "causal-lm", 2, "bf16"),
        ("gemma3", "classification", 0, "fp16"),
        *slow(("llama4", "causal-lm", 2, "bf16"), ("qwen3_5", "classification", 2, "float32")),
        *slow(("t5gemma", "classification", 2, "bf16"), ("t5gemma2", "seq2seq", 0, "bf16")),
    ],
)
def test_a_nested_config_works_at_every_peer(tmp_path, kind, task, lora_r, precision):
    base = built(kind, AutoModelForSeq2SeqLM if "t5" in kind else AutoModelForImageTextToText, torch.bfloat16)
    run = run_on(tmp_path, base, task=task, lora_r=lora_r, precision=precision).train(1)
    assert not lora_r or all(parameter.grad is not None for parameter in trainable_in(run.model).values())
    assert_exports_agree(run, **{"num_labels": 4} if task == "classification" else {})


def test_a_tasks_settings_reach_a_nested_config(tmp_path):
    base = built("gemma3", text_config=architectures.TEXT | {"pad_token_id": None})
    run = run_on(tmp_path, base, task="classification")
    samples = [{"input_ids": ids, "labels": 0} for ids in ([6, 7], [6, 7, 8, 9])]
    for model in (run.model.eval(), joiner(run).eval()):
        alone, padded = (model(**run.task.collate(samples[:count])).logits[0] for count in (1, 2))
        torch.testing.assert_close(alone, padded)


def test_a_nested_model_regresses(tmp_path):
    scores = tiny.write_rows(tmp_path / "scores.jsonl", ({"text": f"{n} cat", "label": n / 7} for n in range(40)))
    run = run_on(tmp_path, built("gemma3"), task="classification", problem_type="regression", dataset=scores, lora_r=2)
    assert run.model(IDS).logits.shape == (1, 1)
    assert_exports_agree(run.train(1), num_labels=1, problem_type="regression")


def test_a_model_that_transformers_lacks_for_the_task_is_named(tmp_path):
    with pytest.raises(UsageError, match="transformers has no mistral3 model for the task causal-lm"):
        run_on(tmp_path, built("mistral3", AutoModelForImageTextToText))


@pytest.fixture(params=["offline", "unreachable"])
def cut_off(request, monkeypatch):
    with socket.socket() as closed:  # bound, so that it is ours, and not listening
        closed.bind(("127.0.0.1", 0))
        setting = ("ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield lambda: monkeypatch.setattr(
            constants, *("HF_HUB_OFFLINE", True) if request.param == "offline" else setting
        )


@pytest.mark.parametrize("lora_r", [0, 2])
def test_a_cached_model_needs_no_hub(tmp_path, hub, cut_off, lora_r):
    tiny.pretrained(tmp_path / "base", original := built("llama"))
    name, hub.is_mirror = publish(hub, tmp_path / "base"), True
    shutil.rmtree(tmp_path / "base")
    online = run_on(tmp_path, name, lora_r=lora_r).factory.frozen
    cut_off()
    hub.requests.clear()
    run = run_on(tmp_path, name, lora_r=lora_r)
    assert run.factory.frozen == online
    args = export_metadata.settings_of(folder := run.export(), {})
    for model in (run.model, joiner(run, model_name_or_path=None), from_export.load_exported(folder, args)[1]):
        assert torch.equal(model(IDS).logits, original(IDS).logits)
    if lora_r:
        from_export.merge(folder, args, tmp_path / "merged")
    assert not hub.requests


def test_a_model_that_is_not_cached_is_named(tmp_path, hub, cut_off):
    tiny.pretrained(tmp_path / "base", built("llama"))
    loading.load_config(name := publish(hub, tmp_path / "base"))
    cut_off()
    why = "is not in the Hugging Face cache, .*(HF_HUB_OFFLINE is set|the Hub cannot be reached)"
    with pytest.raises(PotluckError, match=f"lab/unseen {why}"):
        run_on(tmp_path, "lab/unseen")
    with pytest.raises(PotluckError, match=f"tokenizer.json of {name} {why}"):
        run_on(tmp_path, name)
    with pytest.raises(PotluckError, match=f"model.safetensors of {name} {why}"):
        run_on(tmp_path, name, tokenizer_path=tmp_path / "base")
