"""Leaves out the rows of a spreadsheet that are no examples."""

import re

import numpy as np

from fedweave.datasets.notes import note
from fedweave.datasets.tables.cells import Cells, Sheet
from fedweave.datasets.tables.numbers import Numbers

SUMMARY = re.compile(
    r"((grand|sub) ?)?(total[se]?|sum|summe|gesamt(ergebnis)?|合计|合計|итого"
    r"|mean|average|avg|median|mittelwert|moyenne)(:?| ?[:(].*\d.*)",
    re.IGNORECASE,
)
DASHES = ("-", "–", "—")
FEWEST_SUMMED = 3
FEWEST_SUMMED_UNNAMED = 10
LAST_ROWS = 50  # among which totals are looked for


def data_rows(sheet: Sheet) -> Sheet:
    """Leave out empty rows, the headers of files that were joined, and totals at the end."""
    filled, headings = np.zeros((2, len(sheet)), np.int32)
    for cells in sheet.columns.values():
        filled += ~cells.matches("")[cells.codes]
        if (at := cells.texts.index(cells.name).as_py()) >= 0:
            headings += cells.codes == at
    is_kept = (filled > 0) & ((headings < 2) | (headings < filled - 1))
    sheet, end = sheet.take(is_kept), int(is_kept.sum())
    filled = filled[is_kept]
    for row in range(end - 1, max(0, end - LAST_ROWS - 1), -1):
        if _is_summary(sheet, row):
            end = row
        elif filled[row] > 1:  # or else it is a remark, which may stand below the totals
            break
    if end < len(sheet):
        note(f"The totals from row {sheet.lines[end]} of {sheet.name} are left out.")
    return sheet.take(np.arange(len(sheet)) < end)


def _is_summary(sheet: Sheet, row: int) -> bool:
    texts = {cells: cells.texts[cells.codes[row]].as_py() for cells in sheet.columns.values()}
    given = {cells: text for cells, text in texts.items() if text and text not in DASHES}
    words = [
        c for c, text in given.items() if SUMMARY.fullmatch(text) or not re.search(r"\d", text)
    ]
    numbers = [cells for cells in given if cells not in words]
    if not words:
        is_enough = row >= FEWEST_SUMMED_UNNAMED and len(numbers) > 1
        return is_enough and all(_is_sum(cells, row) for cells in numbers)
    title = words[0]
    if len(words) > 1 or not SUMMARY.fullmatch(texts[title]) or title.counts[title.codes[row]] > 1:
        return False
    # `total` and `average` may be categories, in a row that has all its values.
    has_gaps = "" in texts.values() and (row >= FEWEST_SUMMED or not numbers)
    return has_gaps or any(_is_sum(cells, row) for cells in numbers)


def _is_sum(cells: Cells, row: int) -> bool:
    """Tell whether a cell is the sum of those above it, in either notation, and exceeds each."""
    numbers = Numbers.of(cells)
    readings = (each[cells.codes[: row + 1]] for each in (numbers.first, numbers.second))
    return any(
        np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-3)
        and not (values[:-1] >= values[-1]).any()
        for values in readings
    )
