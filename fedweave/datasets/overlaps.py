"""Finds windows that were cut from one recording and overlap, so that they stay in one split."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from fedweave.datasets.identities import Keys, shuffled
from fedweave.datasets.images import Labels, Rows

SHORTEST_OVERLAP = 8  # steps
BLOCK_VALUES = 2**20
FEWEST_STRETCHES = 10  # of a site's windows, or one long recording would leave nothing to test on


def overlapping(signals: NDArray[Any]) -> Rows:
    """Return 2 × pairs of rows: each window that continues another, below the nearest such one."""
    count, _, length = signals.shape
    if length <= SHORTEST_OVERLAP:
        return np.empty((2, 0), np.int64)
    heads = _run_keys(signals[..., :SHORTEST_OVERLAP])[:, 0]
    heads, begun = np.unique(heads, return_index=True)
    before, lag = np.zeros(count, np.int64), np.full(count, length)
    step = max(1, BLOCK_VALUES // signals[0].size)
    for start in range(0, count, step):
        runs = _run_keys(signals[start : start + step])
        found = np.searchsorted(heads, runs) % len(heads)
        is_head = heads[found] == runs
        is_head[:, 1:] &= runs[:, 1:] != runs[:, :-1]  # a flat stretch could be anywhere
        is_head[:, :-1] &= runs[:, :-1] != runs[:, 1:]
        for offset in np.flatnonzero(is_head[:, 1:].any(axis=0)) + 1:
            first = np.flatnonzero(is_head[:, offset])
            first, second = start + first, begun[found[first, offset]]
            tail, head = signals[first, :, offset:], signals[second, :, :-offset]
            is_same = ((tail == head) | (np.isnan(tail) & np.isnan(head))).all(axis=(1, 2))
            is_nearer = is_same & (offset < lag[second]) & (first != second)
            before[second[is_nearer]], lag[second[is_nearer]] = first[is_nearer], offset
    continuing = np.flatnonzero(lag < length)
    return np.stack([before[continuing], continuing])


def in_stretches(pairs: Rows, keys: Keys, sites: Labels) -> Rows:
    """Drop a few of the pairs, so that no chain holds more than a tenth of its site's windows."""
    _, site, sizes = np.unique(sites, return_inverse=True, return_counts=True)
    largest = np.maximum(sizes[site] // FEWEST_STRETCHES, 2).tolist()
    joined, kept = DisjointSet(np.unique(pairs).tolist()), []
    for first, second in pairs[:, np.argsort(keys[pairs[1]], kind="stable")].T.tolist():
        if joined.subset_size(first) + joined.subset_size(second) <= largest[second]:
            joined.merge(first, second)
            kept.append((first, second))
    return np.array(kept, np.int64).reshape(-1, 2).T


def _run_keys(signals: NDArray[Any]) -> Keys:
    """Digest the shortest overlap that begins at each step of each window."""
    bits = shuffled(np.nan_to_num(signals.astype(np.float64) + 0.0).view(np.uint64), 1)
    steps = np.einsum("wcs,c->ws", bits, _weights(signals.shape[1]))
    runs = sliding_window_view(shuffled(steps, 2), SHORTEST_OVERLAP, axis=1)
    return np.asarray(runs @ _weights(SHORTEST_OVERLAP))


def _weights(count: int) -> Keys:
    return shuffled(np.arange(count, dtype=np.uint64), 3) | np.uint64(1)
