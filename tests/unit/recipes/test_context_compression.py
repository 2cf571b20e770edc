"""Context compression's loss against a plain calculation, and a tiny compressor learning."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from potluck import UsageError
from potluck.peer.models.factory import loaded
from potluck.peer.optim.tensors import shared_tensors, trainable_in
from potluck.recipes.compression.task import with_other_contexts

from support import tiny
from support.alone import Alone, command
from support.commands import SMALL_COMPRESSOR


def founded(folder, rows, kind="llama", **settings):
    torch.manual_seed(0)
    decoder = AutoModelForCausalLM.from_config(tiny.config(kind, num_hidden_layers=2, initializer_range=0.3))
    sources = {"model_name_or_path": tiny.pretrained(folder / "base", decoder)}
    return Alone(
        folder / "run",
        **SMALL_COMPRESSOR | sources | {"dataset": tiny.write_rows(folder / "data.jsonl", rows)} | settings,
    )


def plain_loss(decoder, cases):
    """Each case is a window: the tokens to compress, their ratio, the tokens after them, and how many are scored."""
    short = copy.deepcopy(decoder.base_model)
    del (short.h if hasattr(short, "h") else short.layers)[1:]
    table, losses = decoder.get_input_embeddings().weight, []
    for context, ratio, window, scored in cases:
        outputs = short(torch.tensor([[5, *context]]), use_cache=False).last_hidden_state[0, ratio::ratio]
        added = 0.1 * outputs / outputs.square().mean(1, keepdim=True).sqrt() * table.square().mean().sqrt()
        vectors = table[context[ratio - 1 :: ratio]] + added
        logits = decoder(inputs_embeds=torch.cat([table[5:6], vectors, table[window]])[None]).logits[0]
        losses += [-logits[-1 - back].log_softmax(0)[window[-back]] for back in range(1, scored + 1)]
    return torch.stack(losses).mean().item(), len(losses)


@pytest.mark.parametrize(("kind", "more"), [("llama", {"gradient_checkpointing": True}), ("gpt2", {})])
def test_the_loss_is_that_of_its_formula_and_reaches_only_the_compressor(tmp_path, kind, more):
    texts = [{"text": " ".join(f"{7**n:019d}"[-(n % 17 + 3) :])} for n in range(40)]
    asked = [{"context": " ".join(str(3**n)), "question": "red", "answer": "the cat"} for n in range(20)]
    run = founded(tmp_path, texts + asked, kind, **more)
    samples, cases = run.samples.first(16), []
    assert {sample["ratio"] for sample in samples} == {2, 4}
    for ids, ratio in ((sample["input_ids"].tolist(), sample["ratio"]) for sample in samples):
        if ids[-1] == 5:
            compressed = (len(ids) - 4) // ratio * ratio
            cases.append((ids[:compressed], ratio, ids[compressed:], 3))
        else:
            cases += [(ids[:at], ratio, ids[at : at + 4], len(ids[at : at + 4])) for at in range(4, len(ids), 4)]
    assert {case[2][-1] == 5 for case in cases} == {True, False}
    run.model.addition.train(kind == "llama")  # GPT-2's copy has dropout, and the frozen decoder must have none
    result, decoder = run.forward_backward.compute(samples), AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert (result.loss, result.weight) == pytest.approx(plain_loss(decoder, cases), rel=1e-5)
    touched = {name for name, parameter in run.model.named_parameters() if parameter.grad is not None}
    assert touched == shared_tensors(run.model).keys() == {f"addition.{n}" for n in trainable_in(run.model.addition)}


def test_it_learns_to_carry_the_context_and_the_commands_use_it(tmp_path, capsys):
    decoder = Alone(
        tmp_path / "decoder",
        dataset=tiny.write_rows(tmp_path / "long.jsonl", ({"text": row["text"] * 9} for row in tiny.repeating(99))),
        **tiny.from_scratch(tmp_path / "new", "llama") | {"seq_length": 24, "per_device_train_batch_size": 16},
        learning_rate=0.01,
    ).train(40)
    run = founded(tmp_path, tiny.repeating(160), model_name_or_path=decoder.export(), learning_rate=0.01)
    before, after = run.score(), run.train(60).score()
    controls = [after.others["perplexity_without_context"], after.others["perplexity_with_another"]]
    assert after.figures["perplexity"] < 0.8 * min(before.figures["perplexity"], *controls)
    assert all(torch.equal(p, run.model.get_parameter(name)) for name, p in decoder.model.named_parameters())

    run.model = loaded(run.factory.holder(), shared_tensors(run.model))  # as an auxiliary peer exports it
    model = {"super_tokenizer_name_or_path": run.export()}
    assert [path.name for path in (run.folder / "model").glob("*.safetensors")] == ["addition.safetensors"]
    command("eval", run.folder / "model")
    assert f"held-out loss {after.loss:.4f}" in capsys.readouterr().out
    command("compression", "perplexity", **model)
    rows = {name: float(value) for name, value in re.findall(r"\n(.*?)  +[\d.]+ +([\d.]+)", capsys.readouterr().out)}
    assert len(rows) == 6
    assert rows["Its own, compressed"] < min(rows["None"], rows["Another document's, compressed"])
    for word in ("fox", "pink"):
        (context := tmp_path / "context.txt").write_text(f"{word} the " * 8)
        command("compression", "generate", context=context, max_length=9, **model)
        assert capsys.readouterr().out.startswith(f"16 tokens in 5 positions, at a ratio of 4\n\n{word} the {word}")
    command("compression", "generate", "--do_sample", context=context, num_return_sequences=3, max_length=14, **model)
    assert capsys.readouterr().out.count("\n\n") == 3
    with pytest.raises(UsageError, match="take 5 positions, and max_length is 5"):
        command("compression", "generate", context=context, max_length=5, **model)

    (later := tmp_path / "later").mkdir()
    resumed = founded(later, tiny.repeating(160), model_name_or_path=decoder.folder / "model", **model)
    assert resumed.score().loss == pytest.approx(after.loss)
    with pytest.raises(UsageError, match="trained with other frozen weights"):
        founded(later, tiny.repeating(160), **model)


def test_a_decoder_can_come_from_a_mirror_of_the_hub(tmp_path, hub):
    local = founded(tmp_path, tiny.repeating(80))
    hub.public["lab/base"] = {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()}
    hub.is_mirror = True
    (later := tmp_path / "later").mkdir()
    assert founded(later, tiny.repeating(80), model_name_or_path="lab/base").score().loss == local.score().loss


def test_the_pieces_of_a_file_are_one_document(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / f"{name}.txt").write_text(f"the {name}\n" * 2000)
    run = founded(tmp_path, [], dataset="cat.txt, dog.txt", dataset_save_dir=tmp_path, eval_fraction=0.5)
    swapped = with_other_contexts(run.samples.held_out())
    assert len(swapped) > 300
    assert all(max(sample["input_ids"] % 16) != max(sample["context_ids"] % 16) for sample in swapped)


def test_a_decoder_that_is_not_frozen_is_trained_and_exported_beside_the_compressor(tmp_path, capsys):
    run = founded(tmp_path, tiny.repeating(80), is_model_frozen=False).train(2)
    saved, base = (load_file(folder / "model.safetensors") for folder in (run.export(), tmp_path / "base"))
    assert saved.keys() == base.keys()
    assert not any(torch.equal(saved[name], base[name]) for name in base)
    command("eval", run.folder / "model")
    assert f"held-out loss {run.score().loss:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"compression_ratios": [3]}, "no multiple of the compression ratio 3"),
        ({"window_size": 12}, "must be above window_size"),
        ({"super_tokenizer_num_hidden_layers": 3}, "the model has only 2"),
        ({"seq_length": 9000}, "which takes 4509, but the model has only 2048 positions"),
        ({"window_size": 16, "seq_length": 32}, "a text must be longer"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, settings, words):
    with pytest.raises(UsageError, match=words):
        founded(tmp_path, tiny.repeating(80), **settings).samples.first(1)
