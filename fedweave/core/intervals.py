"""Says how far the luck of the test subjects may have moved an accuracy."""

import math
from collections.abc import Sequence
from statistics import NormalDist

CONFIDENCE = 0.95


def effective_size(subject_sizes: Sequence[int]) -> float:
    """Return how many independent images these subjects are worth, given the images of each.

    It is Kish's size where a subject's images are all right or all wrong, which is the worst case.
    """
    squares = sum(size * size for size in subject_sizes)
    return sum(subject_sizes) ** 2 / squares if squares else 0


def wilson_interval(share: float, images: float) -> tuple[float, float]:
    weight = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / images
    centre, reach = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    return max(0, (centre - reach) / (1 + weight)), min(1, (centre + reach) / (1 + weight))


def describe_size(subject_sizes: Sequence[int], noun: str, are_named: bool) -> str:
    """Word the size of a test set, whose examples `noun` names in the plural.

    Unless subjects `are_named`, the sizes are of copies, or of windows that overlap.
    """
    examples, subjects = sum(subject_sizes), len(subject_sizes)
    size = f"{examples} test {noun if examples > 1 else noun.removesuffix('s')}"
    if subjects >= examples:
        return size
    plural = "s" * (subjects > 1)
    groups = f"in {subjects} group{plural} of copies or overlaps"
    return f"{size} of {subjects} subject{plural}" if are_named else f"{size} {groups}"


def describe_luck(accuracy: float, subject_sizes: Sequence[int], noun: str, are_named: bool) -> str:
    """Word the size of a test set, and the interval that it leaves for the accuracy."""
    size = describe_size(subject_sizes, noun, are_named)
    low, high = wilson_interval(accuracy, effective_size(subject_sizes))
    return f"{size}, so its {CONFIDENCE:.0%} interval is {100 * low:.1f}–{high:.1%}"
