"""Reads a study's own marks for a missing value, such as 999, and notices undeclared ones."""

import re
import shlex
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow.compute as pc

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import doubt
from fedweave.datasets.tables.cells import Cells, Floats, Sheet
from fedweave.datasets.tables.notation import declared_type, how_to_declare
from fedweave.datasets.tables.table import column_key

USUAL_CODES = (
    *(9, 77, 88, 97, 98, 99, 99.9, 777, 888, 997, 998, 999, 999.9, 8888, 9998, 9999, 99999),
    *(-7, -8, -9, -77, -88, -97, -98, -99, -99.9, -888, -998, -999, -9999),
)
FEWEST_ROWS = 3  # fewer may be measurements by chance
FAR = 2  # times the range of the other values


def codes_of(name: str, settings: DatasetSettings) -> list[str]:
    """Return what `dataset.missing` says of a column."""
    given = (settings.missing or {}).items()
    return [
        code.strip()
        for each, codes in given
        if column_key(each) == column_key(name)
        for code in codes.split("|")
    ]


def is_number(code: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", code))


def pattern_of(codes: Iterable[str]) -> str:
    """Match the codes, and a number with either decimal mark and any zeros after it."""

    def pattern(code: str) -> str:
        whole, _, fraction = code.partition(".")
        if not is_number(code):
            return re.escape(code)
        return f"{whole}[.,]{fraction}0*" if fraction.strip("0") else f"{whole}([.,]0*)?"

    return "|".join(map(pattern, codes))


def empty_coded_cells(sheet: Sheet, settings: DatasetSettings) -> None:
    for name in (name for name in settings.missing or () if name in sheet):
        sheet.put(without_codes(sheet[name], settings))


def without_codes(cells: Cells, settings: DatasetSettings) -> Cells:
    is_code = cells.matches(pattern_of(codes_of(cells.name, settings)))
    return cells.rewritten(cells.name, pc.if_else(is_code, "", cells.texts))


def doubt_codes(columns: Mapping[str, Floats], settings: DatasetSettings) -> None:
    """Doubt numbers that look like codes. One new row could not show that, so a key must say it."""
    found = {
        name: codes
        for name, values in columns.items()
        if not declared_type(name, settings) and (codes := _likely_codes(values))
    }
    if not found:
        return
    missing = dict(settings.missing or {})
    for name, codes in found.items():
        missing[name] = "|".join([*codes_of(name, settings), *codes])
    key = f"dataset.missing={{{','.join(f'{name}:{codes}' for name, codes in missing.items())}}}"
    places = [f"{' and '.join(codes)} in {name!r}" for name, codes in found.items()]
    doubt(
        f"These lie apart from their columns' other numbers, and may stand for a missing value: "
        f"{some_of(places, 10)}. If so, add {shlex.quote(key)}. Declare a column in which they "
        f"are measured, as in {how_to_declare(next(iter(found)), 'number', settings)}."
    )


def _likely_codes(values: Floats) -> list[str]:
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_usual = np.isin(distinct, USUAL_CODES)
    is_code = (distinct < 0) & is_usual[distinct < 0].all()
    if len(rest := distinct[~is_code]) < 2:
        return []
    last = rest[np.diff(rest).argmax()]  # before the widest gap
    if is_usual[distinct > last].all() and 0 < FAR * (last - rest[0]) < np.diff(rest).max():
        is_code |= distinct > last
    is_likely = FEWEST_ROWS <= counts[is_code].sum() < counts.sum() / 2
    return [f"{each:g}" for each in distinct[is_code]] if is_likely else []
