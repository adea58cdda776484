"""Deals a simulation's rows out to its clients, and says what each then holds."""

import hashlib
from collections import Counter

import numpy as np

from fedweave.core.settings.run import Settings
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.identities import identities_of, subjects_of
from fedweave.datasets.metadata import DataMetadata
from fedweave.datasets.partitions.class_counts import count_classes
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partition_file import read_partition_file
from fedweave.datasets.partitions.partitioners import make_partition
from fedweave.datasets.partitions.run_split import marked
from fedweave.store.digests import SUBJECTS
from fedweave.store.locations import without_paths
from fedweave.store.run_folder import RunFolder

# With the data and any partition file, these decide which client holds which rows.
DEALING = ("dataset", "partition", "clients", "validation", "init", "folds", "fold", "seed")


def deal(
    settings: Settings, source: CachedSet | None, data: CachedSet | None, like: RunFolder | None
) -> Partition:
    """Make the partition, or take that of the run `like` if the same settings decide it."""
    if not (source and data):
        return Partition.empty(settings.clients)
    is_drawn = settings.partition.name != "file"
    if like and is_drawn and dealing(like.read_settings()) == dealing(settings):
        return Partition(**read_partition_file(like.partition))
    return marked(make_partition(data, settings), source, settings)


def subjects_digest(data: CachedSet) -> dict[str, str]:
    """Digest which example is of which subject, in whatever split. The data's digest omits that."""
    known = [each.identities for each in (data.train, data.test) if each.identities is not None]
    if not known:
        return {}
    rows = np.concatenate(known)
    rows = rows[rows["subject"] != 0]
    pairs = np.unique(np.column_stack([rows["pixels"], rows["subject"]]), axis=0)
    return {SUBJECTS: hashlib.sha256(pairs.tobytes()).hexdigest()}


def dealing(settings: Settings) -> dict[str, object]:
    """Return the settings that decide a run's partition."""
    values = without_paths(settings.deciding())
    return {key: values[key] for key in values if key.partition(".")[0] in DEALING}


def write_holdings(
    folder: RunFolder, metadata: DataMetadata, data: CachedSet | None, partition: Partition
) -> None:
    """Count each client's training examples: by class, or in one number if it has no classes."""
    counts = [[len(rows)] for rows in partition.train]
    if metadata.task == "classes":
        labels = data.train.labels if data else np.empty(0, np.int64)
        counts = count_classes(labels, partition.train, len(metadata.classes)).T.tolist()
    sizes, are_named = [], True
    if data:
        subjects = subjects_of(data.test)
        are_named = bool(identities_of(data.test)["subject"].any())
        sizes = [list(Counter(subjects[own].tolist()).values()) for own in partition.test]
    positives = None
    if data and metadata.task == "labels":
        positives = [
            np.count_nonzero(data.train.labels[r], axis=0).tolist() for r in partition.train
        ]
    folder.write_holdings(metadata.classes, counts, sizes, positives, are_named)
