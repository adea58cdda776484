"""Finds the columns of a table that give its targets, sites, splits and subjects."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.listing import Entry
from fedweave.datasets.names import bare, is_split, some_of, split_named
from fedweave.datasets.notes import note, warn
from fedweave.datasets.sources.columns import SITE_NAME, USUAL_NAMES
from fedweave.datasets.sources.subjects import subject_columns, with_subjects
from fedweave.datasets.tables.cells import MISSING, Cells, Sheet, number_texts, spread
from fedweave.datasets.tables.files import Origin
from fedweave.datasets.tables.kinds import RawColumn
from fedweave.datasets.tables.notation import declared_type
from fedweave.datasets.tables.pressures import PARTS
from fedweave.datasets.tables.table import Column, Targets, column_key
from fedweave.errors import UsageError

# In a table, a `category` or a `diagnosis` is as often a feature, unless nothing plainer is there.
TARGET_NAMES = ("label", "labels", "target", "class", "y", "outcome", "diagnosis")
SPLIT_FLAG = re.compile(r"is(train|training|test|val|valid|validation)")
# An identifier with one of these names is of a subject, if it recurs.
OWNER = re.compile(r"(user|customer|student|pupil|member|employee|pt|p|sub|record|usubj)?_?id")
# So is one with these, if it has so many values that it cannot name kinds of things.
PERSON = re.compile(
    r"(full|last|sur|family|nach)?name|nom|e?mail|ssn|(tele)?phone(number)?|ipp"
    r"|(patienten|probanden|paciente|nhs)(id|no|nr|number|nummer)"
)
FEWEST_PERSONS = 20
LISTED = 20


class Roles:
    """Hands out the columns of a table's files. Those that nobody takes are features."""

    def __init__(self, sheets: Sequence[Sheet], settings: DatasetSettings) -> None:
        self.sheets, self.settings = sheets, settings
        self.headings: dict[str, str] = {}  # by `column_key`
        for sheet in sheets:
            self.headings = self.headings | {
                key: cells.name for key, cells in sheet.columns.items() if key not in self.headings
            }
        given = (settings.client_column, settings.split_column, settings.group_column)
        self.taken = {column_key(name) for name in (*given, *(settings.ignore or ())) if name}

    @property
    def free(self) -> list[str]:
        return [name for key, name in self.headings.items() if key not in self.taken]

    def column(self, name: str) -> RawColumn:
        return RawColumn([sheet[name] for sheet in self.sheets], self.settings)

    def absent(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if column_key(name) not in self.headings)

    def named(self, name: str, key: str) -> str:
        """Return the heading that a key names."""
        if column_key(name) not in self.headings:
            listed = some_of([repr(each[:40]) for each in self.headings.values()], LISTED)
            raise UsageError(
                f"{self.sheets[0].name} has no column {name}, only {listed}. Correct dataset.{key}."
            )
        return self.headings[column_key(name)]

    def check_keys(self) -> None:
        """Refuse a misspelt column in a key. One that this site merely lacks is no error."""
        for key in ("types", "missing", "ignore"):
            names = getattr(self.settings, key) or ()
            for name in self.absent(names):
                if Path(name).suffix[1:].isalpha() or name == "blank_subjects":
                    continue  # a file, or a doubt
                if not self.absent([f"{name} ({PARTS[0]})"]):
                    continue  # a blood pressure, which has been split
                if close := get_close_matches(name, self._guessable, n=1, cutoff=0.8):
                    raise UsageError(
                        f"dataset.{key} names {name!r}, and there is no such column. "
                        f"Did you mean {close[0]!r}?"
                    )
                warn(f"dataset.{key} names {name!r}, and there is no such column.")

    def take(self, name: str) -> RawColumn:
        self.taken.add(column_key(name))
        return self.column(name)

    def target_names(self) -> list[str]:
        names = [each for name in self.settings.label_columns for each in self._vector(name)]
        for name in names:
            if column_key(name) in self.taken:
                raise UsageError(f"The target {name!r} is named by another key too. Change one.")
        names = names or [name for name in self.free if bare(name) in TARGET_NAMES]
        if not self.settings.label_columns and len(names) != 1:
            names = [name for name in names if bare(name) in TARGET_NAMES[:3]]
            if len(names) != 1:
                raise UsageError(
                    f"Name the column to predict with dataset.label_column. {self.sheets[0].name} "
                    f"has {some_of([repr(each[:40]) for each in self.free], LISTED)}."
                )
        for name in (name for name in names if not self.absent([f"{name} (2)"])):
            raise UsageError(f"{self.sheets[0].name} has two columns {name!r}. Rename one.")
        self.taken |= set(map(column_key, names))
        return names

    def splits(self, origins: Sequence[Origin]) -> NDArray[np.str_]:
        chosen = self.settings.split_column
        found = [self.named(chosen, "split_column")] if chosen else self._guessable
        name = next((name for name in found if chosen or self._holds_splits(name)), None)
        if name:
            self.take(name)
            note(f"The splits are from the column {name!r}.")
        elif any(each.split != "train" for each in origins):
            note("The splits are from the names of the files.")
        stack = [
            sheet[name] if name and name in sheet else sheet.filled("split", origin.split)
            for sheet, origin in zip(self.sheets, origins, strict=True)
        ]
        return spread(stack, map(_splits_of, stack))

    def sites(self, origins: Sequence[Origin], splits: NDArray[np.str_]) -> Column | None:
        name = self._site_column(has_files=any(each.site for each in origins))
        if not name and not any(each.site for each in origins):
            return None
        stack = [
            sheet[name] if name and name in sheet else sheet.filled(name or "site", origin.site)
            for sheet, origin in zip(self.sheets, origins, strict=True)
        ]
        is_exact = (
            self.settings.exact_names or RawColumn(stack, self.settings).kind_of_names == "code"
        )
        masks = [~cells.matches("" if is_exact or not name else MISSING) for cells in stack]
        is_trained = np.split(splits != "test", np.cumsum(list(map(len, self.sheets)))[:-1])
        for cells, is_given, rows in zip(stack, masks, is_trained, strict=True):
            if (lacking := ~is_given[cells.codes] & rows).any():
                raise UsageError(
                    f"Row {cells.sheet.lines[lacking.argmax()]} of {cells.sheet.name} names no "
                    f"site in the column {cells.name!r}. Fill it in, or remove the row."
                )
        sites = number_texts(stack, masks, bool(self.settings.exact_names))
        origin = f"the column {name!r}" if name else "the names of the files"
        note(f"The {len(sites.names)} sites are from {origin}.")
        return sites

    def subjects(self, targets: Targets, sites: Column | None) -> Column | None:
        settings = self.settings
        if settings.group_column:
            names = [self.named(settings.group_column, "group_column")]
            settings = settings.model_copy(update={"group_column": names[0]})
        else:
            names = subject_columns(self._guessable, settings)
            names = [name for name in names if self._names_subjects(name)]
            if not names and (owner := self._recurring_owner(sites)):
                names, settings = [owner], settings.model_copy(update={"group_column": owner})
        if not names:
            return None
        cells = {name: [t for c in self.take(name).stack for t in c.by_row()] for name in names}
        count = len(targets.values)
        labels = targets.values.tolist() if targets.values.ndim == 1 else [0] * count
        places = map(str, sites.values.tolist()) if sites else [""] * count
        entries = [Entry(label, "train", site) for label, site in zip(labels, places, strict=True)]
        named = [each.subject for each in with_subjects(entries, cells, (), settings, "rows")]
        number = {name: at for at, name in enumerate(sorted(set(named) - {""}))}
        codes = np.array([number.get(name, -1) for name in named], np.int64)
        if not number:
            note(
                f"{some_of(names)} tells no subjects apart within a site or class, and is left out."
            )
        return Column("category", codes, tuple(number)) if number else None

    def _vector(self, name: str) -> list[str]:
        """Return a target's column, or those that were made of its vectors."""
        places = [each for each in self.headings.values() if each.startswith(f"{name}[")]
        return places if places and name not in self.free else [self.named(name, "label_column")]

    @property
    def _guessable(self) -> list[str]:
        """The free columns, but for those that `dataset.types` makes features."""
        return [name for name in self.free if not declared_type(name, self.settings)]

    def _holds_splits(self, name: str) -> bool:
        if bare(name) == "split" or SPLIT_FLAG.fullmatch(bare(name)):
            return True
        stack = [sheet[name] for sheet in self.sheets if name in sheet]
        if any(len(cells.texts) > LISTED for cells in stack):
            return False
        texts = {text for cells in stack for text in cells.words if is_split(text)}
        rows = sum(
            cells.counts[[t in texts for t in cells.words]].sum()
            for cells in stack
            if len(cells.texts)
        )
        return "train" in map(split_named, texts) and 2 * rows > sum(len(c.codes) for c in stack)

    def _site_column(self, has_files: bool) -> str | None:
        if chosen := self.settings.client_column:
            return self.named(chosen, "client_column")
        found = [name for name in self._guessable if SITE_NAME.fullmatch(bare(name))]
        # A bank's `client_id` names a row, and `clinics` counts them.
        rows = sum(map(len, self.sheets))
        found = [
            name
            for name in found
            if 0 < 2 * len(self.column(name).categories().names) <= rows
            and not bare(name).endswith("s")
        ]
        if has_files and any(len(sheet[name].texts) > 1 for name in found for sheet in self.sheets):
            raise UsageError(
                f"Both the files and the column {found[0]!r} may be the sites. Add "
                f"dataset.client_column={found[0]}, or else name the column in dataset.ignore, or "
                "in dataset.types if it is a feature."
            )
        usual = [
            name for name in found if any(bare(name) in each for each in USUAL_NAMES["client"])
        ]
        groupings = {_grouping(self.column(name).categories()) for name in found}
        if len(groupings) > 1 and len(found := usual) != 1:
            raise UsageError(
                f"Several columns of {self.sheets[0].name} may name the sites. "
                "Choose with dataset.client_column=NAME."
            )
        self.taken |= set(map(column_key, found))
        return next(iter(found), None)

    def _names_subjects(self, name: str) -> bool:
        """Tell names from a count such as `persons`, and from yes and no."""
        is_count = bare(name).endswith("s") and not bare(name).endswith("ids")
        return not is_count and all(
            n.how == "numbers" for n in self.column(name).numbers if n.is_valid.any()
        )

    def _recurring_owner(self, sites: Column | None) -> str | None:
        ids = [name for name in self._guessable if OWNER.fullmatch(column_key(name))]
        persons = [name for name in self._guessable if PERSON.fullmatch(bare(name))]
        for name in (*ids, *persons):
            owners = self.column(name).categories()
            if name in persons and len(owners.names) < max(FEWEST_PERSONS, len(owners.values) / 50):
                continue
            within = owners.values + (len(owners.names) * (sites.values + 1) if sites else 0)
            if len(np.unique(within[~owners.is_missing])) < np.count_nonzero(~owners.is_missing):
                return name
        return None


def _splits_of(cells: Cells) -> NDArray[np.str_]:
    named = [split_named(text) or "" for text in cells.words]
    if flag := SPLIT_FLAG.fullmatch(bare(cells.name)):
        yes = str(split_named(flag[1]))
        no = "test" if yes == "train" else "train"
        flags = (cells.matches(r"true|yes|1(\.0)?"), cells.matches(r"false|no|0(\.0)?"))
        named = np.select(flags, (yes, no), "").tolist()
    if "" in named:
        raise UsageError(
            f"{cells.where(np.array(named) == '')}, which is not train, val or test. Correct it, "
            "or name the column in dataset.ignore."
        )
    return np.array(named, "U10")


def _grouping(column: Column) -> bytes:
    """Return what two columns share if they group the rows alike."""
    _, first, group = np.unique(column.values, return_index=True, return_inverse=True)
    return first[group].tobytes()
