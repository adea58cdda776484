"""Turns a table, or windows of signals, into a data set. Their values stay as they were read."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.encoded import as_array
from fedweave.datasets.equal_examples import (
    identify_equal,
    name_keys,
    row_keys,
    target_keys,
    window_keys,
)
from fedweave.datasets.grouping import join_equal
from fedweave.datasets.images import Identities, Labels, Rows
from fedweave.datasets.listing import Listing
from fedweave.datasets.notes import note, warn
from fedweave.datasets.numbering import Numbered, number_listing, with_test_split
from fedweave.datasets.overlaps import in_stretches, overlapping
from fedweave.datasets.splits import divide
from fedweave.datasets.streaming import Blocks, StreamedSet, blocks_of
from fedweave.datasets.tables.table import Table

BLOCK_BYTES = 2**23


def assemble_table(table: Table, settings: DatasetSettings) -> StreamedSet:
    values, schema = as_array(table.columns, len(table))
    targets, sites = table.targets, table.sites
    numbered = Numbered(
        targets.names,
        sites.names if sites else (),
        targets.values,
        sites.values if sites else np.full(len(table), -1),
        with_test_split(table.splits),
        targets.task,
        schema,
    )
    subjects = np.zeros(len(table), np.uint64)
    if table.subjects:  # −1 picks the empty name
        subjects = name_keys([*table.subjects.names, ""])[table.subjects.values]
    of_targets = target_keys(targets.values, targets.names)
    keys, are_copies = row_keys(table.columns, of_targets)
    if not are_copies.any():
        note("Some rows are equal, as chance explains. They count as different examples.")
    identities = identify_equal(keys, are_copies, of_targets, subjects, _places(numbered))
    identities["group"] = join_equal(identities)
    data = _streamed(values, numbered, identities, "test" in table.splits, settings)
    files = [_lines_of(table, each["position"]) for each in data.identities if table.files]
    return replace(data, files=files, date_orders=table.date_orders, absent=table.absent)


def assemble_signals(listing: Listing, settings: DatasetSettings) -> StreamedSet:
    assert listing.signals
    numbered, values = number_listing(listing, settings), listing.signals()
    subjects = name_keys(entry.subject for entry in listing.entries)
    of_targets = target_keys(numbered.labels, numbered.classes)
    keys, are_copies = window_keys(values)
    identities = identify_equal(keys, are_copies, of_targets, subjects, _places(numbered))
    pairs = _overlaps_to_keep(values, numbered)
    identities["group"] = join_equal(identities, in_stretches(pairs, keys, numbered.sites))
    has_test = any(entry.split == "test" for entry in listing.entries)
    return _streamed(values, numbered, identities, has_test, settings)


def _lines_of(table: Table, rows: Rows) -> list[str]:
    """Name each row by its file and its line, as in heart.csv:12."""
    assert table.files
    assert table.lines is not None
    places = zip(table.files.values[rows].tolist(), table.lines[rows].tolist(), strict=True)
    return [f"{table.files.names[file]}:{line}" for file, line in places]


def _overlaps_to_keep(signals: NDArray[Any], numbered: Numbered) -> Rows:
    """Return the windows that overlap, unless the data's own split has torn most of them apart."""
    pairs, is_test = overlapping(signals), numbered.splits == "test"
    across = np.unique(pairs[:, is_test[pairs[0]] != is_test[pairs[1]]])
    if 2 * (torn := np.count_nonzero(is_test[across])) > (tested := np.count_nonzero(is_test)):
        warn(
            f"{torn} of the {tested} test windows that the data names overlap training windows, "
            "which flatters the scores. Validation and folds then take single windows too. For "
            "a stricter test, save all as x_train."
        )
        return pairs[:, :0]
    if pairs.size:
        note(f"{np.unique(pairs).size} windows overlap, and are split in stretches of recording.")
    return pairs


def _places(numbered: Numbered) -> Labels:
    """Order the examples by split, so that no test example changes what a training one is."""
    split = (numbered.splits != "train").astype(np.int64) + (numbered.splits == "test")
    return np.asarray(split * (len(numbered.site_names) + 1) + numbered.sites)


def _streamed(
    values: NDArray[Any],
    numbered: Numbered,
    identities: Identities,
    has_test: bool,
    settings: DatasetSettings,
) -> StreamedSet:
    def blocks(rows: Rows) -> Blocks:
        step = max(1, BLOCK_BYTES // values[0].nbytes)
        for start in range(0, len(rows), step):
            yield from blocks_of(values[rows[start : start + step]])

    index, train, test, names_test = divide(numbered, identities, has_test, settings)
    return StreamedSet(
        index,
        values.shape[1:],
        blocks(train),
        blocks(test),
        identities=(identities[train], identities[test]),
        names_test=names_test,
        dtype=values.dtype.str,
    )
