"""Numbers the classes and the sites of a listing, before any example is decoded."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import DatasetSettings, TaskName
from fedweave.datasets.images import (
    Labels,
    Schema,
    TargetValues,
)
from fedweave.datasets.inputs import noun_of
from fedweave.datasets.listing import Entry, Listing
from fedweave.datasets.names import label_numbers, number_names
from fedweave.errors import UsageError

MOST_CLASSES = 25_000


class Numbered(NamedTuple):
    classes: tuple[str, ...]
    site_names: tuple[str, ...]
    labels: TargetValues
    sites: Labels  # −1 for none
    splits: NDArray[np.str_]
    task: TaskName = "classes"
    schema: Schema = ()


def number_listing(listing: Listing, settings: DatasetSettings) -> Numbered:
    if not (entries := listing.entries):  # a device may well have only test examples
        raise UsageError(f"{settings.path or settings.repo} has no training {noun_of(settings)}.")
    if settings.task not in (None, task_of(listing)):
        raise UsageError(
            f"task={settings.task} needs a table or an array of targets, and "
            f"{settings.path or settings.repo} has only a class for each example."
        )
    splits = with_test_split(np.array([entry.split for entry in entries]))
    given = [entry.label for entry in entries]
    if targets := listing.targets:
        classes, labels = targets.names, targets.values
    elif classes := listing.classes:
        numbers: dict[str | int, int] = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers.get(label, label) for label in given], np.int64)
    else:
        places = [(entry.split, entry.site) for entry in entries]
        classes, labels = number_names(list(map(str, given)), places, settings.exact_names)
        _check_classes(classes, labels, splits == "train", settings)
    site_names, sites = _number_sites(entries, splits, settings)
    return Numbered(classes, site_names, labels, sites, splits, task_of(listing))


def with_test_split(splits: NDArray[np.str_]) -> NDArray[np.str_]:
    """Test on the validation rows if there are no test rows, as ImageNet and its kin mean it."""
    return splits if (splits == "test").any() else np.where(splits == "validation", "test", splits)


def sites_of(listing: Listing, settings: DatasetSettings) -> tuple[str, ...]:
    """Return the sites that `assemble` finds if it skips no image, without opening any."""
    return number_listing(listing, settings).site_names


def task_of(listing: Listing) -> TaskName:
    return listing.targets.task if listing.targets else "classes"


def _number_sites(
    entries: list[Entry], splits: NDArray[np.str_], settings: DatasetSettings
) -> tuple[tuple[str, ...], Labels]:
    has_site, noun = np.array([bool(entry.site) for entry in entries]), noun_of(settings)
    # A common test set is fine: it is shared out by class.
    if has_site.any() and not (has_site.all() or (has_site == (splits != "test")).all()):
        raise UsageError(
            f"{np.count_nonzero(~has_site)} of the {len(entries)} {noun} name no client. "
            f"Name one for all of them, or for all but the test {noun}."
        )
    placed = [entry for entry in entries if entry.site]
    sites = np.full(len(entries), -1, np.int64)
    names, sites[has_site] = number_names(
        [e.site for e in placed], [e.split for e in placed], settings.exact_names
    )
    return names, sites


def _check_classes(
    classes: tuple[str, ...], labels: Labels, trained: NDArray[np.bool_], settings: DatasetSettings
) -> None:
    """Refuse labels that are not classes, or that the splits name differently.

    The run's classes are known to one client of a run, whose rare classes may well be in one split.
    """
    if len(classes) > MOST_CLASSES:
        raise UsageError(
            f"The data has {len(classes)} classes, such as {classes[0]!r}, and the limit is "
            f"{MOST_CLASSES}. Are these the labels?"
        )
    untrained = np.setdiff1d(labels[~trained], labels[trained])
    untested = np.setdiff1d(labels[trained], labels[~trained])
    if len(untrained) and len(untested) and None in label_numbers(classes, settings.classes or ()):
        raise UsageError(
            f"The class {classes[untrained[0]]!r} has no training {noun_of(settings)}, and "
            f"{classes[untested[0]]!r} has only those. Name the classes alike in every split."
        )
