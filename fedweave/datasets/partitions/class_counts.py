"""Draws how many rows of each class each client gets, and then assigns the rows."""

import heapq

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedweave.core.settings.inputs import Dirichlet, Iid, Pathological
from fedweave.datasets.images import Labels, Rows
from fedweave.errors import UsageError

Counts = NDArray[np.int64]
"""Rows of each class, or of each class and client."""

# To reach partition.min_size, a Dirichlet partition is drawn again within these bounds.
MOST_DRAWS = 100
SHARES_DRAWN = 10**7


def draw_counts(
    scheme: Dirichlet | Iid | Pathological, class_sizes: Counts, clients: int, stream: Generator
) -> Counts:
    """Draw counts of classes × clients that give out every row and leave no client empty."""
    if clients > class_sizes.sum():
        raise UsageError(
            f"clients={clients} is more than the {class_sizes.sum()} training examples. "
            "Use fewer clients or more examples."
        )
    if clients * (scheme.min_size or 1) > class_sizes.sum():
        raise UsageError(
            f"clients={clients} with partition.min_size={scheme.min_size} need more than the "
            f"{class_sizes.sum()} examples that there are. Lower one of them."
        )
    match scheme:
        case Dirichlet(min_size=least):
            for _ in range(max(1, min(MOST_DRAWS, SHARES_DRAWN // clients // len(class_sizes)))):
                counts = _draw_dirichlet(scheme, class_sizes, clients, stream)
                if counts.sum(axis=0).min() >= (least or 0):
                    break
            return _fill_small_clients(counts, least or 1)
        case Pathological(classes_per_client=per_client):
            holds = _choose_classes(class_sizes, clients, per_client, stream)
            return apportion(class_sizes, holds, stream)
        case Iid():
            labels = stream.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
            parts = np.array_split(np.arange(len(labels)), clients)
            return count_classes(labels, parts, len(class_sizes))


def even_counts(class_sizes: Counts, clients: int) -> Counts:
    """Deal the classes out like cards: the clients' sizes and classes differ by one row at most."""
    ends = class_sizes.cumsum()[:, None] + np.arange(clients)[::-1]
    return np.asarray(ends // clients - (ends - class_sizes[:, None]) // clients)


def count_classes(labels: Labels, parts: list[Rows], classes: int) -> Counts:
    return np.stack([np.bincount(labels[rows], minlength=classes) for rows in parts], axis=1)


def apportion(class_sizes: Counts, weights: NDArray[np.generic], stream: Generator) -> Counts:
    """Divide each class in proportion to its weights, to within less than one row per client."""
    counts = np.zeros(weights.shape, np.int64)
    for label, edges in enumerate(np.cumsum(weights, axis=1, dtype=np.float64)):
        if edges[-1]:
            # The random offset makes the rounding fair to small shares; it stays clear of 0 and 1
            # so that float error cannot move an exact share.
            offset = stream.uniform(1e-6, 1 - 1e-6)
            ends = np.floor(edges / edges[-1] * class_sizes[label] + offset)
            counts[label] = np.diff(ends, prepend=0)
    return counts


def assign_rows(rows: Rows, labels: Labels, counts: Counts, stream: Generator) -> list[Rows]:
    """Give each client as many random `rows` of each label as `counts` says."""
    clients = counts.shape[1]
    owners = np.full(len(rows), clients)  # one past the last, for the rows that nobody gets
    for label, of_class in enumerate(counts):
        shuffled = stream.permutation(np.flatnonzero(labels == label))
        owners[shuffled[: of_class.sum()]] = np.repeat(np.arange(clients), of_class)
    return group_rows(rows, owners, clients)


def group_rows(rows: Rows, owners: Labels, clients: int) -> list[Rows]:
    ends = np.bincount(owners, minlength=clients).cumsum()
    return np.split(rows[np.argsort(owners, kind="stable")], ends)[:clients]


def _draw_dirichlet(
    scheme: Dirichlet, class_sizes: Counts, clients: int, stream: Generator
) -> Counts:
    concentration = np.full(clients, scheme.alpha)
    if not scheme.balance:
        return apportion(class_sizes, stream.dirichlet(concentration, len(class_sizes)), stream)
    # Yurochkin et al. (2019): a client that has reached the mean size gets no further class.
    counts, held = np.zeros((len(class_sizes), clients), np.int64), np.zeros(clients, np.int64)
    for label in np.flatnonzero(class_sizes):
        has_room = held < class_sizes.sum() / clients
        shares = stream.dirichlet(concentration[has_room], size=1)
        counts[label, has_room] = apportion(class_sizes[label, None], shares, stream)[0]
        held += counts[label]
    return counts


def _choose_classes(
    class_sizes: Counts, clients: int, per_client: int, stream: Generator
) -> NDArray[np.bool_]:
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
            f"examples (the rarest has {class_sizes[present].min()}). Lower one of them."
        )
    return holds


def _fill_small_clients(counts: Counts, least: int) -> Counts:
    """Bring each client up to `least` rows from the largest, where redrawing might never end."""
    sizes = counts.sum(axis=0)
    largest_first = [(-int(size), client) for client, size in enumerate(sizes)]
    heapq.heapify(largest_first)
    for client in np.repeat(np.arange(len(sizes)), np.maximum(least - sizes, 0)):
        negated_size, donor = largest_first[0]
        heapq.heapreplace(largest_first, (negated_size + 1, donor))
        # A class that it has already, if the donor has one, keeps its skew.
        in_common = counts[:, donor] * (counts[:, client] > 0)
        label = (in_common if in_common.any() else counts[:, donor]).argmax()
        counts[label, donor] -= 1
        counts[label, client] += 1
    return counts
