"""Predicts labelled images other than a simulation's test set: a device's, or any that are given.

Images that the run trained or validated on are known by their content, and are left out.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedweave.core.settings.inputs import OWN_SOURCES, DatasetSettings
from fedweave.datasets.decoding.image import IMAGE_SUFFIXES
from fedweave.datasets.description import MOST_NAMES, log_warnings
from fedweave.datasets.history import Listed
from fedweave.datasets.images import Rows
from fedweave.datasets.loading import load_dataset
from fedweave.datasets.names import label_numbers, some_of
from fedweave.datasets.notes import refuse_doubts
from fedweave.datasets.partitions.run_split import split_of_run
from fedweave.datasets.sources.walking import walk
from fedweave.errors import UsageError
from fedweave.models.saved import ModelMetadata
from fedweave.serving.evaluation import Predictions
from fedweave.serving.model_files import client_names, clients_with_models, model_file
from fedweave.serving.prediction import BATCH, load_file, scores_of
from fedweave.store.device_folder import DeviceFolder
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from fedweave.store.splits import StoredSplit, Use


@dataclass
class Request:
    """Names the models to score, and the `dataset.*` keys that the user gave."""

    run: RunFolder  # or a model file
    keys: Mapping[str, Any]
    client: int | None = None
    round: str | None = None
    trust: str | None = None
    includes_seen: bool = False
    notes: list[str] = field(default_factory=list)  # on what was scored, for the report

    @property
    def device(self) -> DeviceFolder | None:
        """The folder of the device whose run this is."""
        runs = self.run.path.resolve().parent
        folder = DeviceFolder(runs.parent)
        return folder if runs == folder.runs and folder.config.exists() else None


def source_at(path: str) -> str | None:
    """Name the source that reads `path`, if its files tell."""
    if path.lower().endswith((".npz", ".csv")):
        return "npz" if path.lower().endswith(".npz") else "folder"
    return "folder" if Path(path).is_dir() and any(walk(path, IMAGE_SUFFIXES)) else None


def predict_other_images(request: Request) -> tuple[list[Predictions], list[str]]:
    """Return each model's answers, and the classes: the models' own, and then those they lack."""
    files = _model_files(request)
    metadata = ModelMetadata.of(next(iter(files.values())))
    dataset = _dataset(request, metadata)
    listed = Listed(data := load_dataset(dataset))
    refuse_doubts(data.notes)
    # Nothing is split here, so it does not matter how a run would do that.
    log_warnings(data, " ".join(each.text for each in data.notes if each.is_of_split))
    rows = _rows(request, listed, dataset)
    classes, numbers = list(metadata.classes), label_numbers(data.classes, metadata.classes)
    for label in np.unique(listed.labels[rows]):
        if numbers[label] is None:
            numbers[label] = len(classes)
            classes.append(data.classes[label])
    if lacking := classes[len(metadata.classes) :]:
        names = some_of(lacking, MOST_NAMES)
        request.notes.append(f"The model has no class {names}, so those images count as wrong.")
    labels, found = np.array([number or 0 for number in numbers])[listed.labels], []
    for name, own in _shares(request, list(files), listed, rows):
        model = load_file(files[name], request.trust)
        scores = torch.cat([scores_of(model, each) for each in listed.batches(own, BATCH)])
        probability, predicted = (each.numpy() for each in scores.float().softmax(1).max(1))
        images = [listed.files[row] if listed.files else str(row) for row in own]
        found.append(Predictions(name, images, labels[own], predicted, probability))
    return found, classes


def _model_files(request: Request) -> dict[str, Path]:
    """Return the models to score by their clients' names: the one asked for, or else all."""
    run, clients = request.run, [request.client]
    if request.client is None and run.path.is_dir():
        clients = list(clients_with_models(served_round(run, request.round))) or clients
    names = client_names(run) if run.path.is_dir() else []

    def name_of(client: int | None) -> str:
        if client is not None and 0 <= client < len(names):
            return names[client]
        return "global" if client is None else str(client)

    return {name_of(each): model_file(run.path, each, request.round) for each in clients}


