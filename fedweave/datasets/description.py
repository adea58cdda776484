"""Tells the user what was read, before any training."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fedweave.core.settings.inputs import DatasetSettings, TaskName
from fedweave.core.settings.run import Settings
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.holdout import folds_of, own_validation
from fedweave.datasets.images import Labels, TargetValues
from fedweave.datasets.names import printable, some_of
from fedweave.datasets.partitions.merging import merged
from fedweave.datasets.strata import by_strata

MOST_NAMES = 12

log = logging.getLogger(__name__)


def describe_run(data: CachedSet, settings: Settings) -> list[str]:
    """Describe the data as a simulated run splits it, which may be in folds or in one pool."""
    if not settings.is_pooled:
        return describe(data, settings.dataset)
    share, noun = settings.partition.test_share, data.inputs.noun
    splits = f"one pool, of which each client tests on partition.test_share={share:g}"
    if settings.folds:
        folds = folds_of(by_strata(merged(data, settings)).train, settings.folds)
        sizes = some_of(np.bincount(folds, minlength=settings.folds).tolist(), MOST_NAMES)
        splits = f"{settings.folds} folds of {sizes} {noun}, and each run tests on one"
    notes = tuple(each for each in data.notes if not each.is_of_split)
    lines = describe(replace(data, notes=notes), settings.dataset, splits)
    if lines and data.names_test:
        lines.append(f"  The test {noun} that the data names are pooled too, and so trained on.")
        if data.train.sites is not None and data.test.sites is not None:
            only_test = [data.sites[at] for at in np.setdiff1d(data.test.sites, data.train.sites)]
            if only_test:
                lines.append(f"  So these sites no longer only test: {some_of(only_test)}.")
    return lines


def describe(data: CachedSet, settings: DatasetSettings, splits: str = "") -> list[str]:
    """Return the lines that describe the data. A benchmark that fedweave fetched has none."""
    if not (where := settings.path or settings.repo):
        return []
    train, test = data.train.first(settings.train_limit), data.test.first(settings.test_limit)
    held = own_validation(data.train)
    held_out = 0 if held is None else np.count_nonzero(held[: len(train)])
    title, describe_targets = TARGETS[data.task]
    targets = describe_targets(data.classes, np.concatenate([train.labels, test.labels]))
    trained = f"{len(train)} training and validation"  # which a run divides later
    if held_out:
        trained = f"{len(train) - held_out} training, {held_out} validation"
    lines = [
        f"Read {len(train) + len(test)} {data.inputs.describe()} from {where}.",
        f"  Splits: {splits or f'{trained}, {len(test)} test'}.",
        f"  {title} ({len(data.classes)}): {targets}.",
        f"  Sites ({len(data.sites)}): {_counted(data.sites, train.sites, test.sites) or 'none'}.",
    ]
    if beyond := len(data.train) + len(data.test) - len(train) - len(test):
        left_out = f"{beyond} {data.inputs.noun}"
        lines.append(f"  dataset.train_limit and dataset.test_limit leave out {left_out}.")
    if data.skipped:
        lines.append(f"  dataset.skip_corrupt leaves out {len(data.skipped)} images.")
    return [*lines, *(f"  {note.text}" for note in data.notes if not note.is_warning)]


def show(lines: Sequence[str]) -> None:
    for line in lines:
        print(printable(line, sys.stdout.encoding), flush=True)


def log_warnings(data: CachedSet, already_said: str = "") -> None:
    for text in dict.fromkeys(note.text for note in data.notes if note.is_warning):
        if printable(text) not in already_said:
            log.warning("%s", text)


def _counted(names: Sequence[str], *numbers: Labels | None) -> str:
    """List each name with its number of examples."""
    counts = np.zeros(len(names), np.int64)
    for of_split in numbers:
        if of_split is not None:
            counts += np.bincount(of_split, minlength=len(names))
    return some_of([f"{name} ({n})" for name, n in zip(names, counts, strict=True)], MOST_NAMES)


def _flagged(names: Sequence[str], flags: TargetValues) -> str:
    """List each label with the number of examples that have it."""
    return _counted(names, np.nonzero(flags)[1])


def _ranges(names: Sequence[str], values: TargetValues) -> str:
    spans = zip(names, values.min(axis=0), values.max(axis=0), strict=True)
    return some_of([f"{name} ({low:g} to {high:g})" for name, low, high in spans], MOST_NAMES)


TARGETS: dict[TaskName, tuple[str, Callable[[Sequence[str], TargetValues], str]]] = {
    "classes": ("Classes", _counted),
    "labels": ("Labels", _flagged),
    "regression": ("Targets of a regression", _ranges),
}
