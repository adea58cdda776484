"""Means over seeds, their 95% intervals, and tests of their differences."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from fedweave.core.intervals import CONFIDENCE

NEARLY_NORMAL = 1e9  # degrees of freedom

Spread = Literal["std", "interval"]


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half the interval; one value gives none

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin

    @property
    def band(self) -> tuple[float, float]:
        return self.mean - (self.margin or 0), self.mean + (self.margin or 0)


@dataclass(frozen=True)
class Difference(Estimate):
    """An estimate of a difference, with the two-sided test that goes with its interval."""

    p: float | None


class Ratio(NamedTuple):
    mean: float  # geometric
    low: float | None  # of its interval; one value gives none
    high: float | None

    def __str__(self) -> str:
        mean, low, high = (never_zero(each or 0, 1 if self.mean >= 1 else 2) for each in self)
        return mean if self.low is None else f"{mean} ({low}–{high})"


def never_zero(value: float, decimals: int) -> str:
    """Format a number, with two significant digits if it is too small for the decimals."""
    return f"{value:#.2g}" if 0 < value < 10**-decimals else f"{value:.{decimals}f}"


def estimate(values: Sequence[float]) -> Estimate | None:
    """Return the mean, with Student's t interval."""
    if len(values) < 2:
        return Estimate(values[0], None) if values else None
    error = np.std(values, ddof=1) / math.sqrt(len(values))
    return Estimate(
        float(np.mean(values)), float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * error)
    )


def summarize(values: Sequence[float], spread: Spread) -> Estimate | None:
    """Return the mean, with the spread that a report shows after ±."""
    if len(set(values)) == 1:  # a mean of equal values may be rounded
        return Estimate(values[0], 0.0 if len(values) > 1 else None)
    if spread == "std" and values:
        return Estimate(float(np.mean(values)), deviation(values))
    return estimate(values)


def paired_difference(ours: Mapping[int, float], theirs: Mapping[int, float]) -> Difference | None:
    """Compare two results by seed, with Student's paired test."""
    gaps = _gaps(ours, theirs)
    if not (found := estimate(gaps)):
        return None
    return Difference(found.mean, found.margin, p_value(gaps) if len(gaps) > 1 else None)


def paired_ratio(pairs: Sequence[tuple[float, float]]) -> Ratio:
    """Average the ratios of one or more positive pairs, with the t interval of their logarithms."""
    found = estimate([math.log(above / below) for above, below in pairs])
    assert found
    if found.margin is None:
        return Ratio(math.exp(found.mean), None, None)
    return Ratio(*(math.exp(found.mean + side * found.margin) for side in (0, -1, 1)))


def _gaps(ours: Mapping[int, float], theirs: Mapping[int, float]) -> list[float]:
    """Subtract within each seed, which takes out what the seed's partition does to both."""
    return [ours[seed] - theirs[seed] for seed in ours if seed in theirs]


def deviation(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def p_value(differences: Sequence[float]) -> float:
    """Test whether two or more differences have a mean of zero, by Student's two-sided test."""
    mean, count = abs(np.mean(differences)), len(differences)
    if not (error := np.std(differences, ddof=1) / math.sqrt(count)):
        return 0.0 if mean else 1.0
    return float(2 * stdtr(count - 1, -mean / error))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values so that the chance of any false finding stays within the level."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return list(map(float, adjusted))


def difference_with_luck(
    ours: Mapping[int, float], theirs: Mapping[int, float], luck: Callable[[float], float]
) -> Difference | None:
    """Compare two scores by seed, which all come from the same test examples.

    More seeds do not average out the luck of those examples. So each score's variance under `luck`
    is added to that of the seeds' mean, with Satterthwaite's degrees of freedom. It takes the two
    as unpaired, since no client tells how it did on single examples.
    """
    seeds = [seed for seed in ours if seed in theirs]
    if not seeds:
        return None
    means = np.array([[each[seed] for seed in seeds] for each in (ours, theirs)]).mean(axis=1)
    of_seeds = (deviation(_gaps(ours, theirs)) or 0) ** 2 / len(seeds)
    if not (variance := sum(map(luck, means)) + of_seeds):
        return Difference(0.0, 0.0, 1.0)  # two models without any error
    freedom = (len(seeds) - 1) * (variance / of_seeds) ** 2 if of_seeds else math.inf
    freedom, gap, error = min(freedom, NEARLY_NORMAL), means[0] - means[1], math.sqrt(variance)
    margin = stdtrit(freedom, (1 + CONFIDENCE) / 2) * error
    return Difference(float(gap), float(margin), float(2 * stdtr(freedom, -abs(gap) / error)))


def worst_tenth(values: Sequence[float], sign: int = 1) -> float:
    """Average the worst tenth, rounded up to a whole number. Under `sign` −1, high is bad."""
    return float(np.mean(sorted(values, reverse=sign < 0)[: math.ceil(len(values) / 10)]))
