"""Says what an example is to a network: an image, a row of a table, or a window of a signal."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import DatasetSettings, InputKind

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Inputs(ABC):
    """A kind of input, at the shape in which one example is stored."""

    shape: Shape

    kind: ClassVar[InputKind]
    noun: ClassVar[str]  # in the plural, for messages
    shape_key: ClassVar[str] = "shape"  # in a model file's metadata

    @property
    def network_shape(self) -> Shape:
        """The shape of one example in a batch."""
        return self.shape

    @abstractmethod
    def describe(self) -> str:
        """Return words that can follow a count, such as "rows of 13 columns"."""

    def describe_encoded(self) -> str:
        """Describe the examples where the shape is that which a network takes."""
        return self.describe()

    def noise(self, count: int) -> NDArray[Any]:
        """Return made-up examples to try a network on, the same on every call."""
        return np.random.default_rng(0).standard_normal((count, *self.shape), np.float32)


class Images(Inputs):
    """Height × width × channels of bytes."""

    kind, noun, shape_key = "image", "images", "image_shape"

    @property
    def network_shape(self) -> Shape:
        height, width, channels = self.shape
        return channels, height, width

    def describe(self) -> str:
        height, width, channels = self.shape
        return f"{'grey' if channels == 1 else 'colour'} images of {width}×{height} pixels"

    def noise(self, count: int) -> NDArray[Any]:
        return np.random.default_rng(0).integers(256, size=(count, *self.shape)).astype(np.uint8)


class TableRows(Inputs):
    """A number for each column, and once they are encoded, for each of the network's inputs."""

    kind, noun = "table", "rows"

    def describe(self) -> str:
        return f"rows of {_counted(self.shape[0], 'column')}"

    def describe_encoded(self) -> str:
        return f"rows that are encoded as {_counted(self.shape[0], 'input')}"


class Signals(Inputs):
    """Channels × length of floats."""

    kind, noun = "signal", "windows"

    def describe(self) -> str:
        channels, length = self.shape
        return f"windows of {_counted(channels, 'channel')} × {_counted(length, 'step')}"


BY_AXES: dict[int, type[Inputs]] = {1: TableRows, 2: Signals, 3: Images}


def inputs_of(shape: Shape) -> Inputs:
    """Return the inputs whose examples are stored in this shape."""
    return BY_AXES[len(shape)](tuple(shape))


def noun_of(settings: DatasetSettings) -> str:
    return next(each.noun for each in BY_AXES.values() if each.kind == settings.input_kind)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
