"""Decides whether a column holds numbers, dates or categories, and reads it as such."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import cast

import numpy as np

from fedweave.core.settings.inputs import COLUMN_TYPES, UNTIL, DatasetSettings
from fedweave.datasets.names import bare, some_of, spelling_key
from fedweave.datasets.notes import how_to_ignore, note, warn
from fedweave.datasets.tables.cells import MISSING, Floats, Mask, Stack, matches, spread
from fedweave.datasets.tables.dates import LAST_SHORT_YEAR, Dates
from fedweave.datasets.tables.limits import MOST_CATEGORIES
from fedweave.datasets.tables.notation import (
    Readings,
    declared_last_year,
    declared_type,
    how_to_declare,
)
from fedweave.datasets.tables.numbers import Numbers
from fedweave.datasets.tables.table import Column, Kind
from fedweave.errors import UsageError

FEW_GRADES = 10  # so many numbers may be grades beside words, as in 1, 2, 3, more
NO_TYPO = 0.05  # words in this share of the rows are meant
CODE_NAME = re.compile(
    r".*(zip|zipcode|postcode|postalcode|icd(9|10|11)?(cm)?(code)?)|plz|(ms|apr)?(drg|cpt)(code)?"
)
TITRE = "[<>]?1:(" + "|".join(str(first << n) for first in (1, 5, 25) for n in range(12)) + ")"
SENTINELS = (-999, -9999, -99999)


def category_name(text: str, exact: bool | None = None) -> str:
    """Return the name that a tidy cell has at every site, whatever its letter case."""
    return text if exact else str(spelling_key(text)[1])


class RawColumn:
    """One column through all the files, whose kind may still be open."""

    def __init__(self, stack: Stack, settings: DatasetSettings) -> None:
        self.stack, self.settings = stack, settings
        self.name = stack[0].name
        declared = declared_type(self.name, settings)
        self.declared = cast(Kind | None, COLUMN_TYPES.get(declared or ""))
        self.last_year = declared_last_year(self.name, settings)

    @cached_property
    def numbers(self) -> list[Numbers]:
        return [Numbers.of(cells) for cells in self.stack]

    @cached_property
    def dates(self) -> list[Dates]:
        return [Dates.of(cells, self.last_year or LAST_SHORT_YEAR) for cells in self.stack]

    @property
    def is_empty(self) -> bool:
        return all(cells.matches(MISSING).all() for cells in self.stack)

    @cached_property
    def kind(self) -> Kind:
        """The kind that most cells speak for. Reading then refuses those that do not fit."""
        if self.declared:
            return self.declared
        given = self._rows([cells.has_quantity for cells in self.stack])
        numeric = self._rows([each.is_valid for each in self.numbers])
        if numeric < given and self._are_dates(given):
            return "date"
        return "number" if given and self._are_numbers(numeric, given) else self.kind_of_names

    @cached_property
    def kind_of_names(self) -> Kind:
        """Tell `NA` beside `EU`, and `-` beside `+`, from missing values."""

        def has(pattern: str) -> bool:
            return any(cells.matches(pattern).any() for cells in self.stack)

        are_codes = all(c.matches(f"{MISSING}|(?-i:[A-Z]{{2,5}})").all() for c in self.stack)
        is_region = has("(?-i:NA)") and are_codes and has("EU|EMEA|APAC|LATAM|SA|AS|AF|ZA|US|DE")
        return "code" if is_region or (has("-") and has(r"\++")) else "category"

    def read(self, kind: Kind) -> Column:
        if kind == "number":
            return Column(kind, self._numbers())
        if kind == "date":
            return Column(kind, self._dates())
        column = self.categories(kind)
        if len(column.names) > MOST_CATEGORIES:
            raise UsageError(
                f"The column {self.name!r} has {len(column.names):,} categories, and the limit is "
                f"{MOST_CATEGORIES:,}. Add {how_to_ignore(self.name, self.settings)}."
            )
        return column

    def categories(self, kind: Kind = "category") -> Column:
        missing = "" if kind == "code" else MISSING
        named = [
            np.where(cells.matches(missing), "", np.array(names, object)).tolist()
            for cells, names in zip(self.stack, self._names, strict=True)
        ]
        names = sorted({name for each in named for name in each if name})
        number = {name: at for at, name in enumerate(names)}
        codes = (np.array([number.get(name, -1) for name in each], np.int64) for each in named)
        return Column(kind, spread(self.stack, codes), tuple(names))

    def describe(self, kind: Kind) -> str:
        """Say how the column is taken, in words that columns of one sort share."""
        if kind == "number":
            given = (each for each in self.numbers if each.is_valid.any())
            commas = any("decimal_comma" in each.shown for each in self.numbers)
            how = next((each.how for each in given if each.how != "numbers"), "numbers")
            return how + " with decimal commas" * commas + "".join(f" in {u}" for u in self._units)
        if kind == "date":
            return "dates" + "".join(f", {each.replace('_', ' ')}" for each in self.date_orders)
        return "categories" + ", with NA and - as names" * (kind == "code")

    @property
    def date_orders(self) -> list[str]:
        return sorted({name for each in self.dates for name in each.shown})

    @cached_property
    def _names(self) -> list[list[str]]:
        exact = self.settings.exact_names
        return [[category_name(text, exact) for text in cells.words] for cells in self.stack]

    @cached_property
    def _units(self) -> dict[str, str]:
        """Each unit, with where it is first written."""
        return {
            unit: each.cells.where(np.array(each.units.to_pylist()) == unit)
            for each in self.numbers
            if each.units is not None
            for unit in each.units.filter(each.is_valid).unique().to_pylist()[:FEW_GRADES]
            if unit
        }

    def _rows(self, masks: Sequence[Mask]) -> int:
        return sum(int(c.counts[mask].sum()) for c, mask in zip(self.stack, masks, strict=True))

    def _are_dates(self, given: int) -> bool:
        if not any(cells.has_digits for cells in self.stack):
            return False
        pairs = zip(self.dates, self.numbers, strict=True)
        only_dates = self._rows([day.is_valid & ~number.is_valid for day, number in pairs])
        dates = self._rows([each.is_valid for each in self.dates])
        return 2 * dates > given and only_dates > NO_TYPO * given

    def _are_numbers(self, numeric: int, given: int) -> bool:
        titres = self._rows([cells.matches(TITRE) for cells in self.stack])
        if titres and titres == self._rows([cells.matches(r".*\d.*") for cells in self.stack]):
            return False  # 1:40 is no time here
        if CODE_NAME.fullmatch(bare(self.name)) or (
            any(cells.matches(r"0\d{2,}").any() for cells in self.stack)
            and all(cells.matches(r"\d+")[cells.has_quantity].all() for cells in self.stack)
        ):
            return False
        is_exact = [each.is_valid & ~np.asarray(each.is_bound) for each in self.numbers]
        if self._rows(is_exact) == given:
            return True
        exact = [np.fmin(n.first, n.second)[m] for n, m in zip(self.numbers, is_exact, strict=True)]
        if (distinct := len(np.unique(np.concatenate(exact)))) > FEW_GRADES:
            return numeric > given / 5
        if numeric == given:  # `<30` beside `>=30` is a category
            return distinct > 2
        has_decimals = any(each.shown for each in self.numbers)
        words = {t for n in self.numbers for t in n.cells.texts.filter(n.is_wrong).to_pylist()}
        are_grades = given - numeric >= max(3 * len(words), NO_TYPO * given) and not has_decimals
        return 2 * numeric > given and not are_grades

    def _numbers(self) -> Floats:
        values = self._values(self.numbers, "number")
        self._check_units(values)
        for each in self.numbers:
            if np.any(each.is_bound):
                note(f"In {self.name!r}, a bound such as <0.5 is taken for its number.")
            if each.cells.matches(r"[-+]?(inf(inity)?|∞)").any():
                warn(f"In {self.name!r}, infinity is taken for a missing value.")
        is_outlying = values < max(SENTINELS) / 2
        if is_outlying.any() and np.isin(values[is_outlying], SENTINELS).all():
            warn(f"In {self.name!r}, {values[is_outlying][0]:.0f} is taken for a missing value.")
            values[is_outlying] = np.nan
        return values

    def _dates(self) -> Floats:
        if not self.last_year and any(each.straddles_centuries for each in self.dates):
            declared = declared_type(self.name, self.settings) or "date"
            order = self.date_orders[0] if len(self.date_orders) == 1 else declared
            until = how_to_declare(self.name, f"{order}{UNTIL}{date.today().year}", self.settings)
            raise UsageError(
                f"The years in the column {self.name!r} have two digits, and may be of either "
                f"century. Name the last year that they can mean, as in {until}."
            )
        return self._values(self.dates, "date")

    def _values(self, readings: Sequence[Readings], noun: str) -> Floats:
        for each in (each for each in readings if each.is_wrong.any()):
            raise UsageError(
                f"{each.cells.where(each.is_wrong)}, which is not a {noun}. Correct it, leave it "
                "empty, or list it in dataset.missing. If the column holds categories, add "
                f"{self._as_categories}."
            )
        return spread(self.stack, (each.values(readings, self.settings) for each in readings))

    def _check_units(self, values: Floats) -> None:
        if len(places := list(self._units.values())) > 1:
            raise UsageError(
                f"{places[0]}. {places[1]}. Write them in one unit, or add {self._as_categories}."
            )
        if "%" in self._units:
            masks = (n.is_valid & (n.units is None or matches(n.units, "")) for n in self.numbers)
            if 0 < abs(values[spread(self.stack, masks)]).max(initial=0) < 1:
                raise UsageError(
                    f"{places[0]}, and other rows have fractions without %. Write them all alike."
                )

    def check_spellings(self) -> None:
        """Say which spellings are one category, where a model is yet to be made."""
        spellings = defaultdict(set)
        for cells, names in zip(self.stack, self._names, strict=True):
            for text, name in zip(cells.words, names, strict=True):
                spellings[name].add(text)
        merged = {name: sorted(each) for name, each in spellings.items() if len(each) > 1}
        shown = {name: " = ".join(map(repr, each)) for name, each in merged.items()}
        # Letter case is all that tells the genotypes AA, Aa and aa apart.
        for name in (name for name in merged if re.fullmatch(r"([a-z])\1", name)):
            is_numeral = name == "ii" and not {"i", "iii"}.isdisjoint(spellings)
            if self.settings.exact_names is None and not is_numeral:
                raise UsageError(
                    f"The column {self.name!r} has {' and '.join(merged[name])}. Add "
                    "dataset.exact_names=false if they mean the same, or "
                    "dataset.exact_names=true if they do not."
                )
        if shown:
            note(f"In {self.name!r}, these are one category: {some_of(list(shown.values()))}.")

    @property
    def _as_categories(self) -> str:
        return how_to_declare(self.name, "category", self.settings)
