"""What each task scores, and the models that it builds."""

import contextlib

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers import MarianConfig, MarianMTModel

from potluck import BasePeerArguments, HFTrainerArguments, UsageError
from potluck.cli import read_command
from potluck.peer.models import export_metadata, from_export, loading
from potluck.peer.models.factory import ModelFactory, loaded
from potluck.peer.models.sources import Sources
from potluck.peer.optim.tensors import ModelTensors, shared_tensors, trainable_in
from potluck.peer.tasks.registry import find_task

from support import tiny
from support.alone import Alone


def made(task, *records):
    return list(task.samples([task.clean(record) for record in records], np.random.RandomState(0)))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_causal_loss_is_transformers_own_and_counts_no_padding(kind):
    task = tiny.task(seq_length=16)
    batch = task.collate(made(task, {"text": "the red cat " * 7}))
    config = transformers.AutoConfig.for_model(kind, **tiny.CONFIGS["llama"], num_key_value_heads=2)
    model = loading.new_model(task, config)
    assert task.weight(batch) == 15 + 5
    torch.testing.assert_close(task.loss(model, batch), model(batch["input_ids"], labels=batch["labels"]).loss)


def test_a_model_that_sees_later_tokens_is_refused():
    task = tiny.task()
    task.check_model(tiny.model(task, "bert", is_decoder=True))
    with pytest.raises(UsageError, match="not causal"):
        task.check_model(tiny.model(task, "bert"))


def test_masks_cover_whole_words_at_berts_rates():
    task = tiny.task(task="masked-lm", seq_length=64)
    samples = made(task, *({"text": "the redish foxes " * 20} for _ in range(200)))
    inputs, labels = (np.concatenate([sample[key] for sample in samples]) for key in ("input_ids", "labels"))
    scored = labels != -100
    original = np.array(tiny.WORDS)[np.where(scored, labels, inputs)]
    continues = np.char.startswith(original, "##")
    assert (scored[1:] == scored[:-1])[continues[1:]].all()
    assert not np.char.startswith(original[scored], "[").any()
    assert all(len(s["input_ids"]) <= 64 and (s["input_ids"][0], s["input_ids"][-1]) == (2, 3) for s in samples)
    assert (original == "the").sum() == 200 * 20
    assert scored.sum() / (200 * 100) == pytest.approx(0.15, abs=0.015)
    assert (inputs[scored] == 4).mean() == pytest.approx(0.8, abs=0.04)
    assert (inputs[scored] == labels[scored]).mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(
    ("found", "stated", "outcome"),
    [
        (["10", "2", "1"], [], ["1", "2", "10"]),
        (["b"], ["b", "a"], ["b", "a"]),
        (["a", "c"], ["a", "b"], "the label 'c', but labels are a, b"),
        (["Yes", "yes", "no"], [], "differ at most in their letter case"),
        (["a"], [], "list them all"),
    ],
)
def test_labels_are_settled_before_the_run(tmp_path, found, stated, outcome):
    path = tiny.write_rows(tmp_path / "a.jsonl", ({"text": n, "label": label} for n in range(9) for label in found))
    settings = {"dataset": [path], "task": "classification", "labels": stated}
    if isinstance(outcome, list):
        assert tiny.samples(tmp_path, **settings).task.args.labels == outcome
    else:
        with pytest.raises(UsageError, match=f"a.jsonl.*{outcome}"):
            tiny.samples(tmp_path, **settings)


@pytest.mark.parametrize(("multiple", "width"), [(1, 5), (4, 8), (64, 12)])
def test_batches_are_padded_to_a_multiple_within_seq_length(multiple, width):
    task = tiny.task(task="classification", labels=["a", "b"], pad_to_multiple_of=multiple, seq_length=12)
    batch = task.collate(made(task, {"text": "the red cat", "label": "b"}, {"text": "cat", "label": "a"}))
    assert (batch["input_ids"].shape, batch["attention_mask"].sum(1).tolist()) == ((2, width), [5, 3])
    assert (batch["labels"].tolist(), task.weight(batch)) == ([1, 0], 2)


def found(tmp_path, **settings):
    args = HFTrainerArguments(device="cpu", seq_length=32, **settings)
    sources = Sources.of(args, BasePeerArguments(), founding=True)
    data = tiny.write_rows(tmp_path / "data.jsonl", tiny.rows(40))
    dataset = tiny.dataset(tmp_path, dataset=[data], task=args.task)
    factory = ModelFactory.begun(args, sources, dataset, tmp_path / "run", tmp_path / "cache")
    return factory, factory.found(sources)


