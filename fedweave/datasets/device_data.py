"""Describes a device's data without its values, and fits it to a run."""

from contextlib import suppress

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.device_images import DeviceImages, check_pixel_range, describe_images
from fedweave.datasets.device_metadata import DeviceData
from fedweave.datasets.encoding.samples import kinds_of
from fedweave.datasets.for_model import needs_every_output, renumbered
from fedweave.datasets.loading import load_dataset, task_in, with_kind
from fedweave.datasets.names import label_numbers
from fedweave.datasets.tables.table import column_key
from fedweave.errors import RefusalError, UsageError


def describe_data(own: DatasetSettings) -> tuple[DeviceData, CachedSet]:
    """Read a device's data as it would choose to, where the settings leave that open."""
    images, own = DeviceImages(), for_this_device(own)
    if own.input_kind == "image":
        images = describe_images(own)
        own = own.model_copy(update={"size": own.size or images.size})
    data = load_dataset(own)
    described = DeviceData(
        kind=own.input_kind,
        task=data.task,
        columns=kinds_of(data),
        shape=list(data.shape) if own.input_kind == "signal" else None,
        images=images,
        is_in_doubt=any(each.is_doubt for each in data.notes),
    )
    return described, data


def has_numeric_targets(own: DatasetSettings) -> bool:
    """Tell whether a device's data makes a regression when no task is asked for."""
    with suppress(UsageError):  # its targets are ambiguous
        return task_in(for_this_device(own.model_copy(update={"task": None}))) == "regression"
    return False


def for_this_device(own: DatasetSettings) -> DatasetSettings:
    """Drop what a run asks for and the device does not have.

    Of a run's columns it keeps those that it takes for features itself. Otherwise a server could
    ask for one that its owner has left out, or for an identifier.
    """
    if (own := with_kind(own)).input_kind == "image":
        return own
    wanted, own = (
        own.columns,
        own.model_copy(update={"size": None, "channels": None, "columns": None}),
    )
    if not (wanted and own.input_kind == "table"):
        return own
    offered = set(map(column_key, kinds_of(load_dataset(own))))
    if not (columns := {n: kind for n, kind in wanted.items() if column_key(n) in offered}):
        raise RefusalError("it has none of the run's columns")
    return own.model_copy(update={"columns": columns})


def check_joining(data: CachedSet, own: DatasetSettings, run: DatasetSettings) -> None:
    """Check a device that is new to a run, which may have begun without it."""
    if own.input_kind != run.input_kind:
        raise RefusalError(f"it holds {data.inputs.noun}, and the run has another kind of input")
    if run.shape and list(data.shape) != run.shape:
        raise RefusalError(f"it has {data.inputs.describe()}, unlike the run")
    if data.task != (run.task or "classes"):
        raise RefusalError(f"its targets are for task={data.task}, unlike the run's")
    if doubts := [each.text for each in data.notes if each.is_doubt]:
        raise RefusalError(
            "it would probably misread its data. Run `fedweave deploy check` there",
            "\n".join(doubts),
        )
    check_pixel_range(data, own, run)


def output_numbers(data: CachedSet, own: DatasetSettings, run: DatasetSettings) -> list[int]:
    """Return the run's number for each of the device's classes, labels or targets."""
    numbers = label_numbers(data.classes, outputs := run.classes or ())
    if None in numbers:
        noun = {"classes": "class", "labels": "label", "regression": "target"}[data.task]
        rest = f"which the run started without. Start a run with every {noun} in dataset.classes"
        raise RefusalError(
            f"it has a {noun} {rest}",
            f"it has the {noun} {data.classes[numbers.index(None)]!r}, {rest}",
        )
    if len(set(numbers)) < len(outputs) and needs_every_output(data, own):
        raise RefusalError("it lacks one of the run's targets")
    return [number for number in numbers if number is not None]


def with_outputs_of(data: CachedSet, own: DatasetSettings, run: DatasetSettings) -> CachedSet:
    """Give the data the run's classes, labels or targets, in the run's order."""
    outputs = tuple(run.classes or ())
    return renumbered(data, output_numbers(data, own, run), outputs, len(outputs))
