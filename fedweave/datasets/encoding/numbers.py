"""Finds the centre and the deviation of numbers from sums over the sites.

A *series* is a numeric column, a channel or a target. A histogram of its powers of two shows where
its values lie, whatever their unit. Sums of integers then give their exact mean and variance.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.encoding.encoding import Scale

Counts = NDArray[np.float64]
Window = tuple[int, int]
"""The first and the last bin of the values that a scale is taken from."""

REACH = 100  # the bins stand for 0 and for ±2^−100 to ±2^100; the outermost hold all that is larger
ZERO = 2 * REACH + 1
BINS = 2 * ZERO + 1
_POWERS = np.ldexp(1.0, np.arange(-REACH, REACH + 1))
MIDDLES = np.concatenate([-_POWERS[::-1], [0.0], _POWERS])

# A value in either 1% is an outlier if it lies beyond both so many bins and widths of the rest.
TAIL, MARGIN, WIDTHS = 0.01, 2, 3
FEWEST_VALUES = 5  # the mean of fewer would give them away
LIMB, BITS = 16, 48  # a value is rounded to three limbs
MOMENTS = 9  # the count, the sum of each limb, and the five sums of their products

# In deviations of the noise. Usual sizes need less evidence, since they are far fewer.
SURE, SURE_IF_USUAL, LIKELY = 4.5, 3.3, 1.5
IS_USUAL = (MIDDLES == 0) | ((MIDDLES >= 0.5) & (MIDDLES <= 1024))
WITHIN_BIN = 0.3  # the deviation that is assumed in a bin, as a share of its middle


def bins_of(values: NDArray[Any]) -> NDArray[np.int64]:
    """Return the bin of each value's nearest power of two, or `BINS` if it is missing."""
    sizes = np.abs(values).clip(max=_POWERS[-1]) * math.sqrt(2)
    steps = (np.frexp(sizes)[1].astype(np.int64) + REACH).clip(min=0) * (sizes > 0)
    return np.where(np.isnan(values), BINS, ZERO + np.where(values < 0, -steps, steps))


def histogram(values: NDArray[Any], weights: NDArray[Any] | None = None) -> Counts:
    """Count rows × series values by series and bin, and last the missing ones."""
    series = values.shape[1]
    cells = bins_of(values) + np.arange(series) * (BINS + 1)
    each = None if weights is None else weights.repeat(series)
    counts = np.bincount(cells.ravel(), each, minlength=series * (BINS + 1))
    return counts.reshape(series, BINS + 1).astype(np.float64)


def window_of(counts: Counts) -> Window | None:
    """Choose the bins that hold all but the outliers, or none if they hold too few values."""
    counts = np.pad(counts[1 : BINS - 1], 1)
    if (total := counts.sum()) < FEWEST_VALUES:
        return None
    # Of those that are not 0, or a rare flag would be taken for outliers.
    tail = max(TAIL * (total - counts[ZERO]), total >= 2 * FEWEST_VALUES)
    low, high = np.searchsorted(counts.cumsum(), [np.floor(tail) + 1, total - np.floor(tail)])
    bins, reach = np.flatnonzero(counts), WIDTHS * (MIDDLES[high] - MIDDLES[low])
    is_near = (MIDDLES[low] - reach <= MIDDLES[bins]) & (MIDDLES[bins] <= MIDDLES[high] + reach)
    bins = bins[is_near | ((low - MARGIN <= bins) & (bins <= high + MARGIN))]
    return int(bins[0]), int(bins[-1])


def moments(values: NDArray[Any], windows: list[Window | None]) -> NDArray[np.int64]:
    """Sum the values within each series' window, and their squares, exactly."""
    first, last = np.array([each or (1, 0) for each in windows]).T
    steps = np.array([_step(each or (ZERO, ZERO)) for each in windows])
    bins = bins_of(values)
    is_inside = (first <= bins) & (bins <= last)
    rounded = np.rint(np.where(is_inside, values, 0) / steps).astype(np.int64)
    whole = (rounded + 2 ** (BITS - 1)) * is_inside
    a, b, c = (whole >> shift & 2**LIMB - 1 for shift in range(0, BITS, LIMB))
    terms = is_inside, a, b, c, a * a, 2 * a * b, 2 * a * c + b * b, 2 * b * c, c * c
    return np.stack([term.sum(axis=0) for term in terms], axis=1)


def exact_scale(sums: list[int], window: Window) -> Scale | None:
    """Return the mean and the deviation of the values whose `moments` these are."""
    if (count := sums[0]) < FEWEST_VALUES:
        return None
    total, squares = (
        sum(limb << LIMB * place for place, limb in enumerate(limbs))
        for limbs in (sums[1:4], sums[4:])
    )
    mean, step = Fraction(total, count), _step(window)
    variance = max(Fraction(squares, count) - mean**2, Fraction(0))
    return _scale(float(mean - 2 ** (BITS - 1)) * step, math.sqrt(variance) * step)


def noisy_scale(counts: Counts, noise: float, origin: float) -> tuple[Scale, float] | None:
    """Estimate a scale from a noised histogram of values less `origin`, if any bin stands out.

    Also return how many values lie too close together for it to resolve, or else 0.
    """
    is_kept = counts > noise * np.where(IS_USUAL, SURE_IF_USUAL, SURE)
    if not is_kept.any():
        return None
    is_near = (np.convolve(is_kept, [1, 1, 1], "same") > 0) | (MIDDLES == 0)
    weights = np.where(is_near & (counts > LIKELY * noise), counts, 0)
    mean = float(np.average(MIDDLES, weights=weights))
    squares = (MIDDLES - mean) ** 2 + (WITHIN_BIN * MIDDLES) ** 2
    deviation = math.sqrt(np.average(squares, weights=weights))
    return _scale(origin + mean, deviation), float(weights.sum()) * (deviation < abs(mean) / 2)


def _step(window: Window) -> float:
    """Return the power of two that a window's values are rounded to."""
    largest = max(*np.abs(MIDDLES[list(window)]), _POWERS[0])
    return float(largest) * 2.0 ** (2 - BITS)


def _scale(centre: float, deviation: float) -> Scale:
    """Give a constant its own size as its deviation, so that another value stays small."""
    return Scale(centre=centre, deviation=deviation or abs(centre) or 1.0)
