"""Predicts labelled examples other than a simulation's test set: a device's, or any that are given.

Those that the run trained or validated on are known by their content, and are left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedweave.core.metrics import TASKS
from fedweave.core.settings.inputs import OWN_SOURCES, DatasetSettings
from fedweave.datasets.description import MOST_NAMES, log_warnings
from fedweave.datasets.device_data import for_this_device
from fedweave.datasets.encoded import encoded
from fedweave.datasets.for_model import load_for, settings_for
from fedweave.datasets.history import Listed
from fedweave.datasets.images import Rows
from fedweave.datasets.loading import load_dataset
from fedweave.datasets.names import label_numbers, some_of
from fedweave.datasets.notes import refuse_doubts
from fedweave.datasets.partitions.run_split import split_of_run
from fedweave.errors import UsageError
from fedweave.models.saved import ModelMetadata
from fedweave.serving.evaluation import Evaluation, Predictions
from fedweave.serving.model_files import client_names, clients_with_models, model_file
from fedweave.serving.prediction import load_file
from fedweave.serving.readers import reader_for
from fedweave.store.device_folder import DeviceFolder
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from fedweave.store.splits import StoredSplit, Use
from fedweave.training.tasks import task_of

BATCH = 32


@dataclass
class Request:
    """Names the models to score, and the `dataset.*` keys that the user gave."""

    run: RunFolder  # or a model file
    keys: Mapping[str, Any]
    client: int | None = None
    round: str | None = None
    trust: str | None = None
    includes_seen: bool = False
    absent: Sequence[str] = ()  # the columns that a table may lack
    notes: list[str] = field(default_factory=list)  # on what was scored, for the report

    @property
    def device(self) -> DeviceFolder | None:
        """The folder of the device whose run this is."""
        runs = self.run.path.resolve().parent
        folder = DeviceFolder(runs.parent)
        return folder if runs == folder.runs and folder.config.exists() else None


def evaluate_other_data(request: Request) -> Evaluation:
    files = _model_files(request)
    metadata = ModelMetadata.of(next(iter(files.values())))
    model, dataset = metadata.data, _dataset(request, metadata)
    raw = Listed(data := load_for(dataset, model))
    refuse_doubts(data.notes)
    # Nothing is split here, so it does not matter how a run would do that.
    log_warnings(data, " ".join(each.text for each in data.notes if each.is_of_split))
    rows, listed = _rows(request, raw, dataset), Listed(encoded(data, model.encoding))
    noun, others = model.inputs.noun, data.classes[len(model.classes) :]
    if task_of(model).has_classes:
        present = np.unique(raw.labels[rows])
        others = tuple(data.classes[each] for each in present if each >= len(model.classes))
        model = replace(model, classes=data.classes) if others else model
        outcome = f"so those {noun} count as wrong"
    else:
        outcome = "which is left out"
    if others:
        lacking = f"{TASKS[model.task].output} {some_of(others, MOST_NAMES)}"
        request.notes.append(f"The model has no {lacking}, {outcome}.")
    found, further = [], (0, len(model.classes) - len(metadata.classes))
    for name, own in _shares(request, list(files), listed, rows):
        outputs = load_file(files[name], request.trust).outputs(listed.batches(own, BATCH))
        outputs = torch.nn.functional.pad(outputs, further, value=-torch.inf)
        names = [raw.files[row] if raw.files else str(row) for row in own]
        targets = torch.from_numpy(listed.labels[own])
        constant = task_of(model).constant(targets)
        found.append(Predictions(name, names, raw.labels[own], targets, outputs, constant))
    return Evaluation(model, found, f"giving each client's {noun} the best single answer for them")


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
        noun = model.inputs.noun
        raise UsageError(f"{run.path} has no {noun} here. Name some with dataset.path=PATH.")
    reader = reader_for(model, model.framing).expecting(request.absent)
    usual = usual if usual and usual.name in OWN_SOURCES else reader.usual_dataset()
    name = keys.get("name") or (keys.get("path") and reader.source_at(keys["path"])) or usual.name
    if name not in OWN_SOURCES:
        raise UsageError(f"evaluate reads a dataset of {', '.join(OWN_SOURCES)}.")
    known = usual if name == usual.name else DatasetSettings.model_validate({"name": name})
    if is_given := keys.keys() & {"path", "repo"}:
        keys = {"path": None, "repo": None, "test_share": 0.0} | keys
    pixel_range = {"pixel_range": model.pixel_range or usual.pixel_range}
    dataset = settings_for(known.model_copy(update=pixel_range | keys), model.data, model.framing)
    return reader.checked(dataset, keys) if is_given else for_this_device(dataset)


def _rows(request: Request, listed: Listed, dataset: DatasetSettings) -> Rows:
    """Choose the examples to score: the data's test split or else all, less the seen ones."""
    noun = listed.data.inputs.noun
    rows = np.sort(listed.test) if listed.data.names_test else np.arange(len(listed.labels))
    if listed.data.names_test and len(listed.train):
        request.notes.append("Only the data's test split is scored.")
    if request.includes_seen:
        request.notes.append(
            f"{noun.capitalize()} that the run trained or validated on are included."
        )
        return rows
    if not (split := _split(request, listed, dataset)):
        request.notes.append(f"Which {noun} the run trained on is not known here.")
        return rows
    unseen = rows[listed.uses(split)[rows] >= Use.TESTED]
    if not len(unseen):
        raise UsageError(
            f"The run has trained or validated on all {len(rows)} {noun}, or on their copies or "
            "subjects. Give new ones, or add --include-seen."
        )
    if seen := len(rows) - len(unseen):
        request.notes.append(
            f"{seen} of the {len(rows)} {noun} are left out, since the run trained or validated "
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
        own = for_this_device(device.read_config().data(device, dataset))
        return Listed(load_dataset(own)).split_on_device(folder, own.test_share)
    return split_of_run(RunFolder(folder), dataset) if RunFolder(folder).config.exists() else None


def _shares(
    request: Request, clients: list[str], listed: Listed, rows: Rows
) -> Iterator[tuple[str, Rows]]:
    """Give each client its own site's examples if the data names the run's sites, or else all."""
    owners = label_numbers(listed.data.sites, clients)
    if len(clients) > 1 and listed.sites is not None and None not in owners:
        owner = np.array(owners)[listed.sites[rows]]
        yield from ((clients[each], rows[owner == each]) for each in np.unique(owner))
        return
    if len(clients) > 1:
        request.notes.append(
            f"Each of the {len(clients)} clients' models is given all {len(rows)} "
            f"{listed.data.inputs.noun}. --client chooses one."
        )
    yield from ((name, rows) for name in clients)
