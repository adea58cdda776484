"""Leaves out the rows of a spreadsheet that are no examples."""

import re

import numpy as np

from fedweave.datasets.notes import note
from fedweave.datasets.tables.cells import Cells, Sheet
from fedweave.datasets.tables.numbers import Numbers

SUMMARY = re.compile(
    r"((grand|sub) ?)?(total[se]?|sum|summe|gesamt(ergebnis)?|合计|合計|итого"
    r"|mean|average|avg|median|mittelwert|moyenne):?",
    re.IGNORECASE,
)
FEWEST_SUMMED = 3
FEWEST_SUMMED_UNNAMED = 10


def data_rows(sheet: Sheet) -> Sheet:
    """Leave out empty rows, the headers of files that were joined, and totals at the end."""
    filled, headings = np.zeros((2, len(sheet)), np.int32)
    for cells in sheet.columns.values():
        filled += ~cells.matches("")[cells.codes]
        if (at := cells.texts.index(cells.name).as_py()) >= 0:
            headings += cells.codes == at
    is_kept = (filled > 0) & ((headings < 2) | (headings < filled - 1))
    sheet, end = sheet.take(is_kept), int(is_kept.sum())
    # Remarks may stand below the totals.
    for row in np.flatnonzero(filled[is_kept] > 1)[::-1]:
        if row < FEWEST_SUMMED or not _is_summary(sheet, int(row)):
            break
        end = int(row)
    if end < len(sheet):
        note(f"The totals from row {sheet.lines[end]} of {sheet.name} are left out.")
    return sheet.take(np.arange(len(sheet)) < end)


def _is_summary(sheet: Sheet, row: int) -> bool:
    texts = {cells: cells.texts[cells.codes[row]].as_py() for cells in sheet.columns.values()}
    words = [cells for cells, text in texts.items() if text and not re.search(r"\d", text)]
    numbers = [cells for cells, text in texts.items() if re.search(r"\d", text)]
    if not words:
        return row >= FEWEST_SUMMED_UNNAMED and all(_is_sum(cells, row) for cells in numbers)
    title = words[0]
    if len(words) > 1 or not SUMMARY.fullmatch(texts[title]) or title.counts[title.codes[row]] > 1:
        return False
    # `total` and `average` may be categories, in a row that has all its values.
    return "" in texts.values() or any(_is_sum(cells, row) for cells in numbers)


def _is_sum(cells: Cells, row: int) -> bool:
    """Tell whether a cell is the sum of those above it, in either notation, and exceeds each."""
    numbers = Numbers.of(cells)
    readings = (each[cells.codes[: row + 1]] for each in (numbers.first, numbers.second))
    return any(
        np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-3)
        and not (values[:-1] >= values[-1]).any()
        for values in readings
    )
