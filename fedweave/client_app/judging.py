"""Judges by two models' answers whether the new one is clearly worse than the one in service.

No test of significance can show that on a few images. So a site that has few is held to a margin,
and to what its other images say.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

import numpy as np

from fedweave.datasets.holdout import Mask
from fedweave.store.service import Verdict

MARGIN = 0.05  # of accuracy, on the images that neither model has trained on
WIDE_MARGIN = 0.1  # where a comparison is less fair; it also takes two images
SIGNIFICANT = 2.33  # McNemar's statistic, one-sided at 1%
ENOUGH_IMAGES = 20  # that neither has trained on
FEWEST_IMAGES = 3  # that the new one has not trained on


@dataclass(frozen=True)
class Answers:
    """Says for each of a site's training and validation images how it stands to one model."""

    is_right: Mask
    is_unseen: Mask  # the model has not trained on it
    is_known: Mask  # the model has its class


def judge(new: Answers, old: Answers) -> tuple[Verdict, str]:
    """Return the verdict, and the figures behind it as a sentence."""
    fair = new.is_unseen & old.is_unseen
    lost = np.count_nonzero(fair & old.is_right & ~new.is_right)
    gained = np.count_nonzero(fair & new.is_right & ~old.is_right)
    figures = _figures(new, old, fair, fair, "validation images that neither has trained on")
    if lost - gained > min(MARGIN * fair.sum(), SIGNIFICANT * sqrt(lost + gained)):
        return "worse", figures
    for of_new, of_old, images in _further_comparisons(new, old, fair):
        if not (fewer := min(of_new.sum(), of_old.sum())):
            continue
        drop = old.is_right[of_old].mean() - new.is_right[of_new].mean()
        if round(drop, 9) > WIDE_MARGIN and round(drop * fewer, 9) >= 2:
            return "worse", _figures(new, old, of_new, of_old, images)
    if (unseen := new.is_unseen.sum()) < FEWEST_IMAGES:
        return "unjudged", f"It takes {FEWEST_IMAGES} validation images, and the run has {unseen}."
    everything = np.ones_like(fair)
    return "promoted", figures if fair.any() else _figures(new, old, everything, everything)


def _further_comparisons(
    new: Answers, old: Answers, fair: Mask
) -> Iterator[tuple[Mask, Mask, str]]:
    """Yield the images to score each model on, and what to call them."""
    # What it gains on a new class must not hide a loss on the others.
    common = new.is_known & old.is_known
    yield fair & common, fair & common, "validation images of the classes that both have"
    if np.sum(fair & common) < ENOUGH_IMAGES:
        of_new, of_old = new.is_unseen & common, old.is_unseen & common
        if of_old.sum() < of_new.sum() / 2:
            yield of_new, of_new, "validation images"
        yield of_new, of_old, "images that each has not trained on"
        yield common, common, "training and validation images"


def _figures(
    new: Answers,
    old: Answers,
    of_new: Mask,
    of_old: Mask,
    images: str = "training and validation images",
) -> str:
    return (
        f"Of the {images}, it gets {new.is_right[of_new].sum()} of {of_new.sum()} right, and the "
        f"model before it {old.is_right[of_old].sum()} of {of_old.sum()}."
    )
