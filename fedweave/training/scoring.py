"""Holds the constants of the calibration's sums."""

from fedweave.training.tasks.classes import CERTAIN as CERTAIN
from fedweave.training.tasks.classes import CONFIDENCE_BINS as CONFIDENCE_BINS


def calibration_error(overconfidence: list[int], examples: int) -> float:
    return sum(map(abs, overconfidence)) / (CERTAIN * examples) if examples else float("nan")
