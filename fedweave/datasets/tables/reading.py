"""Reads a table for training, or only its features for a model that knows their kinds."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.images import Rows
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import how_to_ignore, note, warn
from fedweave.datasets.sources.columns import SITE_NAME
from fedweave.datasets.sources.subjects import subject_columns
from fedweave.datasets.tables.cells import Sheet
from fedweave.datasets.tables.delimited import IsWanted
from fedweave.datasets.tables.features import choose_features, sounds_like_identifier
from fedweave.datasets.tables.files import Origin, origins, read_sheet, table_files
from fedweave.datasets.tables.limits import check_size
from fedweave.datasets.tables.missing_codes import doubt_codes, empty_coded_cells
from fedweave.datasets.tables.pressures import split_pressures
from fedweave.datasets.tables.roles import TARGET_NAMES, Roles
from fedweave.datasets.tables.table import Column, Kind, Table, column_key
from fedweave.datasets.tables.targets import read_targets
from fedweave.datasets.tables.typed import sheet_of
from fedweave.errors import UsageError

__all__ = ["Features", "read_features", "read_table", "table_files"]


@dataclass(frozen=True)
class Features:
    """Rows to predict for."""

    columns: dict[str, Column]
    ids: dict[str, list[str]]  # the columns that name a row, its subject or its site, as written
    absent: tuple[str, ...]  # the wanted columns that some file of the source lacks
    header: tuple[str, ...]  # those that it has
    lines: Rows  # each row's number, as a spreadsheet shows it

    def __len__(self) -> int:
        return len(self.lines)


def read_table(
    path: Path, settings: DatasetSettings, kinds: Mapping[str, Kind] | None = None
) -> Table:
    """Read a file or a folder. With `kinds`, the features are those, and absent ones are empty."""
    keys = (settings.client_column, settings.split_column, settings.group_column)
    wanted = [*(settings.label_columns or TARGET_NAMES), *filter(None, keys), *(kinds or ())]
    sheets, places = _read_files(path, settings, wanted)
    _prepare(sheets, settings, kinds)
    roles = Roles(sheets, settings)
    names = roles.target_names()
    if kinds is None:
        roles.check_keys()
    for sheet, place in zip(sheets, places, strict=True):
        if not any(name in sheet for name in names) and place.split != "test":
            raise UsageError(
                f"{sheet.name} has no column {names[0]}, only {some_of(sheet.header, 20)}. Correct "
                f"it, or leave it out with {how_to_ignore(Path(sheet.name).name, settings)}."
            )
    targets, is_given = read_targets(sheets, names, settings)
    if not is_given.any():
        raise UsageError(f"No row of {path} has all its targets.")
    targets, roles.sheets = targets.take(is_given), _with_targets(sheets, is_given)
    roles.taken |= set(map(column_key, kinds or ()))
    splits = roles.splits(places)
    sites = roles.sites(places, splits)
    subjects = roles.subjects(targets, sites)
    if kinds is not None:
        columns = {name: roles.column(name).read(kind) for name, kind in kinds.items()}
    elif not (columns := choose_features(map(roles.column, roles.free), targets, sites)):
        raise UsageError(f"{path} has no feature: no column of numbers, dates or categories.")
    if kinds is None:
        numbers = {name: each.values for name, each in columns.items() if each.kind == "number"}
        if targets.task == "regression":
            numbers |= dict(zip(targets.names, targets.values.T, strict=True))
        doubt_codes(numbers, settings)
    _report_absent(roles.sheets, columns)
    dates = (roles.column(name) for name, column in columns.items() if column.kind == "date")
    orders = {each.name: each.date_orders[0] for each in dates if len(each.date_orders) == 1}
    in_file = np.repeat(np.arange(len(sheets)), list(map(len, roles.sheets)))
    files = Column("category", in_file, tuple(sheet.name for sheet in sheets))
    absent, lines = roles.absent(columns), _lines(roles.sheets)
    return Table(columns, targets, splits, sites, subjects, orders, absent, files, lines)


def read_features(
    source: Any, kinds: Mapping[str, Kind], settings: DatasetSettings | None = None
) -> Features:
    """Read these columns of a path, a DataFrame, an Arrow table or a mapping, by their kinds."""
    settings = settings or DatasetSettings(name="table")
    if isinstance(source, str | Path):
        sheets, _ = _read_files(Path(source), settings, kinds)
    else:
        sheets = [sheet_of(source, "the table")]
    _prepare(sheets, settings, kinds)
    roles = Roles(sheets, settings)
    header, wanted = tuple(roles.headings.values()), set(map(column_key, kinds))
    naming = (settings.client_column or "", *subject_columns(header, settings))
    ids = {
        name: [text for sheet in sheets for text in sheet[name].by_row()]
        for key, name in roles.headings.items()
        if key not in wanted
        and (sounds_like_identifier(name) or SITE_NAME.fullmatch(key) or name in naming)
    }
    columns = {name: roles.column(name).read(kind) for name, kind in kinds.items()}
    absent = tuple(name for name in kinds if any(len(each) and name not in each for each in sheets))
    if len(sheets) > 1:
        ids = {"file": [sheet.name for sheet in sheets for _ in sheet.lines]} | ids
    return Features(columns, ids, absent, header, _lines(sheets))


def _prepare(
    sheets: Sequence[Sheet], settings: DatasetSettings, features: Collection[str] | None
) -> None:
    for sheet in sheets:
        empty_coded_cells(sheet, settings)
    split_pressures(sheets, settings, features)


def _lines(sheets: Sequence[Sheet]) -> Rows:
    return np.concatenate([sheet.lines for sheet in sheets])


def _read_files(
    path: Path, settings: DatasetSettings, wanted: Iterable[str]
) -> tuple[list[Sheet], list[Origin]]:
    files, is_wanted = table_files(path, settings), _is_among(wanted)
    sheets, places, rows, keys = [], origins(files, path), 0, set[str]()
    for file, place in zip(files, places, strict=True):
        sheets.append(sheet := read_sheet(file, settings, is_wanted))
        for name, text in place.fields:
            sheet.columns.setdefault(column_key(name), sheet.filled(name, text))
        keys.update(sheet.columns)
        check_size(path, rows := rows + len(sheet), len(keys))
    if not rows:
        raise UsageError(f"{path} has no rows below its header.")
    if empty := [sheet.name for sheet in sheets if not len(sheet)]:
        warn(f"These files have no rows: {some_of(empty)}.")
    return sheets, places


def _is_among(names: Iterable[str]) -> IsWanted:
    keys = set(map(column_key, names))
    return lambda text: column_key(text.removeprefix("# ")) in keys


def _with_targets(sheets: Sequence[Sheet], is_given: Any) -> list[Sheet]:
    masks = np.split(is_given, np.cumsum(list(map(len, sheets)))[:-1])
    for sheet, mask in zip(sheets, masks, strict=True):
        if lines := sheet.lines[~mask].tolist():
            warn(
                f"{len(lines)} of the {len(sheet)} rows of {Path(sheet.name).name} lack a target, "
                f"and are left out: {some_of(lines)}."
            )
    return [sheet.take(mask) for sheet, mask in zip(sheets, masks, strict=True)]


def _report_absent(sheets: Sequence[Sheet], names: Iterable[str]) -> None:
    lacks = ((sheet, [name for name in names if name not in sheet]) for sheet in sheets)
    if found := [f"{Path(each.name).name} lacks {some_of(own)}" for each, own in lacks if own]:
        note(f"Absent columns count as missing: {some_of(found, 10)}.")
