"""Predicts each test image of a finished run with the model of its client."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fedweave.client_app.runtime import RESIZED_SCORING_BATCH
from fedweave.core.settings.run import Settings
from fedweave.datasets.batches.examples import Examples
from fedweave.datasets.batches.resident import ResidentData
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.images import Labels
from fedweave.datasets.partitions.merging import merged
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partition_file import read_partition_file
from fedweave.datasets.partitions.partitioners import newcomers_of
from fedweave.datasets.partitions.run_split import load_split
from fedweave.errors import UsageError
from fedweave.serving.model_files import client_names, model_of
from fedweave.serving.prediction import Classifier, checked_scores, load_file
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import ServedRound
from fedweave.training.accelerators import prepare_device, warn_of_unused_gpu


@dataclass(frozen=True)
class Predictions:
    """The labels of one client's test images, and its model's answers."""

    client: str
    images: list[str]  # their files, or else their rows
    labels: Labels
    predicted: Labels
    probability: NDArray[np.float32]  # of the predicted class


def predict_test_images(
    served: ServedRound, settings: Settings, trust: str | None, only: int | None = None
) -> Iterator[Predictions]:
    """Predict for each client in the run's accuracy, with its model of the served round."""
    folder = served.run
    source = _load(folder, settings)
    data, files = merged(source, settings), _test_files(source, settings)
    if not _is_of_run(data, folder):
        raise UsageError(
            f"The data is not what {folder.path} was run on. Put back those images, or score "
            "the new ones with dataset.path=DIR."
        )
    partition = Partition(**read_partition_file(folder.partition))
    left_out = newcomers_of(settings).union(map(int, served.record.get("unscored", ())))
    names, device = client_names(folder), _device_of(folder, settings)
    resident, loaded = None, None
    for client, rows in enumerate(partition.test):
        if client in left_out or not len(rows) or only not in (None, client):
            continue
        if (file := model_of(served, client)) != loaded:
            model, loaded = load_file(file, trust), file
            model.network.to(device)
        resident = resident or ResidentData(
            data, partition, settings, (model.mean, model.std), device
        )
        probability, predicted = _answers(model, resident.of_client(client).test)
        images = [files[row] if files else str(row) for row in rows]
        name = names[client] if names else str(client)
        yield Predictions(name, images, data.test.labels[rows], predicted, probability)


def has_own_data(folder: RunFolder, settings: Settings) -> bool:
    """Tell whether `settings` name the very images that the run in `folder` had."""
    with suppress(UsageError):
        return _is_of_run(merged(load_split(settings), settings), folder)
    return False


def _is_of_run(data: CachedSet, folder: RunFolder) -> bool:
    return folder.read_digests().get("dataset", data.digest) == data.digest


def _load(folder: RunFolder, settings: Settings) -> CachedSet:
    if not folder.is_finished():
        raise UsageError(f"{folder.path} has not finished. Carry it on with `fedweave resume`.")
    return load_split(settings)


def _device_of(folder: RunFolder, settings: Settings) -> torch.device:
    """Prepare the device that the run ended on, and its precision. Without that, take the CPU."""
    try:
        return prepare_device(folder.read_summary()["hardware"]["device"], settings.train)
    except UsageError:
        warn_of_unused_gpu("auto")
        return prepare_device("cpu", settings.train)


def _test_files(source: CachedSet, settings: Settings) -> list[str]:
    """List the file of each test row, if the images came from files."""
    train, test = source.read_files() or ([], [])
    return train[: settings.dataset.train_limit] + test if settings.is_pooled else test


@torch.no_grad()
def _answers(model: Classifier, examples: Examples) -> tuple[NDArray[np.float32], Labels]:
    batches = examples.batches(RESIZED_SCORING_BATCH)
    best = [
        checked_scores(model.network(images)).float().softmax(1).max(1) for images, _ in batches
    ]
    probability, predicted = (torch.cat(part).cpu().numpy() for part in zip(*best, strict=True))
    return probability, predicted
