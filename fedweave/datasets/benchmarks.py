"""Loads the data sets that are known by name, and checks that their files are what they claim."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedweave.core.files import cache_root
from fedweave.core.settings.framing import Framing
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.cache import CachedSet, cached
from fedweave.datasets.decoding.size_and_range import is_framed_by_network
from fedweave.datasets.images import ImageSet
from fedweave.datasets.listing import Entry, Inspection, Listing
from fedweave.datasets.sources.benchmarks import BENCHMARKS, download, list_digits, locate
from fedweave.datasets.splits import assemble, place_in_group
from fedweave.datasets.streaming import StreamedSet
from fedweave.errors import UsageError

NAMES = ("digits", *BENCHMARKS)
# Enlarged three times, since LeNet-5 cannot take 8×8.
DIGITS = DatasetSettings(name="digits", size=24)


def load_benchmark(settings: DatasetSettings) -> CachedSet:
    name = settings.name
    if name == "digits":
        if settings.path:
            raise UsageError(
                "dataset.path is set, but the digits take none. Add dataset=table for rows, "
                "dataset=folder for images, dataset=npz for arrays, or a data set's name."
            )
        data = cached(name, [], lambda: assemble(_testing_every_fifth(list_digits()), DIGITS))
    else:
        folder = Path(settings.path) if settings.path else cache_root() / "downloads"
        source = locate(name, folder) if settings.path else download(name, folder)
        data = cached(name, source.files, lambda: _decode(name, source.read(), folder), str(folder))
    framing, (height, width, _) = Framing.of(settings.framing), data.shape
    needs_framing = framing and not is_framed_by_network((height, width), framing)
    if not (settings.size or settings.channels or needs_framing):
        return data
    variant = f"{data.digest} {settings.height_and_width} {settings.channels} {framing}"
    return cached(name, [], lambda: assemble(_list_rows(data), settings), variant)


def _testing_every_fifth(listing: Listing) -> Listing:
    """Make every fifth image of each class a test image."""
    places, _ = place_in_group(np.array([int(entry.label) for entry in listing.entries]))
    splits = np.where(places % 5 == 4, "test", "train").tolist()
    entries = [Entry(e.label, split) for e, split in zip(listing.entries, splits, strict=True)]
    return listing._replace(entries=entries)


def _list_rows(data: ImageSet) -> Listing:
    splits = {"train": data.train, "test": data.test}
    height, width, _ = data.shape
    entries = [Entry(data.classes[label], name) for name in splits for label in splits[name].labels]
    return Listing(
        entries,
        lambda: (("An image", image) for split in splits.values() for image in split.images),
        data.classes,
        inspect=lambda: Inspection(Counter({(height, width): len(entries)})),
    )


def _decode(name: str, content: Listing | StreamedSet, folder: Path) -> StreamedSet:
    """Return the rows as the files have them, if they are those of the named data set."""
    expected = BENCHMARKS[name]
    settings = DatasetSettings.model_validate({"name": name, "path": str(folder), "test_share": 0})
    data = assemble(content, settings, expected.shape) if isinstance(content, Listing) else content
    classes = data.index.classes
    if (data.shape, len(classes)) != (expected.shape, expected.classes):
        raise UsageError(
            f"dataset.path={folder} is not {name}: it has {len(classes)} classes and images "
            f"of shape {data.shape}, where {name} has {expected.classes} and {expected.shape}."
        )
    for split in (data.index.train, data.index.test):
        if not len(split):
            raise UsageError(f"dataset.path={folder} has a split of 0 images.")
        if stray := set(split.labels.tolist()) - set(range(expected.classes)):
            raise UsageError(
                f"dataset.path={folder} holds the label {min(stray)}, "
                f"outside 0 to {expected.classes - 1}."
            )
    if expected.class_names and classes == tuple(map(str, range(expected.classes))):
        return replace(data, index=replace(data.index, classes=expected.class_names))
    return data
