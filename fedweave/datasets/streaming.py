"""Carries decoded examples to the cache a block at a time, so that they need not fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import PixelRange
from fedweave.datasets.images import Identities, ImageSet, Index
from fedweave.datasets.inputs import Shape

Blocks = Iterable[bytes | memoryview]
"""The inputs of a split in row order. They can be read once."""


@dataclass(frozen=True)
class StreamedSet:
    index: Index
    shape: Shape
    train: Blocks
    test: Blocks
    skipped: tuple[str, ...] = ()  # each corrupt image, and why
    pixel_range: PixelRange | None = None  # of its deep pixels
    files: Sequence[list[str]] = ()  # of each split, if every example is a file or a line of one
    identities: Sequence[Identities] = ()  # of each split, if the data is the user's own
    sorted_by_class: bool = False  # in the source
    names_test: bool = True  # whether the source does, or `dataset.test_share` made the split
    dtype: str = "|u1"  # of the blocks, as numpy writes it
    date_orders: dict[str, str] = field(default_factory=dict)  # that a table showed
    absent: tuple[str, ...] = ()  # columns that were asked for

    @classmethod
    def of(cls, data: ImageSet) -> Self:
        train, test = blocks_of(data.train.images), blocks_of(data.test.images)
        return cls(data.index, data.shape, train, test, data.skipped, data.pixel_range)


def blocks_of(*arrays: NDArray[Any]) -> Iterator[memoryview]:
    return (np.ascontiguousarray(images).data for images in arrays)
