"""Deals rows out to clients.

A drawn scheme only decides a table of how many rows of each class each client gets. Dealing the
training rows, matching the test rows to them and holding out validation rows are common to all.
"""

import heapq
import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.flower_partitioners import deal_by_flower, takes_clients
from fedweave.datasets.groups import check_groups
from fedweave.datasets.images import ImageSet, Labels, Split
from fedweave.datasets.partition import Partition, Rows
from fedweave.datasets.partition_file import read_partition_file
from fedweave.datasets.sources import load_dataset
from fedweave.errors import UsageError
from fedweave.seeding import random_stream
from fedweave.settings.inputs import (
    MOST_CLIENTS,
    OWN_SOURCES,
    Dirichlet,
    FromFile,
    FromFlower,
    Iid,
    Natural,
    Pathological,
)
from fedweave.settings.run import Settings

Table = NDArray[np.int64]
"""Row counts, classes × clients."""

MOST_NAMED_SKIPS = 20

log = logging.getLogger(__name__)


def make_partition(data: ImageSet, settings: Settings) -> Partition:
    scheme, classes, seed = settings.partition, len(data.classes), settings.seed
    check_clients(settings.clients)
    if settings.dataset.is_on_devices:
        return Partition(*[[np.empty(0, np.int64)] * settings.clients] * 3)
    check_groups(scheme, settings.clients, data.shape)
    train = data.train.first(settings.dataset.train_limit)
    test = data.test.first(settings.dataset.test_limit)
    if settings.dataset.name in OWN_SOURCES:
        _warn_of_gaps(data, train)
    if isinstance(scheme, FromFile):
        given = _from_file(Path(scheme.path), data, train.labels, test.labels)
    else:
        given = {"train": _deal_training_rows(data, train, scheme, settings)}

    def follow(split: Split, rows: Rows, kind: str) -> list[Rows]:
        """Deal `rows` to the clients that train on their like."""
        if isinstance(scheme, Natural) and split.sites is not None:
            return _by_site(split.sites, rows, len(data.sites))
        held = count_classes(train.labels, given["train"], classes)
        stream = random_stream(seed, f"{kind} rows")
        return [rows[hand] for hand in deal_in_proportion(split.labels[rows], held, stream, kind)]

    if "test" not in given:
        given["test"] = follow(test, np.arange(len(test)), "test")
    if train.held_out is not None and settings.validation and not isinstance(scheme, FromFile):
        given["validation"] = follow(train, np.flatnonzero(train.held_out), "validation")
    if "validation" not in given:
        given["train"], given["validation"] = hold_out(given["train"], settings.validation, seed)
    return Partition(**given)


def fixed_clients(settings: Settings) -> tuple[int, str] | None:
    """If the partition decides the number of clients: that number, and what says so."""
    match scheme := settings.partition:
        case FromFile(path=path):
            return len(read_partition_file(Path(path))["train"]), path
        case Natural():
            return len(_sites(load_dataset(settings.dataset))), "the natural partition"
        case FromFlower() if not takes_clients(scheme):
            data = load_dataset(settings.dataset)
            train = data.train.first(settings.dataset.train_limit)
            return len(_deal_training_rows(data, train, scheme, settings)), scheme.partitioner
    return None


def check_clients(clients: int) -> None:
    if clients > MOST_CLIENTS:
        raise UsageError(f"clients={clients} is more than the limit of {MOST_CLIENTS}.")


def _warn_of_gaps(data: ImageSet, train: Split) -> None:
    for reason in data.skipped[:MOST_NAMED_SKIPS]:
        log.warning("Skipped: %s.", reason)
    if len(data.skipped) > MOST_NAMED_SKIPS:
        log.warning("%d images are skipped in all.", len(data.skipped))
    present, used = (len(np.unique(split.labels)) for split in (data.train, train))
    if used < present:
        log.warning("dataset.train_limit leaves only %d of the %d classes.", used, present)
    elif present == 1:
        log.warning("All training images are of one class, so there is nothing to learn.")


def _deal_training_rows(
    data: ImageSet,
    train: Split,
    scheme: Dirichlet | Iid | Pathological | Natural | FromFlower,
    settings: Settings,
) -> list[Rows]:
    rows = np.arange(len(train)) if train.held_out is None else np.flatnonzero(~train.held_out)
    if isinstance(scheme, Natural):
        sites = _sites(data)
        assert train.sites is not None
        return _by_site(train.sites, rows, len(sites))
    if isinstance(scheme, FromFlower):
        return deal_by_flower(scheme, train, rows, settings.clients, settings.seed)
    labels, stream = train.labels[rows], random_stream(settings.seed, "partition")
    sizes = np.bincount(labels, minlength=len(data.classes))
    table = draw_table(scheme, sizes, settings.clients, stream)
    return [rows[hand] for hand in deal(labels, table, stream)]


def _sites(data: ImageSet) -> tuple[str, ...]:
    if not data.sites:
        raise UsageError(
            "partition=natural needs data that names its clients: a folder for each site, "
            "a client column (dataset.client_column=NAME), or client_train in an .npz file."
        )
    return data.sites


def _by_site(sites: Labels, rows: Rows, count: int) -> list[Rows]:
    edges = np.bincount(sites[rows], minlength=count).cumsum()
    return np.split(rows[np.argsort(sites[rows], kind="stable")], edges[:-1])


