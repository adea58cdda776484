"""Turns a listing into a data set: decodes its images, and makes its splits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import OWN_SOURCES, DatasetSettings
from fedweave.datasets.cache import writing_to_cache
from fedweave.datasets.decoding.buffer import DecodeBuffer
from fedweave.datasets.holdout import hold_out, seen_in
from fedweave.datasets.identities import content_key, identify
from fedweave.datasets.images import (
    Annotations,
    Identities,
    ImageShape,
    Index,
    Labels,
    Pixels,
    Rows,
    TargetValues,
)
from fedweave.datasets.inputs import noun_of
from fedweave.datasets.listing import Entry, Listing, NamedImages
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import note, of_the_split, warn
from fedweave.datasets.numbering import Numbered, number_listing
from fedweave.datasets.strata import strata_of
from fedweave.datasets.streaming import StreamedSet
from fedweave.errors import UsageError
from fedweave.store.splits import Use

Digested = tuple[str, int]
"""An image's name for messages, and the digest of its content."""

MOST_NAMED_PAIRS = 10


class Division(NamedTuple):
    dataset: Index
    train: Rows  # of the listing
    test: Rows
    names_test: bool


def assemble(
    listing: Listing, settings: DatasetSettings, shape: ImageShape | None = None
) -> StreamedSet:
    """Decode the images and split them. Skipped ones count as if the source had never had them."""
    table = number_listing(listing, settings)  # refuses before the long work
    is_own, digested = settings.name in OWN_SOURCES, list[Digested]()
    buffer = DecodeBuffer(_digesting(listing, digested) if is_own else listing, settings, shape)
    entries = [listing.entries[number] for number in buffer.kept]
    if buffer.skipped:
        if not buffer.kept:
            raise UsageError(f"No image is readable. The first: {buffer.skipped[0]}.")
        targets = listing.targets and listing.targets.take(np.array(buffer.kept))
        table = number_listing(listing._replace(entries=entries, targets=targets), settings)
    identities, has_test = None, any(each.split == "test" for each in entries)
    if is_own:
        # Near-copies are looked for within a class, and among all images under another task.
        kinds = table.labels if table.task == "classes" else np.zeros(len(entries), np.int64)
        with writing_to_cache():  # reading the buffer writes its last images
            identities = _identify(buffer, entries, digested, kinds)
    index, train, test, names_test = divide(
        table, identities, has_test, settings, listing.sorted_by_class
    )
    has_files = len(buffer.files) == len(buffer.kept) and not shape
    return StreamedSet(
        index,
        buffer.shape,
        buffer.read(train),
        buffer.read(test),
        tuple(buffer.skipped),
        buffer.pixel_range,
        [[buffer.files[row] for row in rows] for rows in (train, test)] if has_files else (),
        () if identities is None else (identities[train], identities[test]),
        listing.sorted_by_class,
        names_test,
    )


def divide(
    table: Numbered,
    identities: Identities | None,
    has_test: bool,
    settings: DatasetSettings,
    sorted_by_class: bool = False,
) -> Division:
    """Take the source's test split, or else set one aside, and say what was done."""
    is_test, noun = np.equal(table.splits, "test"), noun_of(settings)
    if (names_test := bool(is_test.any())) and not has_test:
        with of_the_split():
            note(
                f"The data has no labelled test {noun}, so its validation {noun} are the test set."
            )
    if identities is not None:
        if not names_test:
            is_test = choose_test(identities, table.labels, table.sites, settings.test_share)
            _report_groups(identities, settings)
        with of_the_split():
            if names_test:
                _report_copies(identities, table, noun)
            elif settings.test_share:
                _report_own_split(table, is_test, settings)
    train, test = _split_rows(table, is_test, sorted_by_class)
    return Division(_index(table, train, test), train, test, names_test)


def choose_test(
    identities: Identities, labels: TargetValues, sites: Labels, share: float
) -> NDArray[np.bool_]:
    """Choose the test examples of a source that names none."""
    return hold_out(identities, labels, np.maximum(sites, 0), share, Use.TESTED)


def interleaved(rows: Rows, labels: Labels, sites: Labels, *others: NDArray[np.bool_]) -> Rows:
    """Order the rows so that the first N hold all classes and sites in proportion."""
    position, size = place_in_group(labels[rows], sites[rows], *(each[rows] for each in others))
    return rows[np.lexsort((sites[rows], labels[rows], position / size))]


