"""Runs with several labels, two classes or numbers: their sums on the wire, and what they say."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from fedweave.errors import RunError
from fedweave.training.learner import Learner
from tests.support.federation import TappedGrid, run_on
from tests.support.runs import metrics, run, summary, without_costs

SITES, ROWS = 4, 400
LABELS, NUMBERS = "dataset.label_column=[a,b,never]", "dataset.label_column=[price,dose]"
TABLE = (
    *("dataset=table", "dataset.path=rows.csv", "dataset.client_column=site"),
    *("dataset.split_column=split", "model=linear", "strategy=fedavg", "rounds=2", "device=cpu"),
)


def write_table(label_column, only_tests=None):
    """Write sites that differ in how common each label is, and return the columns."""
    random = np.random.default_rng(0)
    site, (x, y, noise) = np.arange(ROWS) % SITES, random.normal(size=(3, ROWS))
    split = np.array(["train", "train", "train", "validation", "test"])[np.arange(ROWS) % 5]
    split[site == only_tests] = "test"
    targets = {
        "a": (x + noise + site / 2 > 1).astype(int),
        "b": (y - noise > 1).astype(int),
        "never": ((split == "train") & (noise > 1)).astype(int),
        "price": 1e6 + 2e5 * (x + noise + site),
        "dose": 1e-4 * (y - noise),
    }
    columns = {"site": site, "split": split, "x": x, "y": y}
    columns |= {
        name: targets[name] for name in label_column.partition("=")[2].strip("[]").split(",")
    }
    lines = [columns, *zip(*columns.values(), strict=True)]
    Path("rows.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return columns


@pytest.fixture
def tested(monkeypatch):
    """The outputs and targets of each client's latest test, by client."""
    found, tally = {}, Learner.tally

    def watched(self, examples, rule=None):
        result = tally(self, examples, rule)
        if examples is self.data.test:
            found[self.client] = result["outputs"], result["targets"]
        return result

    monkeypatch.setattr(Learner, "tally", watched)
    return found


def site_means(columns, names):
    """Return the test targets, and for each the mean of its site's training targets."""
    values = np.column_stack([columns[name] for name in names])
    site, is_test = columns["site"], columns["split"] == "test"
    means = [
        values[(site == each) & (columns["split"] == "train")].mean(0) for each in range(SITES)
    ]
    return values[is_test], np.array(means)[site[is_test]]


def test_labels_are_scored_as_scikit_learn_does(tested, capsys):
    columns = write_table(LABELS)
    told = summary(folder := run("run", LABELS, base=TABLE))
    logits, targets = (torch.cat(each) for each in zip(*tested.values(), strict=True))
    assert (told["task"], told["metric"], told["label_auroc"][2]) == ("labels", "auroc", None)
    assert told["auroc"] == pytest.approx(sk.roc_auc_score(targets[:, :2], logits[:, :2]), abs=1e-3)
    f1 = sk.f1_score(targets, logits > 0, average="macro", zero_division=np.nan)
    assert told["macro_f1"] == pytest.approx(f1)
    own = [sk.roc_auc_score(tested[c][1][:, :2], tested[c][0][:, :2]) for c in range(SITES)]
    assert metrics(folder)[-1]["client_auroc"] == pytest.approx(own)
    trivial = sk.roc_auc_score(*site_means(columns, "ab"))
    assert told["baseline_auroc"] == pytest.approx(trivial) != 0.5
    said = " ".join(capsys.readouterr().out.split())
    assert f"global AUROC {told['selected_auroc']:.3f}" in said
    assert "since all test rows have the same value: never." in said
    assert not [key for key in told if "accuracy" in key]


