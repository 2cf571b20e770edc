"""GLEN's losses and search against plain calculations, and a tiny T5 learning to retrieve."""

import itertools
import json
import math
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from potluck import UsageError
from potluck.cli import read_command
from potluck.recipes.glen import bm25
from potluck.recipes.glen.keywords import ENDED, keyword_identifiers
from potluck.recipes.glen.search import Index, by_depth, figures

from support import tiny
from support.alone import Alone, command

EOS, SPECIAL = 5, list(range(6))


def founded(folder, phase, **settings):
    source = {} if "model_name_or_path" in settings else tiny.from_scratch(folder / "t5", "t5")
    usual = {"dataset": tiny.collection(folder), "seq_length": 16, "per_device_train_batch_size": 16}
    usual |= {"dropout_rate": 0, "per_device_eval_batch_size": 16, "total_steps": 60}
    return Alone(folder / f"phase-{phase}", task=f"glen-{phase}", **source | usual | settings)


def vectors_of(model, ids, steps):
    """One text, through the model's own forward pass, with no cache and no padding."""
    inputs = model.shared.weight[:1]
    for _ in range(steps):
        output = model(torch.tensor([list(ids)]), decoder_inputs_embeds=inputs[None], output_hidden_states=True)
        inputs = torch.cat([inputs, output.decoder_hidden_states[-1][0, -1:]])
    return inputs[1:] / math.sqrt(32), output.logits[0]


def test_keywords_are_the_heaviest_tokens_with_a_letter_and_copies_get_a_counter():
    tokenizer = tiny.tokenizer()
    texts = ["the the red cat cat 7 7 7", "the red dog", "the red dog", "the red dog", "7"]
    rows = keyword_identifiers([tokenizer(text).input_ids[1:-1] for text in texts], tokenizer, 2)
    assert [" ".join(tokenizer.convert_ids_to_tokens(row[row != ENDED].tolist())) for row in rows] == [
        *("cat the [EOS]", "dog the [EOS]", "dog the : [EOS]", "dog the 0 [EOS]", "[EOS]")
    ]
    assert next(bm25.weights(["aab", "b"], k1=100))["a"] == pytest.approx(math.log(2) * 202 / (2 + 137.5))
    assert list(bm25.rankings(["A red cat", "Red, red fox", "An owl"], ["red?", "dog"], 9)) == [[1, 0], []]


@pytest.mark.parametrize("more", [{}, {"gradient_checkpointing": True}, {"decoder_input": "doc_id"}], ids=str)
def test_phase_one_has_the_loss_of_its_formula(tmp_path, more):
    run = founded(tmp_path, 1, Rdrop=0.7, input_dropout=False, **more)
    samples, model = run.samples.first(16), run.model
    assert len({sample["document"] for sample in samples}) < 16
    loss = run.forward_backward.compute(samples).loss
    views = [(sample[key], sample["document"]) for key in ("input_ids", "view_ids") for sample in samples]
    vectors, entropies, contrasts, targets = [], [], [], torch.from_numpy(run.task.collection.keywords)
    for ids, document in views:
        if "decoder_input" in more:
            output = model.eval()(
                torch.tensor([ids]), labels=targets[None, document].clamp(0), output_hidden_states=True
            )
            own, logits = output.decoder_hidden_states[-1][0] / math.sqrt(32), output.logits[0]
        else:
            own, logits = vectors_of(model.eval(), ids, 5)
        vectors.append(own)
        entropies += [-logits[t].log_softmax(0)[id] for t, id in enumerate(targets[document]) if id != ENDED]
    for i, (_, document) in enumerate(views):
        partner = (i + 16) % 32
        rivals = [j for j, view in enumerate(views) if view[1] != document or j == partner]
        for t in range(int((targets[document] != ENDED).sum())):
            likeness = {j: (vectors[i][t] @ vectors[j][t]).exp() for j in rivals}
            contrasts.append(-(likeness[partner] / sum(likeness.values())).log())
    expected = torch.stack(entropies).mean() + 0.7 * torch.stack(contrasts).mean()
    assert loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("untied", [False, True])
def test_phase_two_has_the_loss_and_gradient_of_its_formula_at_the_runs_step(tmp_path, untied):
    settings = {
        "train_n_passages": 1,
        "softmax_temperature": 2,
        "docid_temperature_steps": 0.1,
        "untie_encoder": untied,
    }
    run = founded(tmp_path, 2, infonce_loss=0.9, **settings)
    samples, model = run.samples.first(16), run.model
    loss = run.forward_backward.compute(samples, step=3).loss
    gradient, of_documents = model.shared.weight.grad.clone(), model.addition if untied else model
    model.zero_grad()

    def encoded(by, ids):
        vectors, logits = vectors_of(by, ids, 3)
        return vectors, logits.index_fill(1, torch.tensor(SPECIAL), -math.inf)

    tokens, total = run.task.collection.tokens, 0
    documents = {sample["document"]: encoded(of_documents, tokens[sample["document"]])[1] for sample in samples}
    soft = {n: (logits / math.exp(-3 / 6)).softmax(1) @ of_documents.shared.weight for n, logits in documents.items()}
    for sample in samples:
        (vectors, logits), (weights, identifier) = (
            encoded(model, sample["input_ids"]),
            documents[sample["document"]].max(1),
        )
        scores = {n: ((vectors * embeddings).sum(1).mean() / 2).exp() for n, embeddings in soft.items()}
        total -= 0.9 * (scores[sample["document"]] / sum(scores.values())).log()
        total -= 0.5 * (logits / 2).log_softmax(1)[range(3), identifier].mean()
        own = logits[range(3), identifier]
        total += 0.25 * (1 - own @ weights / own.norm() / weights.norm())
    (total / 16).backward()
    assert loss == pytest.approx(total.item() / 16, rel=1e-5)
    assert (gradient - model.shared.weight.grad).norm() < 1e-4 * gradient.norm()
    run.task.step = 10**6
    assert run.task.temperature == 1e-5


