"""Each task's metrics, pooled from several clients' sums and held to scikit-learn."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from fedweave.core.metrics import METRICS, metric_of, task_in
from fedweave.training.tasks import Classes, Labels, Regression
from fedweave.training.tasks.totals import total_of

CPU = torch.device("cpu")


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def pooled(task, outputs, targets, is_detailed=True, cuts=(0, 1, 40, 300)):
    """Score the examples as five clients would, one of which has none."""
    parts = zip(outputs.tensor_split(cuts), targets.tensor_split(cuts), strict=True)
    sums = [task.sums(task.tally([part], CPU), is_detailed) for part in parts]
    assert [task.fault_in(each) for each in sums] == [None] * len(sums)
    return task.metrics(total_of(task.schema(is_detailed), sums))


def labelled(labels, share=0.3, centre=0.0, spread=1.0, count=2000):
    random = np.random.default_rng(0)
    targets = random.random((count, labels)) < share
    return tensor(centre + spread * (random.normal(size=targets.shape) + targets)), tensor(targets)


@pytest.mark.parametrize("labels", [1, 14, 200])
@pytest.mark.parametrize(
    ("share", "centre", "spread"),
    [(0.3, 0, 1), (0.005, -6, 0.5), (0.3, 0, 60), (0.3, 30, 5), (0.3, 0, 0.05)],
    ids=["usual", "rare", "saturated", "all saturated", "barely trained"],
)
def test_auroc_and_f1_are_scikit_learns(labels, share, centre, spread):
    logits, targets = labelled(labels, share, centre, spread)
    found = pooled(Labels(labels), logits, targets)
    columns = list(zip(targets.T, logits.T, strict=True))[:14]
    exact = [sk.roc_auc_score(*column) for column in columns]
    assert found["label_auroc"][:14] == pytest.approx(exact, abs=0.01 if labels > 14 else 0.002)
    assert found["label_f1"][:14] == pytest.approx([sk.f1_score(y, z > 0) for y, z in columns])
    if labels <= 14:
        assert abs(found["auroc"] - np.mean(exact)) <= found["auroc_margin"] + 1e-12 < 0.01
        assert found["macro_f1"] == pytest.approx(np.mean(found["label_f1"]))


def test_the_margin_bounds_the_error_where_bins_cannot_tell_scores_apart():
    logits, targets = labelled(1, centre=-3, spread=1e-5)
    found = pooled(Labels(1), logits, targets)
    assert 0.1 < abs(found["auroc"] - sk.roc_auc_score(targets, logits)) <= found["auroc_margin"]


def test_a_label_with_one_value_is_left_out():
    logits, targets = labelled(4)
    targets[:, 0], targets[:, 1], logits[:, 0] = 0, 1, -1
    found, exact = (
        pooled(Labels(4), logits, targets),
        sk.roc_auc_score(targets[:, 2:], logits[:, 2:]),
    )
    assert list(map(math.isnan, found["label_auroc"])) == [True, True, False, False]
    assert found["auroc"] == pytest.approx(exact, abs=1e-4)
    assert Labels(4).score(logits, targets) == pytest.approx(exact)
    f1 = sk.f1_score(targets, logits > 0, average="macro", zero_division=np.nan)
    assert found["macro_f1"] == pytest.approx(f1)
    assert math.isnan(Labels(2).score(logits[:, :2], targets[:, :2]))


def test_without_histograms_the_auroc_is_the_mean_of_the_clients_own():
    logits, targets = labelled(3)
    logits = logits.round()  # with ties
    found = pooled(Labels(3), logits, targets, is_detailed=False)
    clients = slice(1, 40), slice(40, 300), slice(300, None)  # one example alone has no AUROC
    own = [sk.roc_auc_score(targets[rows], logits[rows]) for rows in clients]
    assert found.keys() == {"auroc", "within_auroc", "loss"}
    assert found["auroc"] == pytest.approx(np.average(own, weights=[39, 260, 1700]))
    assert found["loss"] == pytest.approx(sk.log_loss(targets.ravel(), logits.sigmoid().ravel()))


def test_two_classes_have_the_auroc_of_the_second():
    logits, targets = labelled(2)
    labels = targets[:, 1].long()
    exact = sk.roc_auc_score(labels, Classes(2).answers(logits)[:, 1])
    assert pooled(Classes(2), logits, labels)["auroc"] == pytest.approx(exact, abs=1e-4)
    assert "auroc" not in pooled(Classes(3), torch.cat([logits, logits[:, :1]], 1), labels)


@pytest.mark.parametrize("scales", [(1e6,), (1e-4,), (1e6, 1e-4, 3.0)])
def test_errors_are_scikit_learns_in_the_targets_own_unit(scales):
    task = Regression(len(scales), tuple(50 * each for each in scales), scales)
    random = np.random.default_rng(0)
    targets = tensor(random.normal(0.2, 1, (500, len(scales))))
    outputs = targets + tensor(random.normal(0.1, 0.5, targets.shape))
    true, predicted = ((each.double().numpy() + 50) * scales for each in (targets, outputs))
    assert task.answers(outputs).numpy() == pytest.approx(predicted, rel=1e-12)
    found = pooled(task, outputs, targets)
    measures = {
        "rmse": sk.root_mean_squared_error,
        "mae": sk.mean_absolute_error,
        "r2": sk.r2_score,
    }
    for name, measure in measures.items():
        assert found[name] == pytest.approx(measure(true, predicted), rel=1e-9)
        if len(scales) > 1:
            each = measure(true, predicted, multioutput="raw_values")
            assert found[f"target_{name}"] == pytest.approx(each, rel=1e-9)
    assert found["loss"] == pytest.approx(float(task.loss(outputs, targets)))


def test_a_target_with_one_value_has_no_r2():
    targets = tensor([[0.3, 1], [0.3, 2], [0.3, 3]])
    found = Regression(2, (0, 0), (1, 1)).measure(targets + 0.5, targets)
    assert math.isnan(found["target_r2"][0])
    assert found["r2"] == pytest.approx(1 - 0.75 / 2)


@pytest.mark.parametrize("task", [Classes(2), Labels(2), Regression(2, (0, 0), (1, 1))])
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_outputs_that_make_no_answer_spoil_only_the_loss(task, broken):
    tally = task.tally([(torch.full((4, 2), broken), task.some_targets(4))], CPU)
    sums = task.sums(tally, is_detailed=True)
    assert math.isnan(sums["loss"])
    assert math.isfinite(task.metrics(task.shared(sums))[task.metric.name])


@pytest.mark.parametrize(
    ("task", "train", "test", "expected"),
    [
        (Classes(3), [2, 1, 1, 2], [1, 1, 1, 2], {"accuracy": 0.75}),  # the first among equals
        (Labels(1), [[1.0], [1.0], [0.0]], [[1.0], [0.0]], {"auroc": 0.5, "macro_f1": 2 / 3}),
        (Regression(1, (7,), (10,)), [[0.0], [2.0]], [[1.0], [5.0]], {"mae": 20, "r2": -1}),
    ],
)
def test_the_baseline_is_the_best_constant_for_the_training_targets(task, train, test, expected):
    found = task.metrics(task.baseline(torch.tensor(train), torch.tensor(test)))
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_the_table_of_metrics_reads_keys_and_writes_values():
    keys = "selected_global_validation_rmse", "validation_balanced_accuracy", "r2_without_copies"
    assert [metric_of(key).name for key in keys] == ["rmse", "balanced_accuracy", "r2"]
    assert metric_of("bytes_up") is task_in({"round": 1, "train_loss": 0.5}) is None
    assert task_in({"accuracy": None, "auroc": 0.5}).task == "classes"
    shown = [METRICS["rmse"].show(each) for each in (1.5e-4, 10.1749, 999.99, 1234567.8)]
    assert shown == ["0.0001500", "10.17", "1,000", "1,234,568"]
    assert METRICS["rmse"].gain(1, over=3) == METRICS["auroc"].gain(3, over=1) == 2
