import numpy as np
import pytest
import torch

from fedweave.client_app.judging_scores import Outputs, judge_scores
from fedweave.training.tasks import Labels, Regression

PRICES = Regression(1, (5e5,), (1e5,))


def verdict(task, targets, new, old, validated=None):
    is_unseen = np.arange(len(targets)) < (validated or len(targets))
    targets, new, old = (torch.tensor(each).float()[:, None] for each in (targets, new, old))
    return judge_scores(task, targets, Outputs(new, is_unseen), Outputs(old, is_unseen), "rows")


def errors(count, seed):
    drawn = np.random.default_rng(seed).standard_normal(count)
    return drawn / np.sqrt(np.mean(drawn**2))


@pytest.mark.parametrize(
    ("new", "old", "validated", "wanted"),
    [
        (errors(60, 0), errors(60, 0), None, "promoted"),
        (0.5 * errors(60, 0), errors(60, 1), None, "promoted"),
        (1.04 * errors(60, 0), errors(60, 1), None, "promoted"),  # as chance would have it
        (1.06 * errors(60, 0), errors(60, 1), None, "worse"),
        (1.02 * errors(60, 0), errors(60, 0), None, "worse"),  # on every row, so it is no chance
        (1.15 * errors(60, 0), errors(60, 0), 8, "promoted"),
        (np.r_[np.ones(8), np.full(52, 2)], np.ones(60), 8, "worse"),  # on its training rows
        (np.ones(60), np.ones(60), 2, "unjudged"),
        (np.full(60, 1e-5), np.full(60, 1e-7), None, "promoted"),
        (np.full(60, np.nan), np.ones(60), None, "worse"),
    ],
)
def test_a_regression_is_judged_by_its_errors(new, old, validated, wanted):
    assert verdict(PRICES, np.zeros(60), new, old, validated)[0] == wanted


def test_the_reason_is_in_the_targets_unit():
    reason = verdict(PRICES, np.zeros(30), np.full(30, 0.2), np.full(30, -0.1))[1]
    assert "RMSE is 20,000 on 30, and was 10,000 on 30 before" in reason


@pytest.mark.parametrize(("sunk", "wanted"), [(0, "promoted"), (1, "promoted"), (2, "worse")])
def test_labels_are_judged_by_their_ranking(sunk, wanted):
    """Each of 30 positive rows that sinks below all others takes 1/30 off the AUROC."""
    targets = np.arange(60) % 2
    new = np.where(np.arange(60) < 2 * sunk, -targets, targets)
    assert verdict(Labels(1), targets, 100 * new, targets)[0] == wanted


def test_a_site_without_a_positive_row_cannot_judge():
    assert verdict(Labels(1), np.zeros(40), errors(40, 0), errors(40, 1))[0] == "unjudged"
