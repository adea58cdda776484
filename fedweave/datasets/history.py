"""Keeps the examples of a data set in the splits that a run has given them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.cache import CachedSet, CacheEntry
from fedweave.datasets.identities import KEYS, anonymous
from fedweave.datasets.images import Annotations, Identities, Labels, Rows
from fedweave.datasets.splits import choose_test, interleaved
from fedweave.datasets.strata import strata_of
from fedweave.datasets.streaming import Blocks, StreamedSet, blocks_of
from fedweave.store import position_splits
from fedweave.store.splits import StoredSplit, Use

NO_ROWS = np.empty(0, np.int64)


class Listed:
    """Holds the examples of both splits in the source's order, in which they have positions."""

    def __init__(self, data: CachedSet, name: str = "") -> None:
        """Put the examples in order. Those of the benchmark `name` are known by their rows."""
        self.data, train, test = data, data.train, data.test
        if train.identities is None or test.identities is None:
            both = anonymous(len(train) + len(test), name)
        else:
            both = np.concatenate([train.identities, test.identities])
        self.train, self.test = np.split(both["position"], [len(train)])
        self._rows = np.argsort(both["position"])
        self.identities = both[self._rows]
        self.labels = np.concatenate([train.labels, test.labels])[self._rows]
        self.sites = None
        if train.sites is not None and test.sites is not None:
            self.sites = np.concatenate([train.sites, test.sites])[self._rows]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.identities["content"].tobytes()).hexdigest()

    @cached_property
    def files(self) -> list[str]:
        both = [file for split in self.data.read_files() for file in split]
        return [both[row] for row in self._rows] if both else []

    def as_stored(self, stored: StoredSplit, share: float) -> CachedSet:
        """Return the data as the run that stored the split has it."""
        if stored.listing != self.digest or self.data.names_test:
            return self.following(stored, share)
        return self._arranged(stored.train, stored.test, self._with_uses(stored))

    def following(self, earlier: StoredSplit, share: float) -> CachedSet:
        """Return the data with each known example in its split, and the new ones shared out."""
        identities, train, test = self._with_uses(earlier), self.train, self.test
        if not self.data.names_test:
            sites = np.zeros(len(self.labels), np.int64) if self.sites is None else self.sites
            is_test = choose_test(identities, self.labels, sites, share)
            train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
            if self.data.sorted_by_class:
                strata = strata_of(self.labels)
                train, test = (interleaved(rows, strata, sites) for rows in (train, test))
        if earlier.listing == self.digest and np.array_equal(np.sort(earlier.test), np.sort(test)):
            train, test = earlier.train, earlier.test
        return self._arranged(train, test, identities)

    def with_sites_in_turn(self) -> CachedSet:
        """Return the data so ordered that its first N hold all sites. Each keeps its own order."""
        train, test = (
            rows if split.sites is None else rows[_in_turn(split.sites)]
            for rows, split in ((self.train, self.data.train), (self.test, self.data.test))
        )
        return self._arranged(train, test, self.identities)

    def with_tests_of(self, other: StoredSplit, share: float) -> CachedSet:
        """Return the data with an unrelated run's test examples, and a share of the new ones.

        What else that run did with the examples is not passed on. If it leaves nothing to test
        on, the data stays as it is.
        """
        followed = Listed(self.following(other, share))
        if not len(followed.test) or set(followed.test) == set(self.test):
            return self.data
        return self._arranged(followed.train, followed.test, self.identities)

    def knowing(self, earlier: StoredSplit) -> CachedSet:
        """Return the data as it is split, with the use that each example had."""
        return self._arranged(self.train, self.test, self._with_uses(earlier))

    def split_by_position(self, positions: Rows, share: float) -> tuple[Rows, Rows]:
        """Return the splits of the examples at `positions`, as a run that stored none has them."""
        if self.data.names_test:
            train, test = (each[np.isin(each, positions)] for each in (self.train, self.test))
            return train, test
        sites = None if self.sites is None else self.sites[positions]
        rows = position_splits.split(
            strata_of(self.labels[positions]), sites, self.data.sorted_by_class, share
        )
        return positions[rows[0]], positions[rows[1]]

    def split_on_device(self, run: Path, share: float) -> StoredSplit | None:
        """Return the split of a device's run. One of format 1 may have trained on any but tests."""
        if (stored := StoredSplit.load(run)) or not position_splits.stored_no_split(run.name):
            return stored
        had = position_splits.older(len(self.labels), self.files, run)
        train, test = self.split_by_position(had, share)
        return self.record(train, test, {Use.TRAINED: train})

    def uses(self, stored: StoredSplit) -> Rows:
        """Return what a run did with each example, or with a copy of it or its subject."""
        identities = self._with_uses(stored)
        _, group = np.unique(identities["group"], return_inverse=True)
        lowest = np.full(len(group), Use.NEW, np.int64)
        np.minimum.at(lowest, group, identities["use"])
        return lowest[group]

    def batches(self, positions: Rows, size: int) -> Iterator[NDArray[Any]]:
        """Yield the examples at these positions, `size` at a time."""
        train, test = self.data.train.images, self.data.test.images
        for start in range(0, len(positions), size):
            rows = self._rows[positions[start : start + size]]
            yield np.stack([train[n] if n < len(train) else test[n - len(train)] for n in rows])

    def record(
        self,
        train: Rows,
        test: Rows,
        used: Mapping[Use, Rows],
        earlier: StoredSplit | None = None,
    ) -> StoredSplit:
        """Describe a split for storing. `used` has the positions that clients were given."""
        uses = np.full(len(self.labels), Use.NEW, np.int8)
        for use, positions in ((Use.SPARE, train), (Use.TESTED, test), *used.items()):
            uses[positions] = use
        keys = np.concatenate([self.identities[key] for key in KEYS])
        uses = np.tile(uses, len(KEYS))
        if earlier:
            keys, uses = np.concatenate([keys, earlier.keys]), np.concatenate([uses, earlier.uses])
        order = np.lexsort((uses, keys))
        order = order[(keys[order] != 0) & (uses[order] != Use.NEW)]
        distinct, lowest = np.unique(keys[order], return_index=True)
        is_whole = len(train) + len(test) == len(self.labels)
        listing, validation = self.digest if is_whole else "", used.get(Use.VALIDATED, NO_ROWS)
        return StoredSplit(listing, train, test, validation, distinct, uses[order[lowest]])

    def stream(self, train: Rows, test: Rows) -> StreamedSet:
        """Return the data set that the examples at these positions would make alone."""
        data, edge, present = self.data, len(self.data.train), np.concatenate([train, test])

        def annotations(positions: Rows) -> Annotations:
            def renumbered(column: Rows) -> Rows:
                # Without the classes and sites that only the other examples have.
                others = np.setdiff1d(column, column[present])
                return column[positions] - np.searchsorted(others, column[positions])

            sites = None if self.sites is None else renumbered(self.sites)
            labels = renumbered(self.labels) if data.task == "classes" else self.labels[positions]
            return Annotations(labels, sites)

        def blocks(positions: Rows) -> Blocks:
            for row in self._rows[positions]:
                split, own = (data.train, row) if row < edge else (data.test, row - edge)
                yield from blocks_of(split.images[own])

        index = replace(data.index, train=annotations(train), test=annotations(test))
        dtype = data.train.images.dtype.str
        return StreamedSet(index, data.shape, blocks(train), blocks(test), dtype=dtype)

    def _with_uses(self, stored: StoredSplit) -> Identities:
        identities = self.identities.copy()
        for key in KEYS if len(stored.keys) else ():
            found = np.searchsorted(stored.keys, identities[key]) % len(stored.keys)
            uses = np.where(stored.keys[found] == identities[key], stored.uses[found], Use.NEW)
            identities["use"] = np.minimum(identities["use"], uses)
        return identities

    def _arranged(self, train: Rows, test: Rows, identities: Identities) -> CachedSet:
        data = self.data
        if not (np.array_equal(train, self.train) and np.array_equal(test, self.test)):
            # In the cache, so that the workers share one copy.
            rows = hashlib.sha256(train.tobytes() + test.tobytes()).hexdigest()
            entry = CacheEntry("split", [], f"{data.entry} {len(train)} {rows}", within=data.entry)
            copy = entry.open() or entry.fill(lambda: self._with_files(train, test))
            data = replace(
                data, train=copy.train, test=copy.test, digest=copy.digest, entry=copy.entry
            )
        return replace(
            data,
            train=replace(data.train, identities=identities[train]),
            test=replace(data.test, identities=identities[test]),
        )

    def _with_files(self, train: Rows, test: Rows) -> StreamedSet:
        files = [[self.files[each] for each in split] for split in (train, test) if self.files]
        stream = replace(self.stream(train, test), files=files)
        if not self.data.names_test:
            return stream
        # Each example stays in its split, which may have validation rows, or no sites.
        index = self.data.index
        own_train = index.train.take(self._rows[train])
        own_test = index.test.take(self._rows[test] - len(train))
        return replace(stream, index=replace(index, train=own_train, test=own_test))


def _in_turn(sites: Labels) -> Rows:
    return interleaved(np.arange(len(sites)), np.zeros_like(sites), sites)