def test_a_joiner_rebuilds_a_checkpoint_whose_head_is_untied_and_ignores_what_could_run_code(tmp_path):
    original = tiny.model(tiny.task(task="seq2seq"), "t5", tie_word_embeddings=False)
    original.lm_head.weight = torch.nn.Parameter(torch.randn_like(original.lm_head.weight))
    factory, model = found(tmp_path, task="seq2seq", model_name_or_path=tiny.pretrained(tmp_path / "t5", original))
    assert not any(str(tmp_path) in path.read_text() for path in factory.run_files.iterdir())
    config = factory.run_files / "config.json"
    unsafe = '{"attn_implementation": "a/b", "auto_map": {"AutoConfig": "x.Y"}, "transformers_weights": "a",'
    config.write_text(config.read_text().replace("{", unsafe, 1))
    rebuilt = loaded(factory.model(), shared_tensors(model))
    assert not hasattr(rebuilt.config, "transformers_weights")
    batch = factory.task.collate(made(factory.task, *tiny.rows(3)))
    assert torch.equal(rebuilt.eval()(**batch).logits, original.eval()(**batch).logits)


@pytest.mark.parametrize(
    ("task", "kind", "saved_as"),
    [
        ("causal-lm", "gpt2", "AutoModelForCausalLM"),
        ("masked-lm", "albert", "AutoModelForMaskedLM"),
        ("seq2seq", "t5", "AutoModelForSeq2SeqLM"),
        ("classification", "bert", "AutoModelForMaskedLM"),  # which has no pooler
        ("classification", "roberta", "AutoModelForMaskedLM"),
        ("classification", "distilbert", "AutoModelForSequenceClassification"),  # with another number of labels
        ("classification", "gpt2", "AutoModelForCausalLM"),
    ],
)
def test_adapters_are_all_that_is_shared_and_open_with_peft_or_merged(tmp_path, task, kind, saved_as):
    base = tiny.pretrained(tmp_path / "base", getattr(transformers, saved_as).from_config(tiny.config(kind)))
    labels = {"labels": tiny.ANIMALS} if task == "classification" else {}
    factory, model = found(tmp_path, task=task, model_name_or_path=base, lora_r=2, **labels)
    batch = factory.task.collate(made(factory.task, *tiny.rows(3)))
    shared = {name: torch.randn_like(value) / 9 for name, value in shared_tensors(model).items()}
    assert all("lora_" in name or "modules_to_save" in name for name in shared)
    expected = loaded(model, shared).eval()(**batch).logits

    other = ModelFactory(factory.args.changed(seed=1), factory.run_files, factory.cache)  # nothing random is frozen
    assert torch.equal(loaded(other.model(), shared).eval()(**batch).logits, expected)
    half = ModelFactory(factory.args.changed(bf16=True), factory.run_files, factory.cache).model()
    holder = loaded(factory.holder(), shared)
    assert {p.dtype for p in half.parameters() if not p.requires_grad} == {torch.bfloat16}
    assert all(p.is_meta != p.requires_grad for p in holder.parameters())
    assert len({ModelTensors.of(each, factory.frozen_name).spec for each in (model, half, holder)}) == 1

    factory.export(holder, folder := tmp_path / "model", stays_here=True)
    (folder / export_metadata.NAME).write_bytes(export_metadata.describe(0, factory.args, None))
    from_export.merge(folder, export_metadata.settings_of(folder, {}), tmp_path / "merged")
    opened = (
        peft.AutoPeftModel
        if task == "masked-lm"
        else getattr(peft, f"AutoPeft{type(factory.task).model_class.__name__[4:]}")
    )
    more = {"num_labels": 4, "ignore_mismatched_sizes": True} if labels else {}
    for each in (
        opened.from_pretrained(folder, **more),
        factory.task.model_class.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(each.eval()(**batch).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_pretrained_classifier_keeps_the_order_of_its_labels(tmp_path):
    known = tiny.task(task="classification", labels=["OWL", "CAT", "FOX", "DOG"])
    base = tiny.pretrained(tmp_path / "base", tiny.model(known, "bert"))
    _, model = found(tmp_path, task="classification", model_name_or_path=base)
    assert model.config.id2label == {0: "owl", 1: "cat", 2: "fox", 3: "dog"}


def test_every_block_starts_as_the_tokenizer_starts_an_input(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "[CLS]"
    loading.write_tokenizer(tokenizer, tmp_path)
    samples = made(tiny.task(loading.run_tokenizer(tmp_path), seq_length=3), {"text": "red cat blue fox"})
    assert [tokenizer.decode(sample["input_ids"]) for sample in samples] == [
        "[CLS] red cat",
        "[CLS] blue fox",
        "[CLS] [EOS]",
    ]


def test_frozen_weights_come_from_the_hub_or_a_copy_and_are_verified(tmp_path, hub):
    model = tiny.model(tiny.task(), "llama")
    model.save_pretrained(base := tmp_path / "base", max_shard_size="20KB")
    tiny.tokenizer().save_pretrained(base)
    hub.public["lab/base"] = {path.name: path.read_bytes() for path in base.iterdir()}
    factory, _ = found(tmp_path, model_name_or_path="lab/base", lora_r=2)
    assert len(factory.frozen.hashes) > 2

    def joiner(own):
        return ModelFactory(factory.args.changed(model_name_or_path=own), factory.run_files, tmp_path / "c").model()

    hub.public["lab/base"] = dict.fromkeys(hub.public["lab/base"], b"a later commit")
    assert torch.equal(joiner(None).lm_head.weight, model.lm_head.weight)
    assert torch.equal(joiner(str(base)).lm_head.weight, model.lm_head.weight)
    model.lm_head.weight.data[0, 0] += 1e-6
    model.save_pretrained(base, max_shard_size="20KB")
    with pytest.raises(UsageError, match=r"are not the run's: model-.* differs"):
        joiner(str(base))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"lora_r": 2, "lora_target_modules": ["q_proj", "vproj"]}, "has no layer vproj"),
        ("llama", {"lora_alpha": 2}, "lora_alpha is set, but lora_r is 0"),
        ("llama", {"mlm_probability": 0.2}, "is for the task masked-lm"),
        ("llama", {"task": "seq2seq"}, "for the task seq2seq"),
        ("llama", {"task": "sumarize"}, "sumarize is not among causal-lm"),
        ("bert", {"task": "masked-lm"}, "not a whole model for the task masked-lm"),
    ],
)
def test_a_model_that_does_not_suit_is_refused(tmp_path, kind, settings, message):
    saved_as = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    base = tiny.pretrained(tmp_path / "base", saved_as.from_config(tiny.config(kind)))
    with pytest.raises(UsageError, match=message):
        found(tmp_path, model_name_or_path=base, **settings)


