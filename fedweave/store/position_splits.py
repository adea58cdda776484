"""Works out the split of a run of format 1, which stored none.

fedweave 0.1 and 0.2 split by position, anew each time that they read the data. Every array here
has one item for each example, in the source's order.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedweave.core.seeding import random_stream

Numbers = NDArray[np.int64]

NAME_ON_DEVICES = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")
TIME_FILE = "last-written"
COPYING_SECONDS = 2  # files that are copied together get times this close


def stored_no_split(name_on_devices: str) -> bool:
    """Tell a run of format 1 by its name, since it may have left nothing on a device."""
    return bool(NAME_ON_DEVICES.fullmatch(name_on_devices))


def split(
    labels: Numbers, sites: Numbers | None, sorted_by_class: bool, share: float
) -> tuple[Numbers, Numbers]:
    """Return the training and the test rows, in order, of a source that names no test images."""
    by_class, position = np.argsort(labels, kind="stable"), np.empty_like(labels)
    position[by_class], _ = _place_in_group((labels if sites is None else sites)[by_class])
    is_test = np.floor((position + 1) * share) > np.floor(position * share)
    places = np.zeros_like(labels) if sites is None else sites

    def ordered(rows: Numbers) -> Numbers:
        if not sorted_by_class:
            return rows
        position, size = _place_in_group(labels[rows], places[rows])
        return rows[np.lexsort((places[rows], labels[rows], position / size))]

    return ordered(np.flatnonzero(~is_test)), ordered(np.flatnonzero(is_test))


def held_out_on_device(rows: int, share: float, seed: int, client: int) -> NDArray[np.bool_]:
    """Return which of its training rows a device validated with."""
    count = min(round(share * rows), rows - 1)
    return random_stream(seed, "validation", client=client).permutation(rows) < count


def possible_examples(count: int, files: Sequence[str], run: Path) -> Iterator[Numbers]:
    """Yield the sets of today's examples that the run may have had, for its digest to confirm.

    Files that were added since are told by their times. `files` is empty for arrays.
    """
    yield np.arange(count)
    # A copy may keep its time of writing, and a moved project has only new times of change.
    for clock in ("st_ctime", "st_mtime"):
        if 0 < len(found := _not_later(files, run, clock, slack=0)) < count:
            yield found


def older(count: int, files: Sequence[str], run: Path) -> Numbers:
    """Return the examples that the run is likeliest to have had, where nothing can confirm it."""
    found = _not_later(files, run, "st_mtime", COPYING_SECONDS)
    return found if len(found) else np.arange(count)


def keep_time(run: Path) -> None:
    """Leave an empty file with the time of the run's tensors, which are about to be deleted."""
    if stored_no_split(run.name):
        last, file = _last_written(run), run / TIME_FILE
        file.touch()
        os.utime(file, (last, last))


def _last_written(run: Path) -> float:
    files = (*run.rglob("*.safetensors"), *run.glob(TIME_FILE))
    return max((file.stat().st_mtime for file in files), default=-np.inf)


def _not_later(files: Sequence[str], run: Path, clock: str, slack: float) -> Numbers:
    last = _last_written(run)
    return np.flatnonzero([getattr(Path(file).stat(), clock) <= last + slack for file in files])


def _place_in_group(*columns: Numbers) -> tuple[Numbers, Numbers]:
    _, group, sizes = np.unique(np.stack(columns), axis=1, return_inverse=True, return_counts=True)
    group, position = group.ravel(), np.empty(len(columns[0]), np.int64)
    starts = np.repeat(sizes.cumsum() - sizes, sizes)
    position[np.argsort(group, kind="stable")] = np.arange(len(group)) - starts
    return position, sizes[group]