def gradient_and_memory(folder, **settings):
    run = founded(folder, 2, train_n_passages=4, **settings)
    samples, kept = run.samples.first(16), []
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
        run.forward_backward.compute(samples)
    return torch.cat([parameter.grad.flatten() for parameter in run.model.parameters()]), sum(kept)


@pytest.mark.parametrize(("dropout", "chunk"), [(0, 5), (0.3, 16)])
def test_cached_gradients_equal_uncached_ones(tmp_path, dropout, chunk):
    """Other chunks draw other dropout, so with dropout there is one chunk, which the replay must get right."""
    plain, plain_bytes = gradient_and_memory(tmp_path, dropout_rate=dropout)
    chunks = {"grad_cache": True, "gc_q_chunk_size": chunk, "gc_p_chunk_size": chunk}
    cached, cached_bytes = gradient_and_memory(tmp_path, dropout_rate=dropout, **chunks)
    assert (cached - plain).norm() < 1e-5 * plain.norm()
    assert cached_bytes < plain_bytes / 10


def test_negatives_share_the_longest_prefix_and_are_never_right_answers(tmp_path):
    run = founded(tmp_path, 2, train_n_passages=4)
    samples, task = run.samples.first(16), run.task
    task.last_seen[:] = 9
    task.last_seen[:6] = [[6, 7, 8], [6, 7, 8], [6, 7, 9], [6, 9, 8], [9, 7, 8], [6, 7, 8]]
    assert task.negatives(0, {0, 5}, 1, by_prefix=True) == [1, 2, 3]
    assert len({n for lot in range(99) for n in task.negatives(0, {0, 5}, lot, by_prefix=False)}) == 14
    run.forward_backward.compute(samples)
    seen = [sample["document"] for sample in samples]
    assert (task.last_seen[seen] == task.index(run.model.eval().requires_grad_(False)).identifiers[seen]).all()


def test_the_beam_search_is_a_plain_one_and_finds_only_what_is_indexed():
    random = np.random.RandomState(0)
    identifiers, chances = random.randint(4, size=(40, 3)), np.log(random.dirichlet([1] * 4, 3))
    index = Index(identifiers)
    for width in (1, 5, None):
        beam = [()]
        for depth in range(3):
            longer = {tuple(row[: depth + 1]) for row in identifiers if tuple(row[:depth]) in beam}
            beam = sorted(longer, key=lambda prefix: -chances[range(len(prefix)), prefix].sum())[:width]
        leaves, _ = index.best(lambda prefixes: by_depth(chances, prefixes), width)
        assert [tuple(index.leaves[leaf]) for leaf in leaves] == beam
        assert all((identifiers[index.documents_of(leaf)] == index.leaves[leaf]).all() for leaf in leaves)
    found = figures([[4, 1, *range(10, 30), 2], [7], []], [{1, 2}, {7}, {3}], 100)
    assert found == pytest.approx({"recall@1": 1 / 3, "recall@10": 1.5 / 3, "recall@100": 2 / 3, "mrr@100": 1.5 / 3})


@pytest.mark.parametrize(("reranking", "order"), [("cosine", [2, 1, 0]), ("mse", [1, 0, 2])])
def test_documents_that_share_an_identifier_are_reranked_best_first(tmp_path, reranking, order):
    index = Index(np.array([[0, 1]] * 3), np.array([[2.0, 1.0], [1.0, 2.5], [10.0, 20.0]]))
    task = founded(tmp_path, 2, reranking=reranking).task
    assert task.reranked(index, 0, np.array([[1.0, 9.0], [9.0, 2.0]])).tolist() == order