def _digesting(listing: Listing, digested: list[Digested]) -> Listing:
    """Return the listing with images that add themselves to `digested` as they are read."""

    def images() -> NamedImages:
        for number, (name, image) in enumerate(listing.images()):
            if number == len(digested):
                digested.append((name, content_key(image)))
            yield name, image

    return listing._replace(images=images)


def _identify(
    buffer: DecodeBuffer, entries: list[Entry], digested: list[Digested], labels: Labels
) -> Identities:
    from fedweave.datasets.grouping import find_groups  # a cached data set needs no SciPy

    def read(rows: Rows) -> Iterator[Pixels]:
        return (np.frombuffer(each, np.uint8).reshape(buffer.shape) for each in buffer.read(rows))

    names, contents = zip(*digested, strict=True)
    kept, subjects = [contents[number] for number in buffer.kept], [e.subject for e in entries]
    identities = identify(kept, subjects, buffer.read(range(len(entries))))
    identities["group"], bridges = find_groups(identities, labels, read)
    if bridges:
        pairs = [" and ".join(names[buffer.kept[row]] for row in pair) for pair in bridges]
        warn(
            "These images are of different subjects but look like copies, so their subjects "
            f"count as one: {some_of(pairs, MOST_NAMED_PAIRS)}."
        )
    return identities


def _report_groups(identities: Identities, settings: DatasetSettings) -> None:
    _, group, sizes = np.unique(identities["group"], return_inverse=True, return_counts=True)
    noun = noun_of(settings)
    if together := np.count_nonzero(sizes[group] > 1):
        note(
            f"{together} {noun} are of one subject with others, or look like copies. Each such "
            f"group stays in one split ({np.count_nonzero(sizes > 1)} in all)."
        )
    if settings.test_share and not identities["subject"].any():
        or_pattern = " or .group_pattern" * ("group_pattern" in OWN_SOURCES[settings.name])
        note(
            "The data names no subjects, so only copies stay together. If a patient or object has "
            f"different {noun}, add dataset.group_column{or_pattern}, or the score is too good."
        )


def _report_copies(identities: Identities, table: Numbered, noun: str) -> None:
    for split, others, consequence in (
        ("test", table.splits != "test", "The score is also given without them."),
        ("validation", table.splits == "train", "A new run trains on them instead."),
    ):
        scored = identities[table.splits == split]
        if seen := np.count_nonzero(seen_in(identities[others], scored)):
            warn(
                f"{seen} of the {len(scored)} {split} {noun} that the data names are copies or "
                f"near-copies of training {noun}, or show their subjects. {consequence}"
            )


def _report_own_split(
    table: Numbered, is_test: NDArray[np.bool_], settings: DatasetSettings
) -> None:
    noun, share = noun_of(settings), settings.test_share
    note(f"The data names no test {noun}, so dataset.test_share={share:g} sets some aside.")
    if table.task == "classes" and len(
        untested := np.setdiff1d(table.labels, table.labels[is_test])
    ):
        names = some_of([table.classes[label] for label in untested])
        note(f"These classes are not tested, since they have no subject to spare: {names}.")


def _split_rows(
    table: Numbered, is_test: NDArray[np.bool_], sorted_by_class: bool
) -> tuple[Rows, Rows]:
    """Return the rows of the table that make the training split and the test split, in order."""
    train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    if not sorted_by_class:
        return train, test
    columns = strata_of(table.labels), table.sites, table.splits == "validation"
    return interleaved(train, *columns), interleaved(test, *columns)


def _index(table: Numbered, train: Rows, test: Rows) -> Index:
    def annotations(rows: Rows) -> Annotations:
        sites, held_out = table.sites[rows], table.splits[rows] == "validation"
        return Annotations(
            table.labels[rows],
            sites if table.site_names and (sites >= 0).all() else None,
            held_out if held_out.any() else None,
        )

    splits = annotations(train), annotations(test)
    return Index(*splits, table.classes, table.site_names, table.task, table.schema)


def place_in_group(*columns: NDArray[np.int64 | np.bool_]) -> tuple[Rows, Rows]:
    """Return each row's position among the rows that equal it in all columns, and their number."""
    _, group, sizes = np.unique(np.stack(columns), axis=1, return_inverse=True, return_counts=True)
    group, position = group.ravel(), np.empty(len(columns[0]), np.int64)
    starts = np.repeat(sizes.cumsum() - sizes, sizes)
    position[np.argsort(group, kind="stable")] = np.arange(len(group)) - starts
    return position, sizes[group]
