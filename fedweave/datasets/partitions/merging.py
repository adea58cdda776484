"""Pools the training and the test examples, for `partition.merge` and for `folds`."""

from dataclasses import replace

import numpy as np

from fedweave.core.settings.run import Settings
from fedweave.datasets.cache import CachedSet, cached
from fedweave.datasets.images import Annotations, Index
from fedweave.datasets.streaming import StreamedSet, blocks_of


def merged(data: CachedSet, settings: Settings) -> CachedSet:
    """Return the data with the pool as both of its splits, if the settings ask for that."""
    if not settings.is_pooled:
        return data
    limits = settings.dataset.train_limit, settings.dataset.test_limit
    train, test = data.train.first(limits[0]), data.test.first(limits[1])
    index, blocks = pooled_index(data.index, *limits), blocks_of(train.images, test.images)
    # In the cache, so that the workers share one copy.
    variant = f"{data.digest} {[len(train), len(test)]}"
    stream = StreamedSet(index, data.shape, blocks, (), dtype=train.images.dtype.str)
    pool = cached("merged", [], lambda: stream, variant)
    rows = pool.train
    if train.identities is not None and test.identities is not None:
        rows = replace(rows, identities=np.concatenate([train.identities, test.identities]))
    return replace(data, train=rows, test=rows, digest=pool.digest)


def pooled_index(index: Index, train_limit: int | None, test_limit: int | None) -> Index:
    train, test, sites = index.train.first(train_limit), index.test.first(test_limit), None
    if train.sites is not None and (test.sites is not None or not len(test)):
        sites = train.sites if test.sites is None else np.concatenate([train.sites, test.sites])
    pool = Annotations(np.concatenate([train.labels, test.labels]), sites)
    return replace(index, train=pool, test=Annotations(pool.labels[:0]), sites=())