def _dataset(request: Request, model: ModelMetadata) -> DatasetSettings:
    """Read the data in the model's shape, and with the run's other keys if it is of that kind."""
    run, keys, usual = request.run, dict(request.keys), None
    if device := request.device:
        usual = device.read_config().data(device, DatasetSettings(name="devices"))
    elif run.path.is_dir() and run.config.exists():
        usual = run.read_settings().dataset
    if not (device or keys.get("path") or keys.get("repo")):
        raise UsageError(f"{run.path} has no images here. Name some with dataset.path=DIR.")
    usual = usual if usual and usual.name in OWN_SOURCES else DatasetSettings(name="folder")
    name = keys.get("name") or (keys.get("path") and source_at(keys["path"])) or usual.name
    if name not in OWN_SOURCES:
        raise UsageError(f"evaluate reads a dataset of {', '.join(OWN_SOURCES)}.")
    known = usual if name == usual.name else DatasetSettings.model_validate({"name": name})
    if keys.keys() & {"path", "repo"}:
        keys = {"path": None, "repo": None, "test_share": 0.0} | keys
    *size, channels = model.image_shape
    shape = {
        "size": None if model.framing else tuple(size),
        "max_size": None,
        "channels": channels,
        "framing": model.framing,
        "classes": list(model.classes),
    }
    pixel_range = {"pixel_range": model.pixel_range or usual.pixel_range}
    return known.model_copy(update=pixel_range | keys | shape)


def _rows(request: Request, listed: Listed, dataset: DatasetSettings) -> Rows:
    """Choose the images to score: the data's test split or else all, less those that were seen."""
    rows = np.sort(listed.test) if listed.data.names_test else np.arange(len(listed.labels))
    if listed.data.names_test and len(listed.train):
        request.notes.append("Only the data's test split is scored.")
    if request.includes_seen:
        request.notes.append("Images that the run trained or validated on are included.")
        return rows
    if not (split := _split(request, listed, dataset)):
        request.notes.append("Which images the run trained on is not known here.")
        return rows
    unseen = rows[listed.uses(split)[rows] >= Use.TESTED]
    if not len(unseen):
        raise UsageError(
            f"The run has trained or validated on all {len(rows)} images, or on their copies or "
            "subjects. Give new ones, or add --include-seen."
        )
    if seen := len(rows) - len(unseen):
        request.notes.append(
            f"{seen} of the {len(rows)} images are left out, since the run trained or validated "
            "on them, or on their copies or subjects."
        )
    return unseen


def _split(request: Request, listed: Listed, dataset: DatasetSettings) -> StoredSplit | None:
    folder = request.run.path.resolve()
    if folder.is_file():
        folder = next((each.parent for each in folder.parents[:2] if each.name == "models"), folder)
    if stored := StoredSplit.load(folder):
        return stored
    if device := Request(RunFolder(folder), {}).device:
        own = device.read_config().data(device, dataset)
        return Listed(load_dataset(own)).split_on_device(folder, own.test_share)
    return split_of_run(RunFolder(folder), dataset) if RunFolder(folder).config.exists() else None


def _shares(
    request: Request, clients: list[str], listed: Listed, rows: Rows
) -> Iterator[tuple[str, Rows]]:
    """Give each client its own site's images if the data names the run's sites, or else all."""
    owners = label_numbers(listed.data.sites, clients)
    if len(clients) > 1 and listed.sites is not None and None not in owners:
        owner = np.array(owners)[listed.sites[rows]]
        yield from ((clients[each], rows[owner == each]) for each in np.unique(owner))
        return
    if len(clients) > 1:
        request.notes.append(
            f"Each of the {len(clients)} clients' models is given all {len(rows)} images. "
            "--client chooses one."
        )
    yield from ((name, rows) for name in clients)
