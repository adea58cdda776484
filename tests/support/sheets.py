"""Writes small tables as text, and reads them back as plain lists."""

from pathlib import Path

import numpy as np

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.notes import collecting_notes, refuse_doubts
from fedweave.datasets.tables.reading import read_table


def save(content, name="table.csv"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_with_notes(source, kinds=None, **keys):
    """Read a path, or text that is saved first, as a new run would."""
    path = source if isinstance(source, Path) else save(source)
    with collecting_notes() as notes:
        table = read_table(path, DatasetSettings(name="table", **keys), kinds)
    refuse_doubts(notes)
    return table, "\n".join(each.text for each in notes)


def read(source, kinds=None, **keys):
    return read_with_notes(source, kinds, **keys)[0]


def as_text(separator=",", **columns):
    """Write columns with every cell in quotes, and a label unless there is one."""
    count = len(next(iter(columns.values())))
    columns.setdefault("label", [("ill", "well")[row % 2] for row in range(count)])
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(separator.join(f'"{cell}"' for cell in row) + "\n" for row in rows)


def values(column):
    """List a column's numbers or names, with None for a missing one."""
    if column.is_categorical:
        return [column.names[code] if code >= 0 else None for code in column.values]
    return [None if np.isnan(value) else round(value, 9) for value in column.values.tolist()]


def contents(table):
    labels = [table.targets.names[number] for number in table.targets.values]
    return {name: values(column) for name, column in table.columns.items()} | {"label": labels}
