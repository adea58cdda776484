"""Chooses the examples to test or validate with, by what they are and a whole group at a time."""

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.identities import identities_of, shuffled
from fedweave.datasets.images import Identities, Labels, Rows, Split, TargetValues
from fedweave.datasets.strata import strata_of
from fedweave.store.splits import Use

Mask = NDArray[np.bool_]

GOLDEN_RATIO = (1 + 5**0.5) / 2  # whose multiples fall evenly between whole numbers


class Groups:
    """Numbers the groups in an order that their digests and `salt` decide."""

    def __init__(self, identities: Identities, labels: Labels, places: Labels, salt: int) -> None:
        """Describe examples of the classes `labels`, at the sites or clients `places`."""
        self.of_row = np.unique(shuffled(identities["group"], salt), return_inverse=True)[1]
        self.sizes = np.bincount(self.of_row)
        self._rows = np.lexsort((labels, places, identities["content"], self.of_row))
        self._starts = self.sizes.cumsum() - self.sizes
        # A group of several classes or places is counted with those of one member.
        first = self._rows[self._starts]
        self.labels, self.places = labels[first], places[first]
        self.uses = np.minimum.reduceat(identities["use"][self._rows], self._starts)

    def rows(self, group: int) -> Rows:
        return self._rows[self._starts[group] :][: self.sizes[group]]


def hold_out(
    identities: Identities,
    targets: TargetValues,
    places: Labels,
    share: float,
    use: Use,
    salt: int = 0,
) -> Mask:
    """Set aside `share` of each place's examples for `use`, with its strata in proportion.

    An example that has a use keeps it, unless its group has been trained on. Every class and
    every place keeps something to train on, and a test set has every class that can spare a group.
    """
    if not (share and len(targets)):
        return np.zeros(len(targets), bool)
    labels = strata_of(targets)
    groups = Groups(identities, labels, places, salt)
    is_held = groups.uses == use
    is_free = groups.uses == Use.NEW if use == Use.TESTED else groups.uses > use
    if use == Use.TESTED and share * len(labels) < 1:  # too few to spare any
        return np.asarray(is_held[groups.of_row])
    is_left = ~is_held[groups.of_row]
    class_sizes, place_sizes = np.bincount(labels), np.bincount(places)
    of_class = np.bincount(labels[is_left], minlength=len(class_sizes))
    at_place = np.bincount(places[is_left], minlength=len(place_sizes))

    def take(group: int) -> None:
        rows = groups.rows(group)
        for change in (-1, 1):
            np.add.at(of_class, labels[rows], change)
            np.add.at(at_place, places[rows], change)
            if change < 0 and of_class[labels[rows]].all() and at_place[places[rows]].all():
                is_held[group] = True
                return

    # A device chooses its test examples before it has a number, and so without turns.
    queue = _queue(groups, is_held, is_free, None if use == Use.TESTED else salt)
    to_train = (1 - share) * place_sizes - 1e-9
    columns = queue.tolist(), groups.places[queue].tolist(), groups.sizes[queue].tolist()
    for group, place, size in zip(*columns, strict=True):
        if at_place[place] - size / 2 >= to_train[place]:
            take(group)
    if use == Use.TESTED:
        for group in queue[(of_class == class_sizes)[groups.labels[queue]]]:
            if of_class[label := groups.labels[group]] == class_sizes[label]:
                take(group)
    return np.asarray(is_held[groups.of_row])


def _queue(groups: Groups, is_held: Mask, is_free: Mask, salt: int | None) -> Rows:
    """Order the free groups so that any number of them keeps a place's classes in proportion.

    This is Sainte-Laguë's apportionment, so one more example displaces at most one other.
    With a `salt`, the places take turns in which class they begin with.
    """
    classes = groups.labels.max() + 1
    both, cells = np.unique(groups.places * classes + groups.labels, return_inverse=True)
    free = np.flatnonzero(is_free)
    free = free[np.argsort(cells[free], kind="stable")]
    cell, sizes = cells[free], groups.sizes[free]
    before = sizes.cumsum() - sizes
    before -= before[np.searchsorted(cell, cell)]
    held, total = np.bincount(cells, groups.sizes * is_held), np.bincount(cells, groups.sizes)
    before, rounding = held[cell] + before, np.full(len(free), 0.5)
    if salt is not None:
        rounding[before == 0] = _turns(both // classes, salt)[cell[before == 0]]
    return free[np.lexsort((free, (before + sizes * rounding) / total[cell]))]


def _turns(places: Labels, salt: int) -> NDArray[np.float64]:
    """Say how much of a group each class must be owed to get its first. `places` has each's place.

    If that were a half everywhere, places that hold out one group would all take their commonest
    class. It goes by a place's own number and classes, since a device knows no others.
    """
    _, first, place, counts = np.unique(
        places, return_index=True, return_inverse=True, return_counts=True
    )
    rank, classes = np.arange(len(places)) - first[place], counts[place]
    between = places // classes * GOLDEN_RATIO % 1  # once every class has had its turn
    return np.asarray((salt % 2**32 / 2**32 + (rank + places + between) / classes) % 1)


def deal_folds(identities: Identities, targets: TargetValues, sites: Labels, folds: int) -> Labels:
    """Return each example's fold. The folds are alike in size, at each site and in each class."""
    labels = strata_of(targets)
    groups = Groups(identities, labels, sites, salt=0)
    fold_of = np.empty(len(groups.sizes), np.int64)
    at_site = np.zeros((sites.max() + 1, folds), np.int64)
    of_class = np.zeros((labels.max() + 1, folds), np.int64)
    in_cell, cell = np.zeros(folds, np.int64), None
    for group in np.lexsort((-groups.sizes, groups.labels, groups.places)):
        site, label = groups.places[group], groups.labels[group]
        if cell != (site, label):
            in_cell[:], cell = 0, (site, label)
        fold_of[group] = fold = np.lexsort((of_class[label], at_site[site], in_cell))[0]
        for counts in (in_cell, at_site[site], of_class[label]):
            counts[fold] += groups.sizes[group]
    return fold_of[groups.of_row]


def folds_of(pool: Split, folds: int) -> Labels:
    sites = np.zeros(len(pool), np.int64) if pool.sites is None else pool.sites
    return deal_folds(identities_of(pool), pool.labels, sites, folds)


def seen_in(training: Identities, scored: Identities) -> Mask:
    """Tell which of `scored` share a group with `training`, or with what earlier runs learnt."""
    known = np.concatenate([training["group"], scored["group"][scored["use"] < Use.TESTED]])
    return np.isin(scored["group"], known)


def own_validation(split: Split) -> Mask | None:
    """Return the source's validation rows that have no copy or subject in training, if any."""
    if (held := split.held_out) is None or split.identities is None:
        return held
    groups = split.identities["group"]
    unseen = ~np.isin(groups, groups[~held])
    return unseen if unseen.any() else None
