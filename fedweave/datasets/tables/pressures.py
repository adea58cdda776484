"""Makes two columns of numbers out of a blood pressure such as 120/80."""

from collections.abc import Collection, Sequence

import pyarrow.compute as pc

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.tables.cells import Cells, Sheet, floats, groups
from fedweave.datasets.tables.missing_codes import without_codes
from fedweave.datasets.tables.notation import declared_type
from fedweave.datasets.tables.table import column_key

PARTS = ("systolic", "diastolic")
PRESSURE = r"(?P<systolic>\d{2,3})(?: ?/ ?(?:(?P<diastolic>\d{2,3})|\D*))? ?(?:mm ?hg)?"
BOTH = r"([6-9]\d|[12]\d\d) ?/ ?([3-9]\d|1\d\d) ?(mm ?hg)?"


def split_pressures(
    sheets: Sequence[Sheet], settings: DatasetSettings, features: Collection[str] | None
) -> None:
    """Split the columns whose parts are among a model's `features`, or else those that look so."""
    roles = (settings.client_column, settings.split_column, settings.group_column)
    named = (*settings.label_columns, *filter(None, roles), *(settings.ignore or ()))
    kept, wanted = set(map(column_key, named)), set(map(column_key, features or ()))
    headings = {key: cells.name for sheet in sheets[::-1] for key, cells in sheet.columns.items()}
    for key, name in headings.items():
        stack = [sheet[name] for sheet in sheets if name in sheet]
        parts = {f"{name} ({part})": part for part in PARTS}
        if features is None:
            is_free = key not in kept and not declared_type(name, settings)
            is_split = is_free and _are_pressures(stack)
        else:
            is_split = not wanted.isdisjoint(map(column_key, parts))
        for cells in stack if is_split else ():
            del cells.sheet.columns[key]
            found, fits = groups(cells.texts, PRESSURE), cells.matches(PRESSURE)
            for heading, part in parts.items():  # a stray text stays, to be refused as no number
                if heading not in cells.sheet:
                    texts = pc.if_else(fits, found[part], cells.texts)
                    cells.sheet.put(without_codes(cells.rewritten(heading, texts), settings))


def _are_pressures(stack: Sequence[Cells]) -> bool:
    falling = 0
    for cells in stack:
        if (fits := cells.matches(BOTH)).any():
            high, low = (floats(each, fits) for each in groups(cells.texts, PRESSURE).values())
            falling += int(cells.counts[high > low].sum())
    return falling > 0 and falling > 0.8 * sum(c.counts[c.has_quantity].sum() for c in stack)
