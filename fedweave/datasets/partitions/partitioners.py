"""Makes the partition that the `partition.*` keys ask for.

The scheme assigns the training rows. Test and validation rows follow them, whatever the scheme.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedweave.core.seeding import derive_seed, random_stream
from fedweave.core.settings.inputs import OWN_SOURCES, FromFile, FromFlower, Natural
from fedweave.core.settings.run import Settings
from fedweave.core.settings.values import MOST_CLIENTS
from fedweave.datasets.holdout import folds_of, hold_out, own_validation
from fedweave.datasets.identities import identities_of
from fedweave.datasets.images import Annotations, ImageSet, Rows, Split
from fedweave.datasets.loading import site_names
from fedweave.datasets.partitions.class_counts import (
    assign_rows,
    draw_counts,
    even_counts,
    group_rows,
)
from fedweave.datasets.partitions.evaluation_rows import is_divided_evenly, share_like_training
from fedweave.datasets.partitions.flower import partition_by_flower, takes_clients
from fedweave.datasets.partitions.groups import check_groups
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partition_file import (
    read_client_names,
    read_partition_file,
    read_within,
)
from fedweave.datasets.partitions.run_split import load_partitioned
from fedweave.datasets.partitions.subjects import deal_whole_subjects
from fedweave.datasets.strata import by_strata
from fedweave.errors import UsageError
from fedweave.store.splits import Use

MOST_NAMED_SKIPS = 20

log = logging.getLogger(__name__)


def make_partition(data: ImageSet, settings: Settings) -> Partition:
    scheme, seed = settings.partition, settings.seed
    _check_clients(settings.clients)
    check_groups(scheme, settings.clients, data.shape)
    newcomers_of(settings)
    _check_targets(data, settings)
    data = by_strata(data)
    data = replace(data, train=replace(data.train, held_out=own_validation(data.train)))
    train, test = data.train.first(settings.limits[0]), data.test.first(settings.limits[1])
    if settings.dataset.name in OWN_SOURCES:
        _check_gaps(data, train)
    if isinstance(scheme, FromFile):
        given = read_within(Path(scheme.path), data, len(train), len(test))
        _train_on_seen_validation(given, train, scheme.path)
    else:
        given = {"train": _training_rows(data, settings)}
    _check_sizes(given, settings)

    if settings.is_pooled and "test" not in given:
        given["train"], given["test"] = _test_in_pool(train, given["train"], settings)
    if "test" not in given:
        given["test"] = share_like_training(
            data, given["train"], test, np.arange(len(test)), "test", settings
        )
    if train.held_out is not None and settings.validation and not isinstance(scheme, FromFile):
        rows = np.flatnonzero(train.held_out)
        given["validation"] = share_like_training(
            data, given["train"], train, rows, "validation", settings
        )
    if "validation" not in given:
        given["train"], given["validation"] = _hold_out(
            train, given["train"], settings.validation, seed, Use.VALIDATED
        )
    return Partition(**given)


def fixed_clients(settings: Settings) -> tuple[int, str] | None:
    """Return the number of clients and what says so, if the partition decides it."""
    match scheme := settings.partition:
        case FromFile(path=path):
            return len(read_partition_file(Path(path))["train"]), path
        case Natural():
            return _count_sites(site_names(settings.dataset)), "the natural partition"
        case FromFlower() if not takes_clients(scheme):
            train = by_strata(load_partitioned(settings)).train.annotations.first(
                settings.limits[0]
            )
            parts = partition_by_flower(
                scheme, train, _free_rows(train), settings.clients, settings.seed
            )
            return len(parts), scheme.partitioner
    return None


def client_names(data: ImageSet, partition: Partition, settings: Settings) -> list[str]:
    """Return the clients' names, if the partition file has them or each client is one site."""
    scheme, sites = settings.partition, data.train.sites
    if isinstance(scheme, Natural):
        return list(data.sites)
    if isinstance(scheme, FromFile):
        with suppress(UsageError):  # a run that is resumed needs the file no more
            if len(names := read_client_names(Path(scheme.path))) == len(partition.train):
                return names
    held = [] if sites is None else [np.unique(sites[rows]).tolist() for rows in partition.train]
    names = [data.sites[own[0]] for own in held if len(own) == 1]
    return names if len(set(names)) == len(partition.train) else []


