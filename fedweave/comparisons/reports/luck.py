"""Estimates how far the luck of the test examples moves a score, which no seed averages out."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean

from fedweave.core.intervals import CONFIDENCE, wilson_interval

UNKNOWN_SHARE = 0.1  # of positives, on devices, which do not tell it

Variance = Callable[[float], float]
"""The variance of a score over test sets, given the score."""


def variance_of(
    score: str, examples: float, shares: Callable[[], Sequence[float]] = tuple
) -> Variance | None:
    """Model a score on so many independent examples, if there is a model of it.

    `shares` says how common each label is, which an AUROC's variance depends on.
    """

    def accuracy(value: float) -> float:  # Agresti and Caffo
        share = (value * examples + 1) / (examples + 2)
        return share * (1 - share) / (examples + 2)

    def auroc(value: float) -> float:  # as if all labels were lucky together, which is the worst
        known = [share for share in shares() if 0 < share < 1] or [UNKNOWN_SHARE]
        errors = (_auroc_error(value, share * examples, (1 - share) * examples) for share in known)
        return fmean(errors) ** 2

    models: dict[str, Variance] = {
        "accuracy": accuracy,
        "auroc": auroc,
        # These two hold for normal residuals.
        "rmse": lambda value: value**2 / (2 * examples),
        "mae": lambda value: value**2 * (math.pi / 2 - 1) / examples,
    }
    return models.get(score) if examples else None


def interval_of(score: str, value: float, examples: float, luck: Variance) -> tuple[float, float]:
    if score == "accuracy":
        return wilson_interval(value, examples)
    reach = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(luck(value))
    return max(0, value - reach), min(1 if score == "auroc" else math.inf, value + reach)


def _auroc_error(area: float, positives: float, negatives: float) -> float:
    """Return Hanley and McNeil's standard error. A perfect score counts as a nearly perfect."""
    positives, negatives = max(1, positives), max(1, negatives)
    fewer = min(positives, negatives)
    area = min(max(area, 1 - area), (fewer + 1) / (fewer + 2))
    of_positives, of_negatives = area / (2 - area) - area**2, 2 * area**2 / (1 + area) - area**2
    total = area * (1 - area) + (positives - 1) * of_positives + (negatives - 1) * of_negatives
    return math.sqrt(total / (positives * negatives))
