"""A partitioned data set on the device that trains on it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedweave.datasets.examples import ClientData, Examples
from fedweave.datasets.groups import Look, group_of, look_of
from fedweave.datasets.images import ImageSet, Split
from fedweave.datasets.partition import Partition
from fedweave.settings.run import Settings

# Each worker on a GPU holds its own copy. A larger split stays in the mapped cache, and is sent
# over a block at a time.
MOST_RESIDENT_BYTES = 2**30


class ResidentData:
    def __init__(
        self,
        data: ImageSet,
        partition: Partition,
        settings: Settings,
        normalization: tuple[Sequence[float], Sequence[float]],
        device: torch.device,
    ) -> None:
        self._clients, self._scheme = len(partition.train), settings.partition
        train = examples_on(device, data.train.first(settings.dataset.train_limit), *normalization)
        test = examples_on(device, data.test.first(settings.dataset.test_limit), *normalization)
        self._splits = (
            PartitionedExamples(train, partition.train),
            PartitionedExamples(train, partition.validation),
            PartitionedExamples(test, partition.test),
        )

    def of_client(self, client: int) -> ClientData:
        look = look_of(group_of(client, self._clients, self._scheme), self._scheme.shift)
        return ClientData(*(split.of_client(client, look) for split in self._splits))


class PartitionedExamples:
    """Keeps all clients' rows end to end beside the images, so that a message uploads none."""

    def __init__(self, examples: Examples, rows: Sequence[NDArray[np.int64]]) -> None:
        self._examples = examples.select(np.concatenate(rows))
        self._starts = np.cumsum([0, *map(len, rows)])

    def of_client(self, client: int, look: Look) -> Examples:
        start, end = self._starts[client : client + 2]
        return replace(self._examples, rows=self._examples.rows[start:end], look=look)


def examples_on(
    device: torch.device, split: Split, mean: Sequence[float], std: Sequence[float]
) -> Examples:
    with warnings.catch_warnings(action="ignore"):  # of a read-only map, which nothing writes to
        images = torch.from_numpy(split.images)
    if images.nbytes <= MOST_RESIDENT_BYTES:
        images = images.to(device)
    return Examples.of(images, torch.from_numpy(split.labels).to(device), mean, std)
