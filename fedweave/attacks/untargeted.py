"""The attacks that aim only to make the model worse."""

import math
from collections.abc import Callable

import torch
from numpy.random import Generator
from torch import Tensor

from fedweave.attacks.base import Attack
from fedweave.core.settings.inputs import TaskName

OPPOSITES: dict[TaskName, Callable[[Tensor, int], Tensor]] = {
    "classes": lambda targets, classes: classes - 1 - targets,
    "labels": lambda targets, _: 1 - targets,
    "regression": lambda targets, _: -targets,  # which are centred on their mean
}


class LabelFlip(Attack):
    """Trains on the opposite targets: of ten classes, 9 − y."""

    def poison(self, inputs: Tensor, targets: Tensor, random: Generator) -> tuple[Tensor, Tensor]:
        return inputs, OPPOSITES[self.data.task](targets, len(self.data.classes))


class SignFlip(Attack):
    def corrupt(self, change: Tensor, random: Generator) -> Tensor:
        return -self.faults.scale * change


class Noise(Attack):
    """Reports Gaussian noise of `faults.scale` times the honest change's size."""

    def corrupt(self, change: Tensor, random: Generator) -> Tensor:
        noise = torch.from_numpy(random.standard_normal(change.shape)).to(change)
        return self.faults.scale * change.square().mean().sqrt() * noise


class NaNs(Attack):
    def corrupt(self, change: Tensor, random: Generator) -> Tensor:
        return torch.full_like(change, math.nan)
