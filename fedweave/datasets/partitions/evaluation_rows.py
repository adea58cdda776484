"""Gives test and validation rows to the clients that train on their like."""

import logging

import numpy as np
from numpy.random import Generator

from fedweave.core.seeding import random_stream
from fedweave.core.settings.inputs import OWN_SOURCES, FromFile, FromFlower, Iid, Natural
from fedweave.core.settings.run import Settings
from fedweave.datasets.images import ImageSet, Labels, Rows, Split
from fedweave.datasets.partitions.class_counts import (
    apportion,
    assign_rows,
    count_classes,
    group_rows,
)
from fedweave.datasets.partitions.flower import goes_by_site
from fedweave.datasets.partitions.subjects import deal_whole_subjects

log = logging.getLogger(__name__)


def share_like_training(
    data: ImageSet, trained: list[Rows], split: Split, rows: Rows, kind: str, settings: Settings
) -> list[Rows]:
    """Share out `rows` of `split` among the clients, which train on the rows `trained`."""
    stream, by = random_stream(settings.seed, f"{kind} rows"), "site"
    if isinstance(settings.partition, Natural) and split.sites is not None:
        return group_rows(rows, split.sites[rows], len(data.sites))
    if _was_given_by_site(data, trained, split, settings):
        assert split.sites is not None
        parts = _by_site(data, trained, rows, split.sites[rows], stream)
    else:
        counts = count_classes(data.train.labels, trained, len(data.classes))
        if data.task != "classes":  # a stratum that nobody trains on is tested all the same
            counts[~counts.any(axis=1)] = counts.sum(axis=0)
        if is_divided_evenly(settings):
            # Or a client would be tested on the classes that chance has given it most of.
            counts = np.broadcast_to(counts.sum(axis=1, keepdims=True), counts.shape)
        parts = deal_whole_subjects(
            split, rows, lambda some: _in_proportion(counts, some, split.labels[some], stream)
        )
        by = "class"
    if left := len(rows) - sum(map(len, parts)):
        log.warning("%d %s examples are left out: no client trains on their %s.", left, kind, by)
    return parts


def is_divided_evenly(settings: Settings) -> bool:
    """Tell whether all clients get the same mix of classes. A benchmark's is left to chance."""
    return isinstance(settings.partition, Iid) and settings.dataset.name in OWN_SOURCES


def _was_given_by_site(
    data: ImageSet, trained: list[Rows], split: Split, settings: Settings
) -> bool:
    scheme = settings.partition
    if split.sites is None or not isinstance(scheme, FromFile | FromFlower):
        return False
    is_told_to = isinstance(scheme, FromFlower) and goes_by_site(scheme)
    return is_told_to or _owners(data, trained) is not None


def _owners(data: ImageSet, trained: list[Rows]) -> Labels | None:
    """Return each site's client, or one past the last. Return None if a site has several."""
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
    """Share out rows like `counts`, the clients' training examples of each class or each site."""
    shares = apportion(np.bincount(kinds, minlength=len(counts)), counts, stream)
    return assign_rows(rows, kinds, shares, stream)
