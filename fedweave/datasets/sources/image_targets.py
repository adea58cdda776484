"""Reads the targets of listed images, where they are several labels or numbers and not classes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.listing import Entry
from fedweave.datasets.tables.cells import Sheet
from fedweave.datasets.tables.kinds import RawColumn
from fedweave.datasets.tables.table import Targets
from fedweave.datasets.tables.targets import complete_targets, decide_task
from fedweave.errors import UsageError


def sheet_of_labels(name: str, lines: Sequence[int], labels: Sequence[dict[str, str]]) -> Sheet:
    """Take the label cells of each row of a text file."""
    columns = (
        (each, pa.array([row[each] for row in labels], pa.large_string())) for each in labels[0]
    )
    return Sheet.of(name, columns, np.array(lines), separator=",")


def find_targets(sheets: Sequence[Sheet], settings: DatasetSettings) -> Targets | None:
    """Read files that have only label columns. None means one column of classes."""
    names = sheets[0].header
    if len(names) == 1:  # each file may have its own name for it
        for sheet in sheets[1:]:
            sheet.columns = dict(zip(sheets[0].columns, sheet.columns.values(), strict=False))
    if not names:
        raise UsageError(f"The label column of {sheets[0].name} holds no names or numbers.")
    columns = [RawColumn([sheet[name] for sheet in sheets], settings) for name in names]
    if len(names) == 1 and (columns[0].is_empty or decide_task(columns, True) == "classes"):
        return None
    return complete_targets(sheets, names, settings, of_images=True)


def relabelled(entries: Sequence[Entry], targets: Targets) -> tuple[list[Entry], Targets | None]:
    """Put classes into the entries. Other targets stay beside them."""
    if targets.task != "classes":
        return [entry._replace(label="") for entry in entries], targets
    pairs = zip(entries, targets.values, strict=True)
    return [entry._replace(label=targets.names[number]) for entry, number in pairs], None
