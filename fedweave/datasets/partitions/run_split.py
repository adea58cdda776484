"""Gives a simulated run its split: the one that it has stored, or one that follows `init`'s."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fedweave.core.settings.inputs import OWN_SOURCES, DatasetSettings, FromFile
from fedweave.core.settings.run import Settings
from fedweave.datasets.cache import CachedSet, digest_of
from fedweave.datasets.history import Listed
from fedweave.datasets.images import Rows
from fedweave.datasets.loading import load_dataset
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import collecting_notes, doubt, how_to_ignore, ignored
from fedweave.datasets.partitions.merging import merged, pooled_index
from fedweave.datasets.partitions.partition import ContentPartition, Partition
from fedweave.datasets.partitions.partition_file import follows_content, read_partition_file
from fedweave.datasets.strata import by_strata
from fedweave.errors import UsageError
from fedweave.store import position_splits
from fedweave.store.run_folder import RunFolder
from fedweave.store.splits import StoredSplit, Use

SURELY_DRAWN = 10  # a sample that should hold this many of a class lacks it once in 22,000 times


def load_split(settings: Settings, like: RunFolder | None = None) -> CachedSet:
    """Load the run's data, in its splits. With `like`, they are those of that run."""
    data = _load_split(settings, like)
    with collecting_notes() as notes:
        if settings.dataset.name in OWN_SOURCES:
            _doubt_ordered_rows(by_strata(data), settings.dataset.train_limit)
            if not (settings.is_pooled or settings.partition.name == "file"):
                _doubt_untrained_classes(data, settings.dataset)
    return replace(data, notes=(*data.notes, *notes))


def _doubt_untrained_classes(data: CachedSet, settings: DatasetSettings) -> None:
    """Doubt test examples that are shared out by class, where nobody trains on their class."""
    if data.test.sites is not None or data.task != "classes":
        return
    names = [data.classes[label] for label in np.setdiff1d(data.test.labels, data.train.labels)]
    if names and not ignored("untrained_classes", settings):
        noun = data.inputs.noun
        doubt(
            f"These classes have test {noun} and no training {noun}: {some_of(names)}. Leaving "
            "them out would flatter the accuracy. Correct their names, or accept that with "
            f"{how_to_ignore('untrained_classes', settings)}."
        )


def _doubt_ordered_rows(data: CachedSet, limit: int | None) -> None:
    """Doubt a limit that loses a class through the order of the rows, and not by chance."""
    labels, kept = data.train.labels, data.train.labels[:limit]
    lost = np.bincount(labels[~np.isin(labels, kept)], minlength=1)
    if lost.max() * len(kept) >= SURELY_DRAWN * len(labels):
        doubt(
            f"dataset.train_limit takes the first {len(kept)} examples, and the data is so ordered "
            f"that none is of the class {data.classes[lost.argmax()]!r}. Shuffle its rows, or "
            "raise the limit."
        )


def _load_split(settings: Settings, like: RunFolder | None) -> CachedSet:
    dataset, folder = settings.dataset, like or RunFolder(settings.out)
    data, is_own = load_dataset(dataset), dataset.name in OWN_SOURCES
    if not len(data.train) or (data.train.held_out is not None and data.train.held_out.all()):
        raise UsageError(f"{dataset.path or dataset.repo} has no training {data.inputs.noun}.")
    if settings.is_pooled:
        data = replace(data, notes=tuple(each for each in data.notes if not each.is_of_split))
    stored = StoredSplit.load(folder.path)
    if not stored and folder.partition.exists() and folder.config.exists():
        stored = _work_out(folder, folder.read_settings(), Listed(data)) if is_own else None
        if not stored:  # a benchmark, or changed data, which the run's digest shows
            return data
    if stored:
        return Listed(data, dataset.name).as_stored(stored, dataset.test_share)
    earlier = _split_of_init(settings)
    if isinstance(scheme := settings.partition, FromFile) and (
        not data.names_test or follows_content(Path(scheme.path))
    ):
        data = _as_in_file(data, Path(scheme.path), dataset.test_share)
        return Listed(data).knowing(earlier) if earlier else data
    if not earlier:
        return _ordered_for_limits(data, settings)
    followed = Listed(data, dataset.name).following(earlier, dataset.test_share)
    if is_own and len(data.test) and not (len(followed.test) or settings.is_pooled):
        raise UsageError(
            f"init={settings.init} has trained on all these examples or their subjects, so none is "
            "left to test on. Add new examples, or do without a test with dataset.test_share=0."
        )
    return _ordered_for_limits(followed, settings)


def _ordered_for_limits(data: CachedSet, settings: Settings) -> CachedSet:
    """Let the sites take turns where a limit would cut the later ones off a table or of signals."""
    dataset = settings.dataset
    is_cut = (dataset.train_limit or dataset.test_limit) and settings.partition.name != "file"
    if is_cut and data.sites and dataset.input_kind != "image":
        return Listed(data).with_sites_in_turn()
    return data


def load_partitioned(settings: Settings) -> CachedSet:
    """Load the data that the partition's rows index."""
    return merged(load_split(settings), settings)


def store_split(
    folder: RunFolder, data: CachedSet, partition: Partition, settings: Settings
) -> None:
    """Store the split of a new run, unless the data set's own rows say it all."""
    if data.train.identities is not None:
        listed, earlier = Listed(data), _split_of_init(settings)
        _record(listed, listed.train, listed.test, partition, settings, earlier).save(folder.path)


