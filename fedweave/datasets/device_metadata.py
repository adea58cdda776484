"""Defines what a device tells of its data before a run. It holds no value of any example."""

from typing import Annotated

from annotated_types import Len, MaxLen
from pydantic import Field

from fedweave.core.settings.inputs import InputKind, TaskName
from fedweave.core.settings.values import Count, Section
from fedweave.datasets.device_images import DeviceImages
from fedweave.datasets.tables.limits import MOST_COLUMNS
from fedweave.datasets.tables.table import Kind


class DeviceData(Section):
    """What a device tells the server of its data before a run, beside its classes."""

    kind: InputKind = "image"
    task: TaskName = "classes"
    columns: Annotated[dict[str, Kind], MaxLen(MOST_COLUMNS)] = Field(default_factory=dict)
    shape: Annotated[list[Count], Len(2, 2)] | None = None  # of a signal
    images: DeviceImages = DeviceImages()
    is_in_doubt: bool = False  # why stays on the device, since it names files and cells
