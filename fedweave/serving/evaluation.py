"""Predicts each test example of a finished run with the model of its client."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from fedweave.client_app.runtime import RESIZED_SCORING_BATCH
from fedweave.core.metrics import TASKS
from fedweave.core.settings.run import Settings
from fedweave.datasets.batches.examples import Examples
from fedweave.datasets.batches.resident import ResidentData
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.encoded import encoded
from fedweave.datasets.images import TargetValues
from fedweave.datasets.inputs import noun_of
from fedweave.datasets.metadata import DataMetadata
from fedweave.datasets.partitions.merging import merged
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partition_file import read_partition_file
from fedweave.datasets.partitions.partitioners import newcomers_of
from fedweave.datasets.partitions.run_split import load_split
from fedweave.errors import UsageError
from fedweave.serving.model_files import client_names, model_of
from fedweave.serving.prediction import checked_outputs, load_file
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import ServedRound
from fedweave.training.accelerators import prepare_device, warn_of_unused_gpu
from fedweave.training.restored import Restored
from fedweave.training.tasks import Task, task_of


@dataclass(frozen=True)
class Predictions:
    """The targets of one client's test examples, and its model's outputs."""

    client: str
    names: list[str]  # their files, or else their rows
    actual: TargetValues  # as the data has them
    targets: Tensor  # as the network sees them
    outputs: Tensor
    constant: Tensor  # the trivial baseline's outputs for any example


@dataclass(frozen=True)
class Evaluation:
    data: DataMetadata  # the models', with any classes that they lack after their own
    clients: list[Predictions]
    baseline: str  # what it does, in words

    @property
    def task(self) -> Task:
        return task_of(self.data)

    @property
    def noun(self) -> str:
        return self.data.inputs.noun


def evaluate_run(
    served: ServedRound, settings: Settings, trust: str | None, only: int | None = None
) -> Evaluation:
    """Predict for each client in the run's score, with its model of the served round."""
    folder, noun = served.run, noun_of(settings.dataset)
    source = _load(folder, settings)
    data, files = merged(source, settings), _test_files(source, settings)
    if not _is_of_run(data, folder):
        raise UsageError(
            f"The data is not what {folder.path} was run on. Put back those {noun}, or score "
            "the new ones with dataset.path=PATH."
        )
    partition = Partition(**read_partition_file(folder.partition))
    left_out = newcomers_of(settings).union(map(int, served.record.get("unscored", ())))
    names, device = client_names(folder), _device_of(folder, settings)
    resident, loaded, clients = None, None, []
    for client, rows in enumerate(partition.test):
        if client in left_out or not len(rows) or only not in (None, client):
            continue
        if (file := model_of(served, client)) != loaded:
            model, loaded = load_file(file, trust).restored, file
            model.network.to(device)
        of_run = model.metadata
        resident = resident or ResidentData(
            encoded(data, of_run.encoding), partition, settings, (of_run.mean, of_run.std), device
        )
        own = resident.of_client(client)
        clients.append(
            Predictions(
                names[client] if names else str(client),
                [files[row] if files else str(row) for row in rows],
                data.test.labels[rows],
                _targets(own.test),
                _outputs(model, own.test),
                model.task.constant(_targets(own.train or own.test)),
            )
        )
    if not clients:
        whose = "" if only is None else f" of client {only}"
        raise UsageError(f"{folder.path} has no test {noun}{whose}.")
    return Evaluation(of_run.data, clients, TASKS[of_run.task].baseline)


def has_own_data(folder: RunFolder, settings: Settings) -> bool:
    """Tell whether `settings` name the very examples that the run in `folder` had."""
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
    """List the file of each test row, if the examples came from files."""
    train, test = source.read_files() or ([], [])
    return train[: settings.dataset.train_limit] + test if settings.is_pooled else test


def _targets(examples: Examples) -> Tensor:
    return examples.labels.cpu()[examples.rows.cpu()]


@torch.no_grad()
def _outputs(model: Restored, examples: Examples) -> Tensor:
    outputs = [model.network(inputs) for inputs, _ in examples.batches(RESIZED_SCORING_BATCH)]
    return checked_outputs(torch.cat(outputs).float().cpu(), model.task)