def newcomers_of(settings: Settings) -> frozenset[int]:
    """Draw the clients that never train: at least one if any are asked for, and never all."""
    share, clients = settings.partition.newcomers, settings.clients
    if share and clients < 2:
        raise UsageError("partition.newcomers needs at least two clients.")
    count = min(max(1, round(share * clients)), clients - 1) if share else 0
    order = random_stream(settings.seed, "newcomers").permutation(clients)
    return frozenset(order[:count].tolist())


def rows_in_use(partition: Partition, settings: Settings) -> Partition:
    """Give each newcomer its validation rows to train on, as `fedweave personalize` does."""
    train, validation = list(partition.train), list(partition.validation)
    for client in newcomers_of(settings):
        train[client] = np.union1d(train[client], validation[client])
        validation[client] = validation[client][:0]
    return Partition(train, validation, partition.test)


def _train_on_seen_validation(given: dict[str, list[Rows]], train: Split, file: str) -> None:
    """Move the validation rows that have a copy or their subject in training to training."""
    if train.identities is None or "validation" not in given:
        return
    groups = train.identities["group"]
    is_seen = np.isin(groups, groups[np.concatenate(given["train"])])
    seen = [rows[is_seen[rows]] for rows in given["validation"]]
    if not (count := sum(map(len, seen))):
        return
    log.warning(
        "%d validation examples of %s have a copy or their subject in training. "
        "The run trains on them instead.",
        *(count, file),
    )
    given["train"] = list(map(np.concatenate, zip(given["train"], seen, strict=True)))
    given["validation"] = [rows[~is_seen[rows]] for rows in given["validation"]]
    if not any(map(len, given["validation"])):
        del given["validation"]


def _check_clients(clients: int) -> None:
    if clients > MOST_CLIENTS:
        raise UsageError(f"clients={clients} is more than the limit of {MOST_CLIENTS}.")


def _check_sizes(given: dict[str, list[Rows]], settings: Settings) -> None:
    scheme = settings.partition
    shared_out = [rows for split, rows in given.items() if scheme.merge or split != "test"]
    held = [np.concatenate(parts) for parts in zip(*shared_out, strict=True)]
    smallest = min(range(len(held)), key=lambda client: len(held[client]))
    if len(held[smallest]) < (scheme.min_size or 0):
        raise UsageError(
            f"Client {smallest} has {len(held[smallest])} examples under partition={scheme.name}, "
            f"which is fewer than partition.min_size={scheme.min_size}."
        )
    if scheme.merge and len(rows := np.concatenate(held)) > len(np.unique(rows)):
        raise UsageError(
            "Under partition.merge all rows count in one pool, and the partition file gives a row "
            "out for both training and testing. Was it made without partition.merge?"
        )


def _check_targets(data: ImageSet, settings: Settings) -> None:
    """Refuse labels or numbers that teach nothing, or that the scheme cannot skew."""
    if data.task == "classes":
        return
    scheme, targets = settings.partition.name, data.train.first(settings.limits[0]).labels
    if (targets == targets[0]).all():
        raise UsageError(
            "All training examples have the same targets, so there is nothing to learn."
        )
    if scheme == "pathological":
        raise UsageError(
            f"partition=pathological needs classes, and this is task={data.task}. "
            "partition=dirichlet skews any targets."
        )
    if scheme == "dirichlet" and len(np.unique(by_strata(data).train.labels)) == 1:
        raise UsageError(
            "partition=dirichlet finds too few different targets to skew. Use partition=iid."
        )


def _check_gaps(data: ImageSet, train: Split) -> None:
    for reason in data.skipped[:MOST_NAMED_SKIPS]:
        log.warning("Skipped: %s.", reason)
    if len(data.skipped) > MOST_NAMED_SKIPS:
        log.warning("%d images are skipped in all.", len(data.skipped))
    if data.task != "classes":
        return
    present, used = (len(np.unique(split.labels)) for split in (data.train, train))
    if used == 1:
        cause = "dataset.train_limit leaves only" if present > 1 else "The data has only"
        raise UsageError(
            f"{cause} training examples of the class {data.classes[train.labels[0]]!r}, so there "
            "is nothing to learn."
        )
    if used < present:
        log.warning("dataset.train_limit leaves only %d of the %d classes.", used, present)


