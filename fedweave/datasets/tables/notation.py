"""Settles which of two notations a column is in, where its own cells fit both."""

import shlex
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from fedweave.core.settings.inputs import UNTIL, DatasetSettings
from fedweave.datasets.tables.cells import Cells, Floats, Mask
from fedweave.datasets.tables.table import column_key
from fedweave.errors import UsageError


def declared_type(name: str, settings: DatasetSettings) -> str | None:
    """Return what `dataset.types` says of a column, apart from its last year."""
    return _declared(name, settings).partition(UNTIL)[0] or None


def declared_last_year(name: str, settings: DatasetSettings) -> int | None:
    year = _declared(name, settings).partition(UNTIL)[2]
    return int(year) if year else None


def _declared(name: str, settings: DatasetSettings) -> str:
    key = column_key(name)
    return next((v for each, v in (settings.types or {}).items() if column_key(each) == key), "")


def how_to_declare(name: str, value: str, settings: DatasetSettings) -> str:
    """Return the key that declares this as well, ready for a shell."""
    given = (settings.types or {}).items()
    types = {each: v for each, v in given if column_key(each) != column_key(name)} | {name: value}
    listed = ",".join(f"{each}:{value}" for each, value in types.items())
    return shlex.quote(f"dataset.types={{{listed}}}")


class Readings:
    """The values that a file's column has in each of two notations, with NaN where it has none."""

    NAMES: ClassVar[tuple[str, str]]
    QUESTION: ClassVar[str]
    MAY_MIX: ClassVar[bool]  # whether one column may hold both notations

    def __init__(self, cells: Cells, first: Floats, second: Floats) -> None:
        self.cells = cells
        self.first, self.second = first, second
        self.is_valid: Mask = np.isfinite(first) | np.isfinite(second)
        self.is_wrong: Mask = cells.has_quantity & ~self.is_valid

    @classmethod
    def of(cls, cells: Cells) -> Self:
        raise NotImplementedError

    @cached_property
    def shown(self) -> set[str]:
        """The notations of the cells that fit only one."""
        others = zip(self.NAMES, (self.second, self.first), strict=True)
        return {name for name, other in others if (self.is_valid & np.isnan(other)).any()}

    def usual(self) -> set[str]:
        """Return the notation that goes without saying for such a column, if one does."""
        return set()

    def values(self, others: Sequence[Self], settings: DatasetSettings) -> Floats:
        """Return each text's value. `others` is the same column in all the files."""
        either = np.where(np.isnan(self.first), self.second, self.first)
        is_open = np.isfinite(self.first + self.second) & (self.first != self.second)
        if len(self.shown) > 1 and not self.MAY_MIX:
            one, other = (self.is_valid & np.isnan(each) for each in (self.first, self.second))
            raise UsageError(
                f"{self.cells.where(one)}. {self.cells.where(other)}. Write them all alike."
            )
        if not is_open.any():
            return either
        if len(found := self._notations(others, settings)) != 1:
            year = declared_last_year(self.cells.name, settings)
            until = f"{UNTIL}{year}" if year else ""
            keys = (how_to_declare(self.cells.name, name + until, settings) for name in self.NAMES)
            raise UsageError(
                f"{self.cells.where(is_open)}, and nothing tells {self.QUESTION}. "
                f"Add {' or '.join(keys)}."
            )
        return np.where(is_open, self.first if self.NAMES[0] in found else self.second, either)

    def _notations(self, others: Sequence[Self], settings: DatasetSettings) -> set[str]:
        """Ask the column, the key, the file, and the column in files that were saved alike."""
        sheet, kind = self.cells.sheet, type(self)
        declared = {str(declared_type(self.cells.name, settings))} & set(self.NAMES)
        if self.shown or declared:
            return self.shown if len(self.shown) == 1 else declared
        if kind not in sheet.habits:
            columns = map(self.of, sheet.columns.values())
            sheet.habits[kind] = {n for c in columns if not c.is_wrong.any() for n in c.shown}
        habits, usual = sheet.habits[kind], self.usual()
        if habits:
            return habits & usual if usual else habits
        alike = (each for each in others if each.cells.sheet.separator == sheet.separator)
        return usual or {name for each in alike for name in each.shown}
