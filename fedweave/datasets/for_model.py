"""Reads labelled data as a saved model takes it: in its shape, on its scales, by its names."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedweave.core.metrics import TASKS
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.core.settings.values import suggest
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.encoded import encoded
from fedweave.datasets.encoding.encoding import Encoding
from fedweave.datasets.images import Split
from fedweave.datasets.loading import load_dataset
from fedweave.datasets.metadata import DataMetadata
from fedweave.datasets.names import label_numbers, some_of
from fedweave.datasets.tables.table import Kind, column_key
from fedweave.errors import UsageError

MOST_NAMED = 10


def settings_for(
    dataset: DatasetSettings, model: DataMetadata, framing: str | None
) -> DatasetSettings:
    """Return the keys that read `dataset` for a model. Deep pixels keep the range that it has."""
    inputs = model.inputs
    if (dataset.name == "table") != (inputs.kind == "table") or (
        inputs.kind == "signal" and dataset.name != "npz"
    ):
        raise UsageError(f"The model takes {inputs.noun}, which dataset={dataset.name} lacks.")
    keys: dict[str, object] = {"task": model.task, "classes": list(model.classes)}
    if model.encoding and model.encoding.features:
        keys |= {"columns": model.encoding.kinds}
    elif inputs.kind == "image":
        *size, channels = model.shape
        keys |= {"size": None if framing else tuple(size), "max_size": None, "channels": channels}
    keys |= {"kind": inputs.kind} if dataset.name == "npz" else {}
    return dataset.model_copy(update=keys | {"framing": framing})


def load_for(dataset: DatasetSettings, model: DataMetadata) -> CachedSet:
    """Load the raw data of `settings_for`, with its targets in the model's order.

    Classes that the model lacks follow its own. Such labels and numeric targets are left out,
    though their names follow too.
    """
    data = load_dataset(dataset)
    if model.encoding and model.encoding.channels and data.shape != model.shape:
        raise UsageError(
            f"{dataset.path} has {data.inputs.describe()}, and the model takes "
            f"{model.inputs.describe()}."
        )
    numbers = label_numbers(data.classes, model.classes)
    if data.task == "regression" and len(data.classes) == len(model.classes) == 1:
        numbers = [0]  # `dataset.label_column` has said which it is
    others = [name for name, number in zip(data.classes, numbers, strict=True) if number is None]
    lacking = [name for at, name in enumerate(model.classes) if at not in numbers]
    if lacking and needs_every_output(data, dataset):
        raise UsageError(
            f"The model has the {TASKS[data.task].output} {some_of(lacking, MOST_NAMED)}, and the "
            f"data only {some_of(data.classes, MOST_NAMED)}. Correct dataset.label_column."
        )
    further = iter(range(len(model.classes), len(model.classes) + len(others)))
    order = [next(further) if number is None else number for number in numbers]
    return renumbered(data, order, (*model.classes, *others), len(model.classes))


def needs_every_output(data: CachedSet, dataset: DatasetSettings) -> bool:
    """Tell whether the data says nothing of an output that it lacks. A list of labels says no."""
    columns = dataset.label_columns
    has_columns = len(columns) > 1 or data.classes == columns or dataset.name == "npz"
    return data.task == "regression" or (data.task == "labels" and has_columns)


def renumbered(data: CachedSet, numbers: list[int], names: tuple[str, ...], kept: int) -> CachedSet:
    """Give the outputs these numbers among `names`. Of labels and targets, the first are `kept`."""

    def renumber(split: Split) -> Split:
        if split.labels.ndim == 1:
            return replace(split, labels=np.array(numbers, np.int64)[split.labels])
        targets = np.zeros((len(split), len(names)), split.labels.dtype)
        targets[:, numbers] = split.labels
        return replace(split, labels=targets[:, :kept])

    return replace(data, train=renumber(data.train), test=renumber(data.test), classes=names)


def load_encoded(dataset: DatasetSettings, model: DataMetadata) -> CachedSet:
    return encoded(load_for(dataset, model), model.encoding)


def needed_columns(encoding: Encoding | None) -> dict[str, Kind]:
    """Return the kinds of the columns that have a bearing on a model's answers."""
    return {each.name: each.kind for each in encoding.features if each.width} if encoding else {}


def check_absent(
    encoding: Encoding | None,
    absent: Collection[str],
    allowed: Sequence[str],
    source: object,
    header: Iterable[str] = (),
) -> None:
    """Refuse a table that lacks a column, unless the user expects that. It may be misspelt."""
    known = {column_key(name): name for name in (encoding.kinds if encoding else ())}
    for name in (each for each in allowed if column_key(each) not in known):
        raise UsageError(f"The model has no column {name!r}.{suggest(name, known.values())}")
    excused, needed = set(map(column_key, allowed)), needed_columns(encoding)
    if lacking := [each for each in absent if each in needed and column_key(each) not in excused]:
        others = [each for each in header if column_key(each) not in known]
        has = f" Its other columns are {some_of(others, MOST_NAMED)}." if others else ""
        flags = " ".join(f"--absent {shlex.quote(each)}" for each in lacking[:MOST_NAMED])
        raise UsageError(
            f"{source} has no column {some_of(list(map(repr, lacking)), MOST_NAMED)}.{has} "
            f"Correct the header. If the values were never recorded, add {flags}, or call "
            "with_absent in Python."
        )