def test_both_phases_learn_and_the_commands_use_their_models(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = founded(tmp_path, 1, learning_rate=0.01, decoder_learning_rate=0.005)
    rates = {id(p): group["lr"] for group in first.optimizer.param_groups for p in group["params"]}
    assert all(rates[id(p)] == (0.005 if n.startswith("decoder") else 0.01) for n, p in first.model.named_parameters())
    assert first.score().others["recall@1"] < 0.3
    assert first.train(120).score().others["recall@1"] > 0.7
    frozen = {"freeze_embeds": True, "untie_encoder": True, "learning_rate": 0.003, "train_n_passages": 3}
    second = founded(tmp_path, 2, model_name_or_path=first.export(), **frozen)
    before, after = second.score(), second.train(40).score()
    assert after.loss < before.loss
    assert after.others["recall@1"] > 0.6
    assert torch.equal(second.factory.model().addition.shared.weight, first.model.shared.weight)
    assert torch.equal(AutoModelForSeq2SeqLM.from_pretrained(second.export()).shared.weight, first.model.shared.weight)

    for run, name in ((first, "first.json"), (second, "second.json")):
        model, ranks = {"infer_dir": run.folder / "model"}, tmp_path / f"{name}l"
        command("glen", "evaluate", res1_save_path=ranks, **model)
        assert re.search(
            rf"GLEN, all +16 +{run.score().others['recall@1']:.3f}.*\nBM25, all +16 ", capsys.readouterr().out
        )
        command("glen", "index", dataset="documents.jsonl", docid_file_name=name, **model)
        row = json.loads(ranks.read_text().splitlines()[0])
        command("glen", "search", query=row["query"].upper(), docid_file_name=name, **model)
        assert re.findall(r"\d+  (\w+-\w+)  \[", capsys.readouterr().out) == row["retrieved"]
    with pytest.raises(UsageError, match="made with other weights"):
        command("glen", "search", query="cat", docid_file_name="first.json", **model)
    with pytest.raises(UsageError, match="no use for"):
        founded(tmp_path / "t5", 2, model_name_or_path=second.folder / "model")


def test_a_decoder_that_reads_tokens_ranks_by_their_chances(tmp_path):
    run = founded(tmp_path, 1, decoder_input="doc_id", length_penalty=0.5, tree=False)
    run.samples.first(1)
    task, model, scores = run.task, run.model.eval().requires_grad_(False), []
    for row in task.collection.keywords:
        labels = torch.from_numpy(row[None, row != ENDED])
        scores.append(model(torch.tensor([[6, EOS]]), labels=labels).loss * labels.numel() ** 0.5)
    assert task.retrieve(model, task.index(model), ["red"]) == [np.argsort(scores).tolist()]


def test_an_identifiers_length_follows_either_setting(tmp_path):
    assert founded(tmp_path, 1, id_class="t5_bm25_truncate_5").task.args.keywords == 5
    assert founded(tmp_path, 1, max_output_length=4).task.args.keywords == 2
    with pytest.raises(UsageError, match="max_output_length must be 7"):
        founded(tmp_path, 1, id_class="t5_bm25_truncate_5", max_output_length=5)


def test_held_out_queries_are_never_trained_on(tmp_path):
    (tmp_path / "d.tsv").write_text("ID\tBody\n1\tred cat\n2\tblue dog\n")
    rows = [f"{n} cat,{docid}" for n in range(40) for docid in (1, 2)]
    (tmp_path / "q.csv").write_text("\n".join(["query,id", *rows]))
    (tmp_path / "r.csv").write_text("query,id,split\nfox,1,Test\nFox ,1,train\nowl,2,generated\n")
    data = {"dataset": [tmp_path / name for name in ("d.tsv", "q.csv", "r.csv")], "columns": ["docid=id", "text=body"]}
    run = founded(tmp_path, 1, eval_fraction=0.3, query_type="gtq", aug_query_type="aug_query", **data)
    trained = {tuple(sample[key]) for sample in run.samples.first(300) for key in ("input_ids", "view_ids")}
    held_out = {tuple(sample["input_ids"]) for sample in run.samples.held_out()}
    assert (len(trained | held_out), trained & held_out) == (41, set())


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"query": "cat", "docid": "9"}], "no document has the docid '9'"),
        ([{"text": "owl", "docid": "1"}], "two different documents have the docid '1'"),
        ([{"query": "cat", "docid": "1", "split": "later"}], "line 3: split is 'later'"),
        ([], "no query is held out"),
    ],
)
def test_a_faulty_collection_is_refused(tmp_path, rows, words):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"docid": n, "text": tiny.COLOURS[n]} for n in (1, 2)] + rows)
    with pytest.raises(UsageError, match=words):
        founded(tmp_path, 1, dataset=path).samples.held_out()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("peer glen-2 --negatives_x_device", "peers share no negatives"),
        ("peer glen-2 --Rdrop 1", "unknown setting 'Rdrop'"),
        ("peer glen-1 --per_device_train_batch_size auto", "expected a whole number"),
        ("peer glen-1 --query_type gtq_docs", "expected some of gtq"),
        ("status glen-1 --Rdrop 1", "has no effect on potluck status"),
        ("peer --grad_cache", "If it is a task's own, add --task"),
        ("peer --task glen2 --grad_cache", "glen2 is not among"),
        ("glen serach", "one of the commands index, search, evaluate"),
    ],
)
def test_a_mistaken_setting_is_named(line, words):
    with pytest.raises(UsageError, match=words):
        read_command(line.split())


def test_a_flag_replaces_the_configs_value_under_either_name():
    for flag in itertools.product(("--seq_length", "--max-input-length"), ["77"]):
        assert read_command(["peer", *flag, "--Rdrop", "1", "glen-1"])[1]["seq_length"] == 77
