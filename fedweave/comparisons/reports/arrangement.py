"""Works out each run's table and row from the manifest alone, and so before anything has run."""

from dataclasses import dataclass, replace

from fedweave.comparisons.reports.entries import Entry, Manifest
from fedweave.comparisons.reports.variants import axes_for_rows, naming_axes, variant_name
from fedweave.errors import UsageError

Setting = tuple[tuple[str, str], ...]
"""The axes that set a table apart, with their values."""


@dataclass(frozen=True)
class Arrangement:
    in_rows: set[str]  # the axes whose values share a table
    naming: set[str]  # those of them that name a row
    baseline: str = ""  # its row

    def setting(self, entry: Entry) -> Setting:
        return tuple(axis for axis in entry.axes.items() if axis[0] not in self.in_rows)

    def in_its_row(self, entry: Entry) -> Entry:
        values = {axis: value for axis, value in entry.axes.items() if axis in self.naming}
        return replace(entry, variant=variant_name(values)) if values else entry


def arrange(manifest: Manifest) -> Arrangement:
    """Arrange the runs, or refuse the keys `rows` and `baseline`."""
    entries, asked = manifest.entries, manifest.baseline
    axes = {axis for entry in entries for axis in entry.axes}
    in_rows = axes_for_rows(axes, len({each.strategy for each in entries}), manifest.display.rows)
    found = Arrangement(in_rows, naming_axes([entry.axes for entry in entries], in_rows))
    rows = {found.in_its_row(entry).row: entry.strategy for entry in entries}
    # A strategy's name stands for the first of its rows.
    matches = [asked] if asked in rows else [row for row in rows if asked in (None, rows[row])]
    if not (baseline := next(iter(matches), None)):
        raise UsageError(f"baseline={asked} is not among {', '.join(rows)}.")
    return replace(found, baseline=baseline)
