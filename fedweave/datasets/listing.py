"""What a source says about its images, before any is decoded."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fedweave.datasets.decoding import ImageLike
from fedweave.datasets.images import ImageSet

NamedImages = Iterable[tuple[str, ImageLike]]
"""Each with a name for messages."""


class Entry(NamedTuple):
    label: str | int  # a name, or a position in the listing's classes
    split: str = "train"  # or validation, or test
    site: str = ""


class Listing(NamedTuple):
    entries: list[Entry]
    images: NamedImages  # in the same order
    classes: tuple[str, ...] = ()  # if the source numbers them itself
    sorted_by_class: bool = False


class Source(NamedTuple):
    """The files are found on every load, and read only if the cache is older than they are."""

    files: Sequence[str | Path]
    read: Callable[[], Listing | ImageSet]  # the latter if the files hold numbered rows of pixels
