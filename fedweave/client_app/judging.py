"""Judges by two models' answers whether the new one is clearly worse than the one in service.

No test of significance can show that on a few examples. So a site that has few is held to a margin,
and to what its other examples say.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

import numpy as np

from fedweave.datasets.holdout import Mask
from fedweave.store.service import Verdict

MARGIN = 0.05  # of accuracy or AUROC, or as a share of RMSE, on what neither has trained on
WIDE_MARGIN = 0.1  # where a comparison is less fair; it also takes two examples
SIGNIFICANT = 2.33  # McNemar's statistic, one-sided at 1%
ENOUGH_EXAMPLES = 20  # that neither has trained on
FEWEST_EXAMPLES = 3  # that the new one has not trained on


@dataclass(frozen=True)
class Answers:
    """Says for each of a site's training and validation examples how it stands to one model."""

    is_right: Mask
    is_unseen: Mask  # the model has not trained on it
    is_known: Mask  # the model has its class


def judge(new: Answers, old: Answers, noun: str = "examples") -> tuple[Verdict, str]:
    """Return the verdict, and the figures behind it as a sentence."""
    fair = new.is_unseen & old.is_unseen
    lost = np.count_nonzero(fair & old.is_right & ~new.is_right)
    gained = np.count_nonzero(fair & new.is_right & ~old.is_right)
    figures = _figures(new, old, fair, fair, f"validation {noun} that neither has trained on")
    if lost - gained > min(MARGIN * fair.sum(), SIGNIFICANT * sqrt(lost + gained)):
        return "worse", figures
    for of_new, of_old, examples in _further_comparisons(new, old, fair, noun):
        if not (fewer := min(of_new.sum(), of_old.sum())):
            continue
        drop = old.is_right[of_old].mean() - new.is_right[of_new].mean()
        if round(drop, 9) > WIDE_MARGIN and round(drop * fewer, 9) >= 2:
            return "worse", _figures(new, old, of_new, of_old, examples)
    if reason := too_few(new.is_unseen, noun):
        return "unjudged", reason
    everything, examples = np.ones_like(fair), f"training and validation {noun}"
    return "promoted", figures if fair.any() else _figures(
        new, old, everything, everything, examples
    )


def too_few(is_unseen: Mask, noun: str) -> str | None:
    """Say so, if the new model has too few validation examples to be judged by."""
    if (count := is_unseen.sum()) >= FEWEST_EXAMPLES:
        return None
    return f"It takes {FEWEST_EXAMPLES} validation {noun}, and the run has {count}."


def _further_comparisons(
    new: Answers, old: Answers, fair: Mask, noun: str
) -> Iterator[tuple[Mask, Mask, str]]:
    """Yield the examples to score each model on, and what to call them."""
    # What it gains on a new class must not hide a loss on the others.
    common = new.is_known & old.is_known
    yield fair & common, fair & common, f"validation {noun} of the classes that both have"
    if np.sum(fair & common) < ENOUGH_EXAMPLES:
        of_new, of_old = new.is_unseen & common, old.is_unseen & common
        if of_old.sum() < of_new.sum() / 2:
            yield of_new, of_new, f"validation {noun}"
        yield of_new, of_old, f"{noun} that each has not trained on"
        yield common, common, f"training and validation {noun}"


def _figures(new: Answers, old: Answers, of_new: Mask, of_old: Mask, examples: str) -> str:
    return (
        f"Of the {examples}, it gets {new.is_right[of_new].sum()} of {of_new.sum()} right, and the "
        f"model before it {old.is_right[of_old].sum()} of {of_old.sum()}."
    )
