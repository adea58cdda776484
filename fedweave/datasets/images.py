"""Defines a data set: its examples, and what is known of each row."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import PixelRange, TaskName
from fedweave.datasets.inputs import Inputs, Shape, inputs_of

if TYPE_CHECKING:
    from PIL.Image import Image

    from fedweave.datasets.tables.table import Kind

Openable: TypeAlias = "str | Path | bytes | Image"
"""A file, its content, or Pillow's image."""
ImageLike: TypeAlias = "Openable | NDArray[Any]"
"""An array is height × width (× channels) of bytes, or of floats from 0 to 1."""
Pixels = NDArray[np.uint8]
Labels = NDArray[np.int64]
TargetValues = NDArray[Any]
"""A class's number for each example, or else floats of examples × labels or targets."""
Rows = NDArray[np.int64]
Schema: TypeAlias = "tuple[tuple[str, Kind, tuple[str, ...]], ...]"
"""The name, the kind and the categories of each column of a table."""
Identities = NDArray[np.void]
"""A record for each example, with the fields of `identities.IDENTITY`."""
Size = tuple[int, int]
"""Height and width."""
ImageShape = tuple[int, int, int]
"""Height, width, channels."""

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Annotations:
    """What is known of each row of a split, apart from its inputs."""

    labels: TargetValues
    sites: Labels | None = None  # where each row comes from, if the source says
    held_out: NDArray[np.bool_] | None = None  # the source's own validation rows

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        return {name: values for name, values in vars(self).items() if values is not None}

    def first(self, count: int | None) -> Self:
        return self.take(slice(count))

    def take(self, rows: Rows | slice) -> Self:
        return type(self)(**{name: values[rows] for name, values in self.columns.items()})


@dataclass(frozen=True)
class Index:
    """A data set without its inputs."""

    train: Annotations
    test: Annotations
    classes: tuple[str, ...]
    sites: tuple[str, ...] = ()
    task: TaskName = "classes"
    schema: Schema = ()


@dataclass(frozen=True)
class Split:
    images: NDArray[Any]  # or other inputs: count × `Inputs.shape`
    labels: TargetValues
    sites: Labels | None = None
    held_out: NDArray[np.bool_] | None = None
    identities: Identities | None = None  # a benchmark has none

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def annotations(self) -> Annotations:
        return Annotations(self.labels, self.sites, self.held_out)

    def first(self, count: int | None) -> Self:
        columns = {name: values for name, values in vars(self).items() if values is not None}
        return type(self)(**{name: values[:count] for name, values in columns.items()})


@dataclass(frozen=True)
class ImageSet:
    train: Split
    test: Split
    classes: tuple[str, ...]  # or the labels, or the targets
    sites: tuple[str, ...] = field(default=(), kw_only=True)
    task: TaskName = field(default="classes", kw_only=True)
    schema: Schema = field(default=(), kw_only=True)  # of a table that is not yet encoded
    date_orders: dict[str, str] = field(default_factory=dict, kw_only=True)  # that a table showed
    absent: tuple[str, ...] = field(default=(), kw_only=True)  # columns that were asked for
    skipped: tuple[str, ...] = field(default=(), kw_only=True)  # each corrupt image, and why
    pixel_range: PixelRange | None = field(default=None, kw_only=True)  # of its deep pixels
    names_test: bool = field(default=True, kw_only=True)  # or `dataset.test_share` made the split

    @property
    def shape(self) -> Shape:
        return self.train.images.shape[1:]

    @property
    def inputs(self) -> Inputs:
        return inputs_of(self.shape)

    @property
    def index(self) -> Index:
        splits = self.train.annotations, self.test.annotations
        return Index(*splits, self.classes, self.sites, self.task, self.schema)