def test_errors_and_their_baseline_are_in_the_targets_own_unit(tested, capsys):
    columns = write_table(NUMBERS)
    told = summary(run("run", NUMBERS, base=TABLE))
    outputs, scaled = (torch.cat(each).double() for each in zip(*tested.values(), strict=True))
    true, means = site_means(columns, ["price", "dose"])
    errors = sk.root_mean_squared_error(scaled, outputs, multioutput="raw_values")
    units = true.std(0) / scaled.numpy().std(0)
    assert told["target_rmse"] == pytest.approx(errors * units, rel=1e-5)
    assert told["r2"] == pytest.approx(sk.r2_score(scaled, outputs))
    assert told["baseline_rmse"] == pytest.approx(sk.root_mean_squared_error(true, means), rel=1e-5)
    assert told["baseline_r2"] == pytest.approx(sk.r2_score(true, means), abs=1e-5)
    said = capsys.readouterr().out
    assert f"training mean would score RMSE {told['baseline_rmse']:,.0f}." in said
    assert f"dose {told['selected_target_rmse'][1]:.7f}" in said


@pytest.mark.parametrize("targets", [LABELS, NUMBERS, "dataset.label_column=a"])
def test_masks_change_no_score(targets):
    write_table(targets)
    words = targets, "strategy=ditto", "eval.after_training=true", "rounds=1"
    plain, masked = (run(f"run-{on}", *words, f"secure={on}", base=TABLE) for on in (False, True))
    ours, theirs = (without_costs(metrics(each))[0] | {"bytes_up": 0} for each in (masked, plain))
    assert ours == theirs
    assert summary(masked)["masked"]
    main = "rmse" if targets == NUMBERS else "auroc"
    assert None not in (ours[f"{model}_{main}"] for model in ("global", "trained"))


def evaluated(targets, change, *words):
    def tap(request, reply):
        if request.metadata.message_type == "evaluate":
            change(reply.content)
        return reply

    write_table(targets)
    return run_on(TappedGrid(SITES, tap), "run", targets, "rounds=1", *words, base=TABLE)


@pytest.mark.parametrize(
    ("targets", "sums"),
    [
        (LABELS, {"ranked", "auroc"}),
        ("dataset.label_column=a", {"correct", "ranked", "auroc"}),
        (NUMBERS, {"squares", "distances"}),
    ],
)
def test_without_per_class_no_histogram_and_no_sum_of_targets_leaves(targets, sums):
    sent = set()
    folder = evaluated(
        targets, lambda content: sent.update(*content.values()), "eval.per_class=false"
    )
    assert {key.partition("-")[2] for key in sent} == {"examples", "loss", *sums}
    assert not metrics(folder)[0].keys() & {"r2", "macro_f1", "auroc_margin"}


def ints(*values):
    return np.array(values, "<i4").tobytes()


@pytest.mark.parametrize(
    ("targets", "record", "key", "value", "reason"),
    [
        (LABELS, "about", "test-histogram", b"odd", "has no test-histogram"),
        (LABELS, "about", "test-histogram", ints(10**8, 20), "its test-histogram cannot be"),
        (LABELS, "about", "test-histogram", ints(5, 5, 10, 10), "its test-histogram cannot be"),
        (LABELS, "about", "test-histogram", ints(5, 20), "its histogram cannot be"),
        (LABELS, "metrics", "test-auroc", 21.0, "its AUROC cannot be"),
        (NUMBERS, "metrics", "test-squares", [1.0], "its test-squares cannot be"),
        (NUMBERS, "metrics", "test-squares", [1.0, np.nan], "its test-squares cannot be"),
        (NUMBERS, "metrics", "test-squares", [1.0, -1.0], "its sums of errors cannot be"),
    ],
)
def test_sums_that_cannot_be_are_refused(targets, record, key, value, reason):
    with pytest.raises(RunError, match=reason):
        evaluated(targets, lambda content: content[record].update({key: value}))


def test_a_site_that_only_tests_has_the_baseline_of_all_training_rows():
    columns = write_table(NUMBERS, only_tests=0)
    told = summary(run("run", NUMBERS, "strategy=fedavg", base=TABLE))
    price, is_trained = columns["price"], columns["split"] == "train"
    errors = [
        values[columns["site"] == 0] - values[is_trained].mean()
        for values in (price, columns["dose"])
    ]
    expected = np.sqrt(np.square(errors).mean(axis=1)).mean()
    assert told["client_baseline_rmse"][0] == pytest.approx(expected, rel=1e-5)
