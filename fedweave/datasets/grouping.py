"""Groups the examples that must stay in one split: a subject's, copies and near-copies."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedweave.datasets.identities import Keys
from fedweave.datasets.images import Identities, Labels, Pixels, Rows
from fedweave.datasets.near_copies import near_copies, thumbnail

Reader = Callable[[Rows], Iterable[Pixels]]

# The search for near-copies goes on only while it finds some. These say, for all classes together,
# how many pairs may be candidates and how many are checked in vain.
CANDIDATES, PATIENCE = 40_000, 5_000
FEWEST_CANDIDATES, MOST_CANDIDATES = 3, 12  # for each image
LARGEST_SEARCH = 8192  # a larger class is searched in parts
LARGEST_CHAIN = 50  # of near-copies, or a tenth of the class


class Grouping(NamedTuple):
    groups: Keys  # each example's
    bridges: list[tuple[int, int]]  # copies that join different subjects


def find_groups(identities: Identities, labels: Labels, read: Reader) -> Grouping:
    """Join the examples that share a subject or are copies or near-copies, and name each group.

    Where the data says that two images are of different subjects, only a close copy overrules it.
    """
    joined, bridges = DisjointSet(range(len(identities))), []
    is_named = (identities["subject"] != 0).tolist()  # of a group, at its root

    def join(first: int, second: int, is_close: bool) -> None:
        named = is_named[joined[first]], is_named[joined[second]]
        if (is_close or not all(named)) and joined.merge(first, second):
            is_named[joined[first]] = any(named)
            if all(named):
                bridges.append((first, second))

    for first_row, second_row in _pairs_sharing(identities["subject"]).T.tolist():
        joined.merge(first_row, second_row)
    for key in ("content", "pixels"):
        for first_row, second_row in _pairs_sharing(identities[key]).T.tolist():
            join(first_row, second_row, is_close=True)
    _, different = np.unique(identities["pixels"], return_index=True)
    different = different[np.argsort(labels[different], kind="stable")]
    for rows in np.split(different, np.flatnonzero(np.diff(labels[different])) + 1):
        # Simple shapes, such as digits, are each like the next, and must not all end in one group.
        largest = max(min(len(rows) // 2, LARGEST_CHAIN), len(rows) // 10)
        for first_row, second_row, is_close in _near_copies(rows, read, len(labels)):
            if joined.subset_size(first_row) + joined.subset_size(second_row) <= largest:
                join(first_row, second_row, is_close)
    roots = np.array([joined[row] for row in range(len(labels))])
    return Grouping(_name_groups(identities, roots), bridges)


def join_equal(identities: Identities, *others: Rows) -> Keys:
    """Join the examples that share a subject, are equal or are among 2 × pairs of `others`."""
    count = len(identities)
    pairs = np.hstack(
        [*(_pairs_sharing(identities[key]) for key in ("subject", "pixels")), *others]
    )
    links = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return _name_groups(identities, connected_components(links, directed=False)[1])


def _name_groups(identities: Identities, roots: Rows) -> Keys:
    # A subject's name, where there is one, is the same however many examples are added.
    has_subject = identities["subject"] != 0
    names = np.where(has_subject, identities["subject"], identities["content"])
    order = np.lexsort((names, ~has_subject, roots))
    return np.asarray(names[order[np.searchsorted(roots[order], roots)]])


def _pairs_sharing(keys: Keys) -> Rows:
    """Pair each row with the first that has its key, unless that is 0."""
    _, first, same = np.unique(keys, return_index=True, return_inverse=True)
    rows = np.flatnonzero((first[same] != np.arange(len(same))) & (keys != 0))
    return np.stack([first[same[rows]], rows])


def _near_copies(rows: Rows, read: Reader, total: int) -> Iterator[tuple[int, int, bool]]:
    small = np.stack([thumbnail(image) for image in read(rows)])
    parts = [np.arange(len(rows))]
    if len(rows) > LARGEST_SEARCH:
        # By contrast for their brightness, which near-copies have in common.
        contrast = [image.std() / (image.mean() + 1) for image in small[:, ::2, ::2]]
        parts = np.array_split(np.argsort(contrast, kind="stable"), len(rows) // LARGEST_SEARCH + 1)
    candidates = int(np.clip(CANDIDATES // total, FEWEST_CANDIDATES, MOST_CANDIDATES))
    patience = max(PATIENCE * len(parts[0]) // total, 16)
    for part in parts:
        pairs, is_close = near_copies(small[part], candidates, patience)
        yield from zip(*rows[part][pairs].T.tolist(), is_close.tolist(), strict=True)
