"""Describes a data set without its examples, so that a run can be planned where they are absent."""

from dataclasses import dataclass, field, replace
from typing import Self

from fedweave.core.settings.inputs import DEVICE_SIDE, DatasetSettings, PixelRange, TaskName
from fedweave.datasets.encoding.encoding import Encoding
from fedweave.datasets.inputs import Inputs, Shape, inputs_of
from fedweave.datasets.tables.table import Kind
from fedweave.errors import UsageError

TRIAL_COLUMNS: dict[str, Kind] = {"first": "number"}
TRIAL_SIGNAL = (1, 128)


@dataclass(frozen=True)
class DataMetadata:
    classes: tuple[str, ...]  # the network's outputs; empty until the devices have reported theirs
    shape: Shape
    digest: str = ""  # of the inputs and targets; empty if they stay on devices
    pixel_range: PixelRange | None = None
    task: TaskName = "classes"
    encoding: Encoding | None = None
    date_orders: dict[str, str] = field(default_factory=dict, compare=False)  # as `dataset.types`

    @classmethod
    def declared(cls, settings: DatasetSettings) -> Self:
        """Return what the keys of `dataset=devices` say of the devices' data."""
        classes, task = tuple(settings.classes or ()), settings.task or "classes"
        # Until the devices have told their shape, the settings are checked at a usual one.
        shape: Shape
        if settings.kind == "table":
            shape = (len(settings.columns or TRIAL_COLUMNS),)
        elif settings.kind == "signal":
            shape = tuple(settings.shape or TRIAL_SIGNAL)
        elif settings.channels:
            shape = (*(settings.height_and_width or (DEVICE_SIDE, DEVICE_SIDE)), settings.channels)
        else:
            raise UsageError("dataset=devices needs dataset.channels.")
        return cls(classes, shape, pixel_range=settings.pixel_range, task=task)

    @property
    def inputs(self) -> Inputs:
        return inputs_of(self.shape)

    def with_encoding(self, encoding: Encoding | None) -> Self:
        """Describe the data as it is once encoded, which changes the width of a table."""
        shape = (encoding.width,) if encoding and encoding.features else self.shape
        return replace(self, shape=shape, encoding=encoding)
