"""Decoded images, as every reader returns them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.decoding import Picture, Pixels, UnreadableError, read_picture
from fedweave.errors import UsageError

Labels = NDArray[np.int64]
ImageShape = tuple[int, int, int]
"""Height, width, channels."""


@dataclass(frozen=True)
class Split:
    images: Pixels  # count × height × width × channels
    labels: Labels
    sites: Labels | None = None  # where each row comes from, if the source says
    held_out: NDArray[np.bool_] | None = None  # the source's own validation rows

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, count: int | None) -> Self:
        sites, held_out = self.sites, self.held_out
        return type(self)(
            self.images[:count],
            self.labels[:count],
            None if sites is None else sites[:count],
            None if held_out is None else held_out[:count],
        )

    def blocks(self) -> Iterator[bytes | memoryview]:
        """The pixels in row order, in pieces that fit in memory."""
        yield np.ascontiguousarray(self.images).data


@dataclass(frozen=True)
class ImageSet:
    train: Split
    test: Split
    classes: tuple[str, ...]
    sites: tuple[str, ...] = field(default=(), kw_only=True)
    skipped: tuple[str, ...] = field(default=(), kw_only=True)  # each corrupt image, and why

    @property
    def shape(self) -> ImageShape:
        _, height, width, channels = self.train.images.shape
        return height, width, channels


def decode_image(picture: Picture, shape: ImageShape, origin: str) -> Pixels:
    """An image of a benchmark, which must have its size already."""
    height, width, channels = shape
    try:
        pixels = read_picture(picture, None, channels)
    except UnreadableError as error:
        raise UsageError(f"{origin} {error}. Replace or remove it.") from error
    if pixels.shape != shape:
        raise UsageError(
            f"{origin} is {pixels.shape[1]}×{pixels.shape[0]} pixels where {width}×{height} "
            "are expected. Do dataset and dataset.path name the same data?"
        )
    return pixels


def numbered_classes(*splits: Split) -> tuple[str, ...]:
    """Names for the classes of a source that has only numbers."""
    highest = max(int(split.labels.max(initial=0)) for split in splits)
    if highest > sum(map(len, splits)):
        raise UsageError(f"dataset.path holds the label {highest}; labels should count from 0.")
    return tuple(map(str, range(highest + 1)))