def _training_rows(data: ImageSet, settings: Settings) -> list[Rows]:
    scheme, train = settings.partition, data.train.annotations.first(settings.limits[0])
    rows = _free_rows(train)
    if isinstance(scheme, Natural):
        clients = _count_sites(data.sites)
        if train.sites is None:
            raise UsageError(
                f"{'folds' if settings.folds else 'partition.merge'} cannot give the test examples "
                "to the sites, since they name none. "
                "Leave it out, and the test examples are shared out by class."
            )
        return group_rows(rows, train.sites[rows], clients)
    if isinstance(scheme, FromFlower):
        return partition_by_flower(scheme, train, rows, settings.clients, settings.seed)
    assert not isinstance(scheme, FromFile)
    stream = random_stream(settings.seed, "partition")

    def deal(rows: Rows) -> list[Rows]:
        sizes = np.bincount(labels := train.labels[rows], minlength=len(data.classes))
        counts = draw_counts(scheme, sizes, settings.clients, stream)
        if is_divided_evenly(settings):
            counts = even_counts(sizes, settings.clients)
        return assign_rows(rows, labels, counts, stream)

    fewest = settings.clients * (scheme.min_size or 1)
    return deal_whole_subjects(data.train, rows, deal, scheme.name != "pathological", fewest)


def _free_rows(train: Annotations) -> Rows:
    """Return the rows that the source does not hold out for validation."""
    return np.arange(len(train)) if train.held_out is None else np.flatnonzero(~train.held_out)


def _count_sites(sites: tuple[str, ...]) -> int:
    if not sites:
        raise UsageError(
            "partition=natural needs data that names its clients: a folder for each site, "
            "a client column (dataset.client_column=NAME), or client_train in an .npz file."
        )
    return len(sites)


def _test_in_pool(
    pool: Split, parts: list[Rows], settings: Settings
) -> tuple[list[Rows], list[Rows]]:
    if settings.folds is None:
        return _hold_out(pool, parts, settings.partition.test_share, settings.seed, Use.TESTED)
    identities = identities_of(pool)
    if (subjects := len(np.unique(identities["group"]))) < settings.folds:
        raise UsageError(
            f"folds={settings.folds} is more than the {subjects} subjects in the data."
        )
    if (seen := np.count_nonzero(identities["use"] < Use.TESTED)) > 0:
        raise UsageError(
            f"folds={settings.folds} tests every example, and init={settings.init} has learnt from "
            f"{seen} of them. Leave out one of the two."
        )
    is_test = folds_of(pool, settings.folds) == settings.fold
    return [rows[~is_test[rows]] for rows in parts], [rows[is_test[rows]] for rows in parts]


def _hold_out(
    split: Split, parts: list[Rows], share: float, seed: int, use: Use
) -> tuple[list[Rows], list[Rows]]:
    """Set a share of each client's rows aside for `use`. One row always stays for training."""
    purpose, sizes = "test" if use == Use.TESTED else "validation", list(map(len, parts))
    if split.identities is None:  # a benchmark, whose rows never change
        held = [
            random_stream(seed, purpose, client=client).permutation(size)
            < min(round(share * size), size - 1)
            for client, size in enumerate(sizes)
        ]
    else:
        # For all clients at once, since two of them may hold examples of one subject.
        rows, clients = np.concatenate(parts), np.repeat(np.arange(len(parts)), sizes)
        identities, salt = split.identities[rows], derive_seed(seed, purpose)
        is_held = hold_out(identities, split.labels[rows], clients, share, use, salt)
        held = np.split(is_held, np.cumsum(sizes)[:-1])
    pairs = list(zip(parts, held, strict=True))
    return [rows[~is_held] for rows, is_held in pairs], [rows[is_held] for rows, is_held in pairs]
