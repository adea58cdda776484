"""Fits a new run's keys to its kind of input and its task, and refuses those that do not suit."""

from typing import Any

from pydantic import ValidationError

from fedweave.core.settings.inputs import OWN_SOURCES, DatasetSettings
from fedweave.core.settings.run import Settings
from fedweave.core.settings.values import explain
from fedweave.datasets.inputs import noun_of
from fedweave.datasets.loading import with_kind
from fedweave.errors import UsageError


def kind_in_data(values: dict[str, Any]) -> list[str]:
    """Return the override for an .npz file of signals, since the default model follows that."""
    dataset = values["dataset"]
    if dataset.get("name") != "npz" or dataset.get("kind") or not dataset.get("path"):
        return []
    try:
        kind = with_kind(DatasetSettings.model_validate(dataset)).kind
    except ValidationError as error:
        raise UsageError(explain(error, "dataset")) from error
    return [f"dataset.kind={kind}"] if kind else []


def fill_in_task(values: dict[str, Any], found: str | None) -> None:
    """Tell the reader which task was asked for. Without one, take the one `found` in the data."""
    if "task" in values["dataset"]:
        raise UsageError("dataset.task is not a setting. Did you mean task?")
    if asked := values.get("task"):
        values["dataset"]["task"] = asked
    else:
        has_targets = values["dataset"].get("name") in (*OWN_SOURCES, "devices")
        values["task"] = found if has_targets else "classes"


def check_input_keys(settings: Settings, given_keys: set[str]) -> None:
    dataset, model, scheme = settings.dataset, settings.model, settings.partition
    if settings.task != "classes" and dataset.name not in (*OWN_SOURCES, "devices"):
        raise UsageError(f"dataset={dataset.name} has classes, so task={settings.task} is refused.")
    if dataset.name == "npz" and dataset.kind == "table":
        raise UsageError("dataset.kind of an .npz file is image or signal. Use dataset=table.")
    if dataset.input_kind == "image":
        return
    for key, is_set in {
        "dataset.size": dataset.size,
        "dataset.channels": dataset.channels and "dataset.channels" in given_keys,
        "dataset.pixel_range": dataset.pixel_range,
        "dataset.skip_corrupt": dataset.skip_corrupt,
        "train.augment": settings.train.augment,
        "eval.sign_stability": settings.eval.sign_stability,
        "partition.groups": len(scheme.group_sizes) > 1,
        "partition.shift": scheme.shift == "graded" or "partition.shift" in given_keys,
        f"model={model.name}": model.is_backbone,
        "model.pretrained=imagenet": model.pretrained == "imagenet",
        **{f"model.{key}": getattr(model, key) for key in ("size", "framing", "mean", "std")},
    }.items():
        if is_set:
            raise UsageError(f"{key} is for images, and this data has {noun_of(dataset)}.")
