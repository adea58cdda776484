"""Who holds which labels, as a table and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedweave.comparisons.reports.findings import Table
from fedweave.comparisons.reports.formats import render
from fedweave.core.settings.inputs import FromFile, Natural
from fedweave.core.settings.run import Settings
from fedweave.core.settings.values import shorten
from fedweave.datasets.images import ImageSet
from fedweave.datasets.partitions.groups import group_of
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partition_file import read_client_names
from fedweave.datasets.partitions.partitioners import newcomers_of
from fedweave.datasets.strata import count_holdings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CLASS_COLUMNS = 12
MOST_NAMED_CLASSES = 30
MOST_CLIENTS_IN_ORDER = 100
LONGEST_NAME = 30


@dataclass(frozen=True)
class Holdings:
    classes: tuple[str, ...]
    partition: Partition
    train: NDArray[np.int64]  # classes × clients
    notes: dict[str, Sequence[object]]  # further columns, with a cell for each client

    @classmethod
    def of(cls, data: ImageSet, partition: Partition, settings: Settings) -> Self:
        classes, counts = count_holdings(data, partition.train)
        clients, scheme = len(partition.train), settings.partition
        notes: dict[str, Sequence[object]] = {}
        if isinstance(scheme, Natural):
            notes["site"] = data.sites
        if isinstance(scheme, FromFile) and (names := read_client_names(Path(scheme.path))):
            notes["name"] = names
        if len(scheme.group_sizes) > 1:
            notes["group"] = [group_of(client, clients, scheme) for client in range(clients)]
        if newcomers := newcomers_of(settings):
            notes["newcomer"] = ["yes" if client in newcomers else "." for client in range(clients)]
        return cls(classes, partition, counts, notes)

    def table(self) -> str:
        """List each client's split sizes and its training examples by class, label or range."""
        by_class = len(self.classes) <= MOST_CLASS_COLUMNS
        header = ["client", *self.notes, "train", "validation", "test"]
        header += self.classes if by_class else ["classes", "most held"]
        splits = (self.partition.train, self.partition.validation, self.partition.test)
        sizes = np.array([[len(rows) for rows in split] for split in splits])
        lines = []
        for client, (size, counts) in enumerate(zip(sizes.T, self.train.T, strict=True)):
            notes = [cells[client] for cells in self.notes.values()]
            lines.append([client, *notes, *size, *self._held(counts)])
        blanks = [""] * len(self.notes)
        lines.append(["all", *blanks, *sizes.sum(1), *self._held(self.train.sum(1))])
        return render(Table(header, [list(map(str, line)) for line in lines], text_columns=0))

    def _held(self, counts: NDArray[np.int64]) -> list[object]:
        if len(counts) <= MOST_CLASS_COLUMNS:
            return [count or "." for count in counts]
        largest = [label for label in np.argsort(-counts, kind="stable")[:3] if counts[label]]
        most_held = ", ".join(f"{self.classes[label]} {counts[label]}" for label in largest)
        return [np.count_nonzero(counts), most_held]


def holdings_plot(classes: Sequence[str], counts: ArrayLike, sites: Sequence[str] = ()) -> "Figure":
    """Plot who holds which labels, from `counts` of clients × classes."""
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    held, along = np.transpose(counts), "client"
    if held.shape[1] > MOST_CLIENTS_IN_ORDER:
        held = held[:, np.lexsort((-held.max(axis=0), held.argmax(axis=0)))]
        along = "clients, sorted by their commonest class"
    # The square root keeps small holdings visible beside large ones.
    shades = PowerNorm(0.5, vmin=0)
    cells = axes.imshow(held, cmap="Blues", norm=shades, aspect="auto", interpolation="nearest")
    axes.set(xlabel=along, ylabel="class")
    axes.xaxis.set_major_locator(MaxNLocator(20, integer=True))
    if len(classes) <= MOST_NAMED_CLASSES:
        axes.set_yticks(range(len(classes)), classes, parse_math=False)
    if 0 < len(sites) <= MOST_NAMED_CLASSES:
        names = [shorten(name, LONGEST_NAME) for name in sites]
        axes.set_xticks(range(len(sites)), names, parse_math=False, rotation=30, ha="right")
    figure.colorbar(cells, label="training examples")
    return figure
