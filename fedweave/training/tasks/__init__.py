"""Holds all that depends on what is predicted: one class, several labels, or numbers."""

from fedweave.datasets.metadata import DataMetadata
from fedweave.training.tasks.base import Sums as Sums
from fedweave.training.tasks.base import Task as Task
from fedweave.training.tasks.classes import Classes as Classes
from fedweave.training.tasks.labels import Labels as Labels
from fedweave.training.tasks.regression import Regression as Regression


def task_of(data: DataMetadata) -> Task:
    """Return the task of a data set, or of a model by its `data`."""
    outputs = len(data.classes)
    if data.task != Regression.name:
        return {Classes.name: Classes, Labels.name: Labels}[data.task](outputs)
    # A run is checked before its clients have agreed on the scales.
    agreed = (
        [(each.centre, each.deviation) for each in data.encoding.targets] if data.encoding else []
    )
    centre, scale = zip(*(agreed or [(0.0, 1.0)] * outputs), strict=True)
    return Regression(outputs, centre, scale)