def test_a_task_is_found_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "lab_tasks.py").write_text(
        "import potluck\nclass Echo(potluck.Task):\n    name = 'echo'\n    def samples(self, *_): return []\n"
    )
    (metadata := tmp_path / "lab_tasks-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: lab-tasks\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[potluck.tasks]\necho = lab_tasks:Echo\n")
    monkeypatch.syspath_prepend(tmp_path)
    installed = find_task(HFTrainerArguments(task="echo"))
    assert installed.kind.__name__ == "Echo"
    assert installed.digest == find_task(HFTrainerArguments(task="echo", task_file=tmp_path / "lab_tasks.py")).digest
    with pytest.raises(UsageError, match="is not among"):
        find_task(HFTrainerArguments(task="lab_tasks:Echo"))


@pytest.mark.parametrize("lora_r", [0, 2])
def test_weights_that_a_model_freezes_itself_stay_frozen_at_every_peer(tmp_path, lora_r):
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = MarianConfig(vocab_size=len(tiny.WORDS), d_model=8, pad_token_id=0, decoder_start_token_id=0, **sizes)
    sources = {"model_name_or_path": tiny.pretrained(tmp_path / "base", MarianMTModel(config)), "lora_r": lora_r}
    run = Alone(tmp_path, task="seq2seq", dataset=tiny.write_rows(tmp_path / "a.jsonl", tiny.rows(9)), **sources)
    trained = trainable_in(run.model).keys()
    assert trained == trainable_in(run.factory.model()).keys() == trainable_in(run.factory.holder()).keys()
    assert not any("positions" in name for name in trained)


@pytest.mark.parametrize(
    ("before", "declaration", "words"),
    [
        ("@dataclass(kw_only=True)", "margin: float = setting(0.5, 'Help')", None),
        ("", "margin: float = setting(0.5, 'Help')", "needs @dataclass"),
        ("@dataclass(kw_only=True)", "margin: float = 0.5", "must be declared with setting"),
        ("@dataclass(kw_only=True)", "margin: list[int] = setting([], 'Help')", "must be a bool, int"),
        ("@dataclass(kw_only=True)", "sync: str = setting('a', 'Help')", "one of Potluck's settings"),
    ],
)
def test_a_task_file_declares_its_own_settings(tmp_path, before, declaration, words):
    (path := tmp_path / "task.py").write_text(
        "from __future__ import annotations\nfrom dataclasses import dataclass\nimport potluck, potluck.tasks\n"
        f"from potluck.commands import setting\n{before}\nclass Own(potluck.HFTrainerArguments):\n    {declaration}\n"
        "class Mine(potluck.tasks.CausalLM):\n    name, arguments = 'mine', Own\n"
    )
    with pytest.raises(UsageError, match=words) if words else contextlib.nullcontext():
        assert read_command(["peer", "--margin", "2", "--task", "mine", "--task_file", str(path)])[1]["margin"] == 2
