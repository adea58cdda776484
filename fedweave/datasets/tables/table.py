"""Defines a table: its typed columns, and what is known of each row. It knows nothing of scales."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.names import folded

Kind = Literal["number", "date", "category", "code"]
"""How a column is read. A code is a category in which `NA` and `-` are names like any other."""

Selection = NDArray[np.int64] | NDArray[np.bool_] | slice


@dataclass(frozen=True)
class Column:
    """A value for each row.

    Numbers are float64, with NaN where one is missing. So are dates, as days since 1970.
    Categories are int64 positions in `names`, with −1 where one is missing.
    """

    kind: Kind
    values: NDArray[Any]
    names: tuple[str, ...] = ()

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("category", "code")

    @property
    def is_missing(self) -> NDArray[np.bool_]:
        return self.values < 0 if self.is_categorical else np.isnan(self.values)

    def take(self, rows: Selection) -> Self:
        return type(self)(self.kind, self.values[rows], self.names)


@dataclass(frozen=True)
class Targets:
    """What is to be predicted: int64 [n] classes, float32 [n, k] labels, or float64 [n, k]."""

    task: Literal["classes", "labels", "regression"]
    names: tuple[str, ...]  # of the classes, the labels or the numeric targets
    values: NDArray[Any]

    def take(self, rows: Selection) -> Self:
        return type(self)(self.task, self.names, self.values[rows])


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]  # the features, in the order of the file
    targets: Targets
    splits: NDArray[np.str_]  # train, validation or test; all train if the data names none
    sites: Column | None = None  # only a test row may lack its site
    subjects: Column | None = None
    date_orders: dict[str, str] = field(default_factory=dict)  # as `dataset.types` would say them
    absent: tuple[str, ...] = ()  # the features that were asked for, and that no file has
    files: Column | None = None  # each row's file
    lines: NDArray[np.int64] | None = None  # and its number there, as a spreadsheet shows it

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {name: column.kind for name, column in self.columns.items()}

    def take(self, rows: Selection) -> Self:
        return type(self)(
            {name: column.take(rows) for name, column in self.columns.items()},
            self.targets.take(rows),
            self.splits[rows],
            self.sites and self.sites.take(rows),
            self.subjects and self.subjects.take(rows),
            self.date_orders,
            self.absent,
            self.files and self.files.take(rows),
            None if self.lines is None else self.lines[rows],
        )


def column_key(name: str) -> str:
    """Return a key that `Blood Pressure` and `blood_pressure` share, but not `CD4+` and `CD4-`."""
    return re.sub(r"(?<=\d)[\s_.-]+(?=\d)|([\s_]+|(?<=\w)[.-](?=\w))", _joint, folded(name))


def _joint(found: re.Match[str]) -> str:
    return "" if found[1] else "_"


def common_kind(kinds: Iterable[Kind]) -> Kind:
    """Return the kind to read a column by, where sites took it differently."""
    return max(kinds, key=get_args(Kind).index)
