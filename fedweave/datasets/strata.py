"""Sorts examples into classes of like targets, so that any task can be stratified and skewed.

Under regression, a stratum is a range of the first target. Under several labels, it is an
example's rarest label.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.images import ImageSet, Labels, Rows

MOST_RANGES = 10
SMALLEST_RANGE = 50  # examples, or a small test set would be made of one from each range

Data = TypeVar("Data", bound=ImageSet)


def strata_of(targets: NDArray[Any]) -> Labels:
    """Return each example's stratum. A class is its own."""
    if targets.ndim == 1:
        return targets
    return (_rarest_labels if _are_flags(targets) else _ranges)(targets, targets)


def by_strata(data: Data) -> Data:
    """Return the data with its strata for classes. The training examples alone define them."""
    known = data.train.labels
    if known.ndim == 1:
        return data
    if data.task == "labels":
        sort, names = _rarest_labels, (*data.classes, "no label")
    else:
        edges = [known[:, 0].min(), *_edges(known), known[:, 0].max()]
        shown = (f"{float(f'{edge:.4g}'):.12g}" for edge in edges)  # 13940, and not 1.394e+04
        sort, names = _ranges, tuple(map(" to ".join, pairwise(shown)))
    train, test = (
        replace(each, labels=sort(each.labels, known)) for each in (data.train, data.test)
    )
    return replace(
        data, train=train, test=train if data.test is data.train else test, classes=names
    )


def count_holdings(data: ImageSet, parts: list[Rows]) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """Count the training examples of each class, label or range, as names × parts."""
    if data.task == "labels":
        counts = [np.count_nonzero(data.train.labels[rows], axis=0) for rows in parts]
    else:
        data = by_strata(data)
        counts = [np.bincount(data.train.labels[rows], None, len(data.classes)) for rows in parts]
    return data.classes, np.stack(counts, axis=1)


def _are_flags(targets: NDArray[Any]) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


def _rarest_labels(values: NDArray[Any], known: NDArray[Any]) -> Labels:
    """Return each example's rarest label among those `known`, or one past the last for none."""
    is_known = (counts := np.count_nonzero(known, axis=0)) > 0
    order = np.argsort(counts, kind="stable")
    has = ((values > 0) & is_known)[:, order]
    strata = np.where(has.any(axis=1), order[has.argmax(axis=1)], len(order))
    return strata.astype(np.int64)


def _ranges(values: NDArray[Any], known: NDArray[Any]) -> Labels:
    return np.searchsorted(_edges(known), values[:, 0], side="right").astype(np.int64)


def _edges(known: NDArray[Any]) -> NDArray[Any]:
    """Return the values at which a range begins, but for the first. No range is empty."""
    ordered, ranges = np.sort(known[:, 0]), min(len(known) // SMALLEST_RANGE, MOST_RANGES)
    edges = np.unique(ordered[[len(ordered) * at // ranges for at in range(1, ranges)]])
    return np.asarray(edges[edges > ordered[0]])