def keep_split(folder: RunFolder, data: CachedSet, settings: Settings) -> None:
    """Store the split of a run that has none stored, if `data` is what it had."""
    is_unstored = settings.dataset.name in OWN_SOURCES and not StoredSplit.load(folder.path)
    if is_unstored and (split := _work_out(folder, settings, Listed(data))):
        split.save(folder.path)


def split_of_run(folder: RunFolder, now: DatasetSettings) -> StoredSplit | None:
    """Return a simulation's split if it can be known. `now` may hold the examples that it had."""
    following = {"init": str(folder.path), "dataset": now}
    with suppress(UsageError):
        return _split_of_init(folder.read_settings().model_copy(update=following))
    return None


def marked(partition: Partition, data: CachedSet, settings: Settings) -> Partition:
    """Mark the partition if its rows are other than those that a plain partition file numbers."""
    if data.names_test and settings.dataset.input_kind == "image":
        return partition
    listed, share = Listed(data), settings.dataset.test_share
    train, _ = listed.split_by_position(np.arange(len(listed.labels)), share)
    if data.names_test:  # whose rows are in the order of the source, unless sites take turns
        train = np.sort(train)
    return partition if np.array_equal(train, listed.train) else ContentPartition(**vars(partition))


def _as_in_file(data: CachedSet, file: Path, share: float) -> CachedSet:
    """Return the data in the splits whose rows a partition file numbers."""
    listed = Listed(data)
    if not follows_content(file):
        train, test = listed.split_by_position(np.arange(len(listed.labels)), share)
        return listed.as_stored(listed.record(train, test, {}), share)
    if (stored := StoredSplit.load(file.parent)) and stored.listing != listed.digest:
        raise UsageError(
            f"{file} numbers the rows of other {data.inputs.noun} than these. Make it anew."
        )
    return listed.as_stored(listed.record(stored.train, stored.test, {}), share) if stored else data


def _split_of_init(settings: Settings) -> StoredSplit | None:
    if not settings.init:
        return None
    folder = RunFolder.open(settings.init)
    if stored := StoredSplit.load(folder.path):
        return stored
    before, now = folder.read_settings(), settings.dataset
    had = before.dataset
    if had.name not in OWN_SOURCES or now.name not in OWN_SOURCES:
        if had.name != now.name or not folder.partition.exists():
            return None
        listed = Listed(load_dataset(now), now.name)
        return _record(listed, listed.train, listed.test, _partition_of(folder), before)
    for dataset in _places(had, now):
        with suppress(UsageError):  # its examples may be gone
            if found := _work_out(folder, before, Listed(load_dataset(dataset))):
                return found
    data = load_dataset(now)
    if (had.path, had.repo) != (now.path, now.repo):
        return None
    if data.names_test:  # so it can have trained on any of the others that it had
        listed = Listed(data)
        older = position_splits.older(len(listed.labels), listed.files, folder.path)
        older = np.intersect1d(listed.train, older)
        return listed.record(older, listed.test, {Use.TRAINED: older})
    if now.test_share:
        raise UsageError(
            f"init={settings.init} stored no split, and its examples have changed since, so a test "
            "set might hold what it trained on. Put its examples back and `fedweave resume` it, "
            "which stores the split. Or name test examples yourself, or add dataset.test_share=0."
        )
    return None


def _places(had: DatasetSettings, now: DatasetSettings) -> list[DatasetSettings]:
    """List where an earlier run's examples may be: at its own path, or at this run's."""
    is_elsewhere = had.name == now.name and had.path != now.path
    return [had, had.model_copy(update={"path": now.path})] if is_elsewhere else [had]


def _work_out(folder: RunFolder, settings: Settings, listed: Listed) -> StoredSplit | None:
    """Return the split of a run that stored none, if the run's digest confirms it."""
    count, recorded = len(listed.labels), folder.read_digests().get("dataset")
    for positions in position_splits.possible_examples(count, listed.files, folder.path):
        train, test = listed.split_by_position(positions, settings.dataset.test_share)
        if recorded == _digest(listed, train, test, settings) or (
            recorded is None and len(positions) == count
        ):
            with suppress(IndexError):  # the partition is of other data
                return _record(listed, train, test, _partition_of(folder), settings)
    return None


def _digest(listed: Listed, train: Rows, test: Rows, settings: Settings) -> str:
    if settings.is_pooled:
        pool = listed.stream(train, test)
        limits = settings.dataset.train_limit, settings.dataset.test_limit
        index = pooled_index(pool.index, *limits)
        pixels = chain(islice(pool.train, limits[0]), islice(pool.test, limits[1]))
        return digest_of(replace(pool, index=index, train=pixels, test=()))
    is_as_loaded = np.array_equal(train, listed.train) and np.array_equal(test, listed.test)
    return listed.data.digest if is_as_loaded else digest_of(listed.stream(train, test))


def _pooled(train: Rows, test: Rows, settings: Settings) -> Rows:
    dataset = settings.dataset
    return np.concatenate([train[: dataset.train_limit], test[: dataset.test_limit]])


def _partition_of(folder: RunFolder) -> Partition:
    return Partition(**read_partition_file(folder.partition))


def _record(
    listed: Listed,
    train: Rows,
    test: Rows,
    partition: Partition,
    settings: Settings,
    earlier: StoredSplit | None = None,
) -> StoredSplit:
    trained, tested = [_pooled(train, test, settings)] * 2 if settings.is_pooled else (train, test)
    used = {
        Use.TESTED: tested[np.concatenate(partition.test)],
        Use.VALIDATED: trained[np.concatenate(partition.validation)],
        Use.TRAINED: trained[np.concatenate(partition.train)],
    }
    return listed.record(train, test, used, earlier)
