"""Restores a saved model, and computes its outputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedweave.datasets.batches.examples import Examples
from fedweave.models.decision_rule import WithRule
from fedweave.models.model import restore_model
from fedweave.models.saved import ModelMetadata
from fedweave.training.tasks import Task, task_of


@dataclass(frozen=True)
class Restored:
    """A saved network with its decision rule, and what its file says of it."""

    network: nn.Module
    metadata: ModelMetadata

    @classmethod
    def of(cls, file: Path, metadata: ModelMetadata) -> Self:
        """Build the network in `file`. This imports `metadata.imports`."""
        model, rule = restore_model(metadata, file)
        return cls((WithRule(model.network, rule) if rule else model.network).eval(), metadata)

    @cached_property
    def task(self) -> Task:
        return task_of(self.metadata.data)

    @torch.no_grad()
    def outputs(self, batches: Iterable[NDArray[Any]]) -> Tensor:
        """Return the outputs on the host, for batches of pixels or of encoded inputs."""
        metadata, device = self.metadata, next(self.network.parameters()).device
        outputs = [torch.empty(0, len(metadata.classes))]
        for batch in batches:
            stored, unlabelled = torch.from_numpy(batch).to(device), torch.zeros(len(batch))
            examples = Examples.of(stored, unlabelled.to(device), metadata.mean, metadata.std)
            ((inputs, _),) = examples.batches(len(batch))
            outputs.append(self.network(inputs).float().cpu())
        return torch.cat(outputs)
