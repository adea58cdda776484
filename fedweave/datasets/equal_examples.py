"""Identifies rows and windows by their raw values, and tells copies from examples that are alike.

Two people with the same few answers are no leak. Two rows that agree in many measurements are.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.identities import Keys, anonymous, key_of, shuffled
from fedweave.datasets.images import Identities, Labels
from fedweave.datasets.tables.table import Column, column_key

Mask = NDArray[np.bool_]

BEYOND_CHANCE = 5  # times as many equal rows as chance explains
MOST_COPIES = 10  # of the average row; with more, the columns allow only a few different rows
MOST_SHARING = 3  # an example that more subjects have is a common state, such as a sensor at rest


def name_keys(names: Iterable[str]) -> Keys:
    """Digest each name, or give 0 for an empty one."""
    texts = (name.encode(errors="backslashreplace") for name in names)
    return np.fromiter((key_of(text) if text else 0 for text in texts), np.uint64)


def cell_keys(name: str, column: Column) -> Keys:
    """Digest each cell with the name of its column. A missing one is 0, as an absent one is."""
    if column.is_categorical:
        cells = np.append(name_keys(column.names), np.uint64(0))[column.values]
    else:
        cells = (column.values.astype(np.float64) + 0.0).view(np.uint64)  # −0 is 0
    salt = key_of(column_key(name).encode(errors="backslashreplace"))
    return np.where(column.is_missing, np.uint64(0), shuffled(shuffled(cells, 1), salt))


def target_keys(values: NDArray[Any], names: Sequence[str]) -> Keys:
    if values.ndim == 1:
        return np.take(name_keys(names), values)
    columns = zip(names, values.T, strict=True)
    return _total((cell_keys(name, Column("number", each)) for name, each in columns), len(values))


def row_keys(columns: Mapping[str, Column], targets: Keys) -> tuple[Keys, Mask]:
    """Digest each row's features, and tell whether rows that share a digest are copies."""
    keys = _total((cell_keys(*each) for each in columns.items()), len(targets))
    if len(np.unique(keys)) == len(keys):
        return keys, np.ones(len(keys), bool)
    whole, first, counts = np.unique(keys + targets, return_index=True, return_counts=True)
    if counts.mean() > MOST_COPIES:
        return keys, np.zeros(len(keys), bool)
    cells = (cell_keys(name, column.take(first)) for name, column in columns.items())
    by_chance = _repeats_by_chance(whole, [*cells, targets[first]])
    return keys, np.full(len(keys), np.count_nonzero(counts > 1) > BEYOND_CHANCE * by_chance)


def window_keys(signals: NDArray[Any]) -> tuple[Keys, Mask]:
    """Digest each window, whatever the width of its floats. Equal ones are copies, unless flat."""
    keys, is_flat = np.empty(len(signals), np.uint64), np.empty(len(signals), bool)
    for row, window in enumerate(signals):
        values = np.nan_to_num(window.astype(np.float64) + 0.0, copy=False)
        keys[row] = key_of(values.tobytes())
        is_flat[row] = values.shape[1] > 1 and (values == values[:, :1]).all()
    return keys, ~is_flat


def identify_equal(
    keys: Keys, are_copies: Mask, targets: Keys, subjects: Keys, places: Labels
) -> Identities:
    """Return the examples' identities, without their groups.

    Examples that are equal and no copies are told apart by counting them off, by their `places`.
    """
    identities, alike = anonymous(len(keys)), shuffled(keys + targets, 2) + subjects
    order = np.lexsort((places, alike))
    turn = np.empty(len(keys), np.uint64)
    turn[order] = np.arange(len(keys)) - np.searchsorted(alike[order], alike[order])
    identities["content"] = shuffled(shuffled(alike, 3) + turn, 4)
    is_copy = are_copies & (_subjects_sharing(keys, subjects) <= MOST_SHARING)
    identities["pixels"] = np.where(is_copy, keys, identities["content"])
    identities["subject"] = subjects
    return identities


def _total(parts: Iterable[Keys], count: int) -> Keys:
    """Add digests up, so that the order of the columns changes nothing."""
    return sum(parts, np.zeros(count, np.uint64))


def _repeats_by_chance(rows: Keys, columns: list[Keys]) -> float:
    """Estimate how many of these distinct rows chance would repeat.

    Independent columns give one estimate. Where columns depend on each other, chance still makes
    rows that differ in one cell whenever it makes equal ones, and those give another.
    """
    odds, from_neighbours = np.full(len(rows), float(len(rows))), 0.0
    for cells in columns:
        _, value, counts = np.unique(cells, return_inverse=True, return_counts=True)
        odds *= (shares := counts / len(rows))[value]
        if len(counts) > 1:
            alike, agreeing = np.unique(rows - cells, return_counts=True)[1], shares @ shares
            odds_of_each = (alike - 1) / 2 * agreeing / (1 - agreeing)
            from_neighbours = max(from_neighbours, float(alike @ odds_of_each.clip(max=0.5)))
    return max(float(-np.expm1(-odds).sum()) / 2, from_neighbours)


def _subjects_sharing(keys: Keys, subjects: Keys) -> Labels:
    """Count, for each example, the subjects that have one equal to it."""
    same = np.unique(keys, return_inverse=True)[1]
    first = np.unique(shuffled(keys, 5) + subjects, return_index=True)[1]
    return np.bincount(same[first])[same]
