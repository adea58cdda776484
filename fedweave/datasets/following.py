"""Gives test and validation rows to the clients that train on their like."""

import logging

import numpy as np
from numpy.random import Generator

from fedweave.datasets.class_counts import apportion, assign_rows, count_classes, group_rows
from fedweave.datasets.flower_partitioners import goes_by_site
from fedweave.datasets.images import ImageSet, Labels, Split
from fedweave.datasets.partition import Rows
from fedweave.seeding import random_stream
from fedweave.settings.inputs import FromFile, FromFlower, Natural
from fedweave.settings.run import Settings

log = logging.getLogger(__name__)


def follow(
    data: ImageSet, trained: list[Rows], split: Split, rows: Rows, kind: str, settings: Settings
) -> list[Rows]:
    """Share out `rows` of `split` among the clients, which train on the rows `trained`."""
    stream, by = random_stream(settings.seed, f"{kind} rows"), "site"
    if isinstance(settings.partition, Natural) and split.sites is not None:
        return group_rows(rows, split.sites[rows], len(data.sites))
    if (
        _was_given_by_site(data, trained, split, settings)
        and not settings.dataset.reads_as_released
    ):
        assert split.sites is not None
        parts = _by_site(data, trained, rows, split.sites[rows], stream)
    else:
        counts = count_classes(data.train.labels, trained, len(data.classes))
        parts, by = _in_proportion(counts, rows, split.labels[rows], stream), "class"
    if left := len(rows) - sum(map(len, parts)):
        log.warning("%d %s images are left out: no client trains on their %s.", left, kind, by)
    return parts


def count_tested_elsewhere(
    data: ImageSet, trained: list[Rows], tested: list[Rows], settings: Settings
) -> int:
    """The test images that a client has from a site which only other clients train on."""
    if not _was_given_by_site(data, trained, data.test, settings):
        return 0
    assert data.train.sites is not None
    assert data.test.sites is not None
    return sum(
        int(np.isin(data.test.sites[test], data.train.sites[train], invert=True).sum())
        for train, test in zip(trained, tested, strict=True)
        if len(train)
    )


def _was_given_by_site(
    data: ImageSet, trained: list[Rows], split: Split, settings: Settings
) -> bool:
    scheme = settings.partition
    if split.sites is None or not isinstance(scheme, FromFile | FromFlower):
        return False
    is_told_to = isinstance(scheme, FromFlower) and goes_by_site(scheme)
    return is_told_to or _owners(data, trained) is not None


def _owners(data: ImageSet, trained: list[Rows]) -> Labels | None:
    """Each site's client, or one past the last. None if a site has several."""
    assert data.train.sites is not None
    nobody = len(trained)
    owners = np.full(len(data.sites), nobody)
    for client, rows in enumerate(trained):
        if (owners[data.train.sites[rows]] != nobody).any():
            return None
        owners[data.train.sites[rows]] = client
    return owners


def _by_site(
    data: ImageSet, trained: list[Rows], rows: Rows, sites: Labels, stream: Generator
) -> list[Rows]:
    if (owners := _owners(data, trained)) is not None:  # which needs no table of sites × clients
        return group_rows(rows, owners[sites], len(trained))
    assert data.train.sites is not None
    counts = count_classes(data.train.sites, trained, len(data.sites))
    return _in_proportion(counts, rows, sites, stream)


def _in_proportion(counts: Labels, rows: Rows, kinds: Labels, stream: Generator) -> list[Rows]:
    """`counts` has each client's training images of each kind, which is a class or a site."""
    shares = apportion(np.bincount(kinds, minlength=len(counts)), counts, stream)
    return assign_rows(rows, kinds, shares, stream)