def draw_table(
    scheme: Dirichlet | Iid | Pathological,
    class_sizes: NDArray[np.int64],
    clients: int,
    stream: np.random.Generator,
) -> Table:
    """A table that gives out every row and leaves no client empty."""
    if clients > class_sizes.sum():
        raise UsageError(
            f"clients={clients} is more than the {class_sizes.sum()} training images. "
            "Use fewer clients or more images."
        )
    match scheme:
        case Dirichlet(alpha=alpha):
            shares = stream.dirichlet(np.full(clients, alpha), size=len(class_sizes))
            table = np.stack(
                [_apportion(*pair, stream) for pair in zip(class_sizes, shares, strict=True)]
            )
            return _fill_empty_clients(table)
        case Pathological(classes_per_client=classes_per_client):
            return _pathological_table(class_sizes, clients, classes_per_client, stream)
        case Iid():
            labels = stream.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
            hands = np.array_split(np.arange(len(labels)), clients)
            return count_classes(labels, hands, len(class_sizes))


def _pathological_table(
    class_sizes: NDArray[np.int64], clients: int, per_client: int, stream: np.random.Generator
) -> Table:
    present = np.flatnonzero(class_sizes)
    setting = f"partition.classes_per_client={per_client}"
    if per_client > len(present):
        raise UsageError(f"{setting} is more than the {len(present)} classes in the data.")
    if per_client * clients < len(present):
        raise UsageError(
            f"{setting} with clients={clients} covers only {per_client * clients} of the "
            f"{len(present)} classes. Raise one of them."
        )
    holds = np.zeros((len(class_sizes), clients), bool)
    holders = np.zeros(len(present))
    for client in range(clients):
        # The classes with the fewest holders so far, ties broken at random.
        chosen = np.argsort(holders + stream.random(len(present)))[:per_client]
        holders[chosen] += 1
        holds[present[chosen], client] = True
    if (class_sizes[present] < holders).any():
        raise UsageError(
            f"{setting} with clients={clients} shares a class among more clients than it has "
            f"images (the rarest has {class_sizes[present].min()}). Lower one of them."
        )
    return np.stack([_apportion(*pair, stream) for pair in zip(class_sizes, holds, strict=True)])


def _apportion(total: int, weights: NDArray[np.generic], stream: np.random.Generator) -> Rows:
    """Whole numbers that sum to `total`, each less than one away from its exact share."""
    edges = np.cumsum(weights, dtype=np.float64)
    if edges[-1] == 0:
        return np.zeros(len(weights), np.int64)
    # The random offset makes the rounding fair to small shares; it stays clear of 0 and 1 so
    # that float error cannot move an exact share.
    offset = stream.uniform(1e-6, 1 - 1e-6)
    ends: Rows = np.floor(edges / edges[-1] * total + offset).astype(np.int64)
    return np.diff(ends, prepend=0)


def _fill_empty_clients(table: Table) -> Table:
    """Give each empty client one row of the largest, where redrawing might never end."""
    sizes = table.sum(axis=0)
    largest_first = [(-int(size), client) for client, size in enumerate(sizes)]
    heapq.heapify(largest_first)
    for client in np.flatnonzero(sizes == 0):
        negated_size, donor = largest_first[0]
        heapq.heapreplace(largest_first, (negated_size + 1, donor))
        label = table[:, donor].argmax()
        table[label, donor] -= 1
        table[label, client] += 1
    return table


def count_classes(labels: Labels, hands: list[Rows], classes: int) -> Table:
    return np.stack([np.bincount(labels[rows], minlength=classes) for rows in hands], axis=1)


def deal(labels: Labels, table: Table, stream: np.random.Generator) -> list[Rows]:
    clients = table.shape[1]
    owners = np.full(len(labels), clients)  # a last hand takes what the table leaves
    for label, counts in enumerate(table):
        rows = stream.permutation(np.flatnonzero(labels == label))
        owners[rows[: counts.sum()]] = np.repeat(np.arange(clients), counts)
    return np.split(np.argsort(owners, kind="stable"), table.sum(axis=0).cumsum())[:clients]


def deal_in_proportion(
    labels: Labels, held: Table, stream: np.random.Generator, kind: str = "test"
) -> list[Rows]:
    """Share out each class's rows as `held` shares out that class."""
    sizes = np.bincount(labels, minlength=len(held))
    table = np.stack([_apportion(*pair, stream) for pair in zip(sizes, held, strict=True)])
    if left_out := len(labels) - table.sum():
        log.warning("%d %s images are left out: no client trains on their class.", left_out, kind)
    return deal(labels, table, stream)


def hold_out(hands: list[Rows], share: float, seed: int) -> tuple[list[Rows], list[Rows]]:
    """Split each client's rows into training and validation. One row always stays for training."""
    train, validation = [], []
    for client, rows in enumerate(hands):
        is_held = draw_held_out(len(rows), share, seed, client)
        train.append(rows[~is_held])
        validation.append(rows[is_held])
    return train, validation


def draw_held_out(rows: int, share: float, seed: int, client: int) -> NDArray[np.bool_]:
    count = min(round(share * rows), rows - 1)
    return random_stream(seed, "validation", client=client).permutation(rows) < count


def _from_file(
    path: Path, data: ImageSet, train_labels: Labels, test_labels: Labels
) -> dict[str, list[Rows]]:
    given = read_partition_file(path)
    for split, hands in given.items():
        size, limit = (
            (len(data.test), len(test_labels))
            if split == "test"
            else (len(data.train), len(train_labels))
        )
        highest = max(rows.max(initial=0) for rows in hands)
        if highest >= size:
            raise UsageError(
                f'{path}: "{split}" names row {highest}, but the data has rows 0 to {size - 1}. '
                "Was the file made for another data set?"
            )
        given[split] = [rows[rows < limit] for rows in hands]
    if not any(map(len, given["train"])):
        raise UsageError(f"{path} gives no client any training row within the data set's limits.")
    return given
