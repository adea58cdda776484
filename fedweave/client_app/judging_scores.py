"""Judges a new model by its AUROC or its RMSE, under which no single answer is right or wrong.

The steps are those of `judging`. A jackknife takes the place of McNemar's test.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedweave.client_app.judging import ENOUGH_EXAMPLES, MARGIN, too_few
from fedweave.datasets.holdout import Mask
from fedweave.store.service import Verdict
from fedweave.training.tasks import Task

WIDE_MARGIN = 0.2  # on a few examples, both metrics swing further than accuracy does
GROUPS = 20  # that the jackknife leaves out in turn
SIGNIFICANT = 2.54  # Student's t with 19 degrees of freedom, one-sided at 1%
EXACT = 1e-3  # in the targets' deviations; errors below this are not told apart


@dataclass(frozen=True)
class Outputs:
    """Holds a model's outputs for a site's training and validation examples."""

    values: Tensor  # in the new model's order and scales
    is_unseen: Mask  # the model has not trained on it


def judge_scores(
    task: Task, targets: Tensor, new: Outputs, old: Outputs, noun: str
) -> tuple[Verdict, str]:
    """Return the verdict, and the figures behind it as a sentence."""
    metric, fair = task.metric, new.is_unseen & old.is_unseen

    def chosen(model: Outputs, rows: Mask) -> tuple[Tensor, Tensor]:
        mask = torch.from_numpy(rows)
        return model.values[mask], targets[mask]

    def drop(of_new: Mask, of_old: Mask) -> float:
        """Return the AUROC that is lost or the share by which the RMSE grows, or NaN for none."""
        if not (of_new.any() and of_old.any()):
            return math.nan
        pairs = chosen(new, of_new), chosen(old, of_old)
        if metric.unit != "target":
            return -metric.gain(*(task.score(*each) for each in pairs))
        # In deviations, so that a target in millions does not drown the others.
        ours, theirs = (
            max(float((a - b).double().square().mean().sqrt()), EXACT) for a, b in pairs
        )
        return ours / theirs - 1

    def figures(of_new: Mask, of_old: Mask, examples: str) -> str:
        ours, theirs = (
            f"{metric.show(task.score(*chosen(each, rows)))} on {rows.sum()}"
            for each, rows in ((new, of_new), (old, of_old))
        )
        return f"Of the {examples}, its {metric.label} is {ours}, and was {theirs} before."

    if not torch.isfinite(new.values).all():
        return "worse", "It gives scores that are not finite."
    if not torch.isfinite(old.values).all():
        return "promoted", "The model before it gives scores that are not finite."
    comparisons = [(fair, fair, f"validation {noun} that neither has trained on")]
    if fair.sum() >= ENOUGH_EXAMPLES and not math.isnan(lost := drop(fair, fair)):
        error = _standard_error(lambda rows: drop(rows, rows), fair)
        is_worse = lost > MARGIN or lost > SIGNIFICANT * error
        return "worse" if is_worse else "promoted", figures(*comparisons[0])
    everything = np.ones_like(fair)
    # The old model has an edge on what it has learnt, so those examples are the last resort.
    if old.is_unseen.sum() < new.is_unseen.sum() / 2:
        comparisons.append((new.is_unseen, new.is_unseen, f"validation {noun}"))
    elif fair.sum() < new.is_unseen.sum() / 2:
        comparisons.append((new.is_unseen, old.is_unseen, f"{noun} that each has not trained on"))
    comparisons.append((everything, everything, f"training and validation {noun}"))
    known = [(lost, each) for each in comparisons if not math.isnan(lost := drop(*each[:2]))]
    for lost, comparison in known:
        if lost > WIDE_MARGIN:
            return "worse", figures(*comparison)
    if reason := too_few(new.is_unseen, noun):
        return "unjudged", reason
    if not known:
        return "unjudged", f"No label has both values here, so there is no {metric.label}."
    return "promoted", figures(*known[0][1])


def _standard_error(statistic: Callable[[Mask], float], rows: Mask) -> float:
    """Estimate it by leaving out each group of the rows. It is NaN if one cannot be left out."""
    group = (rows.cumsum() - 1) % GROUPS
    partial = [statistic(rows & (group != each)) for each in range(GROUPS)]
    return math.sqrt((GROUPS - 1) * np.var(partial))
