"""A partitioned data set on the device that trains on it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from fedweave.datasets.examples import ClientData, Examples
from fedweave.datasets.groups import group_of, look_of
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
        self._partition, self._scheme = partition, settings.partition
        self._train = examples_on(
            device, data.train.first(settings.dataset.train_limit), *normalization
        )
        self._test = examples_on(
            device, data.test.first(settings.dataset.test_limit), *normalization
        )

    def of_client(self, client: int) -> ClientData:
        group = group_of(client, len(self._partition.train), self._scheme)
        look = look_of(group, self._scheme.shift)
        train, test = replace(self._train, look=look), replace(self._test, look=look)
        return ClientData(
            train=train.select(self._partition.train[client]),
            validation=train.select(self._partition.validation[client]),
            test=test.select(self._partition.test[client]),
        )


def examples_on(
    device: torch.device, split: Split, mean: Sequence[float], std: Sequence[float]
) -> Examples:
    with warnings.catch_warnings(action="ignore"):  # of a read-only map, which nothing writes to
        images = torch.from_numpy(split.images)
    if images.nbytes <= MOST_RESIDENT_BYTES:
        images = images.to(device)
    return Examples.of(images, torch.from_numpy(split.labels).to(device), mean, std)
