"""Writes CSV that is safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable
from typing import TextIO


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> object:
    """Quote text that a spreadsheet would run as a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_risky else cell
