"""Defines what a source says about its images, before any is decoded."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from fedweave.core.settings.inputs import PixelRange
from fedweave.datasets.images import ImageLike, Size
from fedweave.datasets.streaming import StreamedSet
from fedweave.datasets.tables.table import Targets

NamedImages = Iterable[tuple[str, ImageLike]]
"""Each with a name for messages."""


class Entry(NamedTuple):
    label: str | int  # a name, or a position in the listing's classes
    split: str = "train"  # or validation, or test
    site: str = ""
    subject: str = ""  # who or what it shows, such as a patient; one name is one subject everywhere


class Inspection(NamedTuple):
    """What must be known of all the images before the first is decoded."""

    sizes: Counter[Size]  # in the order in which they first occur
    pixel_range: PixelRange | None = None  # of deep pixels, where the keys give none


class Listing(NamedTuple):
    entries: list[Entry]
    images: Callable[[], NamedImages]  # in the same order, and from the start on each call
    classes: tuple[str, ...] = ()  # if the source numbers them itself
    sorted_by_class: bool = False
    inspect: Callable[[], Inspection] | None = None  # for arrays, which have no headers
    targets: Targets | None = None  # for each entry and in place of its label, if not classes
    signals: Callable[[], NDArray[Any]] | None = None  # all the windows, in place of images


Content = TypeVar("Content", bound=Listing | StreamedSet, covariant=True)


class Source(NamedTuple, Generic[Content]):
    """A data set's files, and how to read them if the cache is older than they are."""

    files: Sequence[str | Path]
    read: Callable[[], Content]  # a StreamedSet if the files hold numbered rows of pixels
