"""Builds the model that a run starts from, and keeps in the run's folder what that takes."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.core.settings.run import Settings
from fedweave.core.tensors import omit
from fedweave.datasets.metadata import DataMetadata
from fedweave.errors import DamagedFileError
from fedweave.models.earlier_run import EarlierRun
from fedweave.models.libraries.base import Backbone
from fedweave.models.model import Model, model_for
from fedweave.models.pretrained import Pretrained, with_metadata
from fedweave.store.run_folder import RunFolder
from fedweave.store.sharing import share_with_other_runs
from fedweave.store.tensor_files import is_intact, load_metadata, load_tensors, save_tensors

FROZEN_ONLY = "frozen_only"  # in a file's metadata: the start of what is trained has its own file


def starting_model(settings: Settings, data: DataMetadata) -> Model:
    start, backbone = None, None
    if settings.init and (start := EarlierRun.of(settings).shared_start(settings.model)):
        start = replace(start, grows_head=settings.init_head == "grow")
    elif settings.model.is_backbone and settings.out:
        if _are_kept(folder := RunFolder(settings.out), settings):
            start = load_kept_weights(folder, settings)
        else:
            backbone = _backbone_so_far(folder)
    model = model_for(settings.model, data, settings.seed, start, backbone)
    # A later file may have too few dates to show whether the day or the month comes first.
    return replace(model, reading=reading_of(settings.dataset, data))


def reading_of(dataset: DatasetSettings, data: DataMetadata) -> dict[str, Any]:
    """Return the keys with which another table is read as this data was."""
    types = data.date_orders | (dataset.types or {})
    return dataset.reading | ({"types": types} if types else {})


def keep_init(settings: Settings) -> None:
    """Make the run independent of the folder that `init` names."""
    if settings.init and not (folder := RunFolder(settings.out)).init.is_dir():
        EarlierRun.of(settings).copy_into(folder)


def keep_weights(settings: Settings, model: Model) -> None:
    """Store the frozen weights or a backbone's, so that the run no longer needs their source."""
    if not (model.frozen or (model.backbone and not settings.init)):
        return
    file = _weights_file(folder := RunFolder(settings.out), settings)
    if not _are_kept(folder, settings):
        if model.frozen:
            _save_apart(folder, model)
        else:
            model.save_starting_weights(file)
    share_with_other_runs(file)


def load_kept_weights(folder: RunFolder, settings: Settings) -> Pretrained:
    """Read what `keep_weights` stored."""
    weights, metadata = load_tensors(file := _weights_file(folder, settings))
    if metadata.get(FROZEN_ONLY):
        weights |= load_tensors(folder.starting_weights)[0]
    return replace(with_metadata({"": weights}, {"kind": "weights"} | metadata), source=str(file))


def _save_apart(folder: RunFolder, model: Model) -> None:
    """Keep what is trained out of the frozen file, which is then the same for every seed."""
    trained = model.stock_weights({})
    save_tensors(folder.starting_weights, trained, {"kind": "weights"})
    metadata = model.backbone_metadata() | {"kind": "weights", FROZEN_ONLY: True}
    save_tensors(folder.frozen_weights, omit(model.starting_weights(), trained), metadata)


def _weights_file(folder: RunFolder, settings: Settings) -> Path:
    return folder.starting_weights if settings.model.tune == "all" else folder.frozen_weights


def _are_kept(folder: RunFolder, settings: Settings) -> bool:
    with suppress(DamagedFileError):
        metadata = load_metadata(_weights_file(folder, settings))
        return is_intact(folder.starting_weights) if metadata.get(FROZEN_ONLY) else bool(metadata)
    return False


def _backbone_so_far(folder: RunFolder) -> Backbone | None:
    """Find how the run has fed its backbone in the models that it saved, so that it goes on so."""
    models = folder.global_model.parent.glob("*.safetensors")
    for file in filter(is_intact, chain(models, folder.candidates.glob("*/*.safetensors"))):
        if described := load_metadata(file).get("backbone"):
            return Backbone.model_validate(described)
    return None
