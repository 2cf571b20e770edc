"""Labels that are classes, scores, or neither."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from potluck import UsageError

from support import tiny
from support.alone import Alone, command


def settings_for(tmp_path, labels, **more):
    path = tiny.write_rows(tmp_path / "a.jsonl", ({"text": n, "label": label} for n, label in enumerate(labels)))
    return {"dataset": [path], "task": "classification"} | more


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (
            [round(0.01 + 0.07 * n, 2) for n in range(60)],
            "60 different numbers from 0.01 to 4.14.*problem_type regression",
        ),
        ([0, 0.5, 1] * 9, "look like scores"),
        (["0,5", "1,5", "n/a"] * 9, "look like scores"),
        ([100 * n for n in range(30)] * 9, "look like scores"),
        ([n / 5 for n in range(26)] * 9 + ["n.a."], "look like scores"),
        (["cat", "dog", "cat dog"] * 9, "looks like a list"),
        ([0, 1, -1] * 9, "9 rows have the label '-1'.*--ignore_labels=-1"),
        (["spam", "ham", "N/A"] * 9, "may mean that they have none"),
        (["['a']", "['a', 'b']"] * 9, "looks like a list"),
        (["joy", "fear", "joy, fear"] * 9, "'joy, fear' looks like a list"),
        (["a|b", "b|c", "a|c", "a|b|c"] * 9, "looks like a list"),
        (["not spam", "not_spam", "spam"] * 9, "look like one"),
        (["négatif", "negatif", "positif"] * 9, "look like one"),
        (["1", "01", "2"] * 9, "look like one"),
        (["positive", "negative"] * 30 + ["positve"], r"'positive' \(30 rows\) and 'positve' \(1\)"),
        ([f"word {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"], "is that the right column"),
    ],
)
def test_what_may_be_no_class_is_refused_until_it_is_listed(tmp_path, labels, cause):
    settings = settings_for(tmp_path, labels)
    with pytest.raises(UsageError, match=cause):
        tiny.samples(tmp_path, **settings)
    listed = sorted({str(label).removesuffix(".0") for label in labels})
    assert tiny.samples(tmp_path, **settings, labels=listed).task.args.labels == listed


@pytest.mark.parametrize(
    "labels",
    [
        [-1, 1],
        ["C", "C++", "C#"],
        ["A", "A-", "A+"],
        ["toxic", "none"],
        ["normal"] * 30 + ["abnormal"],
        ["entailment", "not_entailment", "relevant", "irrelevant"],
        ["Sci/Tech", "World", "Food, Drink"],
        ["1-2", "12", "1 star"],
        list(range(77)),
    ],
)
def test_plain_classes_pass(tmp_path, labels):
    found = tiny.samples(tmp_path, **settings_for(tmp_path, labels * 9)).task.args.labels
    assert sorted(found) == sorted(set(map(str, labels)))


def test_labels_are_shown_with_their_counts_and_ignored_ones_give_no_sample(tmp_path):
    settings = settings_for(tmp_path, ["a"] * 50 + ["b"] * 30 + [-1] * 20, ignore_labels=["-1.0"], seq_length=4)
    founding = tiny.founding(tmp_path, **settings, **tiny.from_scratch(tmp_path / "base", "bert"))
    assert "Rows by label: a 50, b 30, -1 20 (left out)" in [finding.text for finding in founding.findings]
    assert founding.samples.count() + len(founding.samples.held_out()) == 80
    assert founding.factory.args.labels == ["a", "b"]


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_regression_learns_its_scores_and_exports_one_output(tmp_path, capsys, kind):
    rows = [row | {"label": 0.5 * tiny.ANIMALS.index(row["label"])} for row in tiny.rows(400)]
    settings = {"task": "classification", "problem_type": "regression", "seq_length": 16, "learning_rate": 3e-3}
    settings |= tiny.from_scratch(tmp_path / "base", kind) | {"dataset": tiny.write_rows(tmp_path / "a.jsonl", rows)}
    assert "Scores: from 0 to 1.5" in tiny.told(tmp_path, **settings)
    run = Alone(tmp_path, **settings, per_device_train_batch_size=16).train(80)
    assert (score := run.score()).others["mean_absolute_error"] < 0.15
    model = AutoModelForSequenceClassification.from_pretrained(run.export())
    with torch.no_grad():
        predicted = model(**tiny.tokenizer()("7 the pinkish owles", return_tensors="pt", return_token_type_ids=False))
    assert predicted.logits.tolist() == [[pytest.approx(1.5, abs=0.25)]]
    command("eval", tmp_path / "model", device="cpu")
    assert str(score) in capsys.readouterr().out


def test_a_regression_names_a_label_that_is_no_number(tmp_path):
    settings = settings_for(tmp_path, [0.5] * 30 + ["1,5"], problem_type="regression")
    with pytest.raises(UsageError, match="the label '1,5' is no number"):
        tiny.told(tmp_path, **settings, **tiny.from_scratch(tmp_path / "base", "bert"))
