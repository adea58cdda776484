"""Gives each simulated client its examples as an attack leaves them."""

from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fedweave.attacks.base import Attack
from fedweave.datasets.batches.examples import IDENTITY, ClientData, Examples

NONE = np.empty(0, np.int64)


def of_attacker(attack: Attack, data: ClientData, random: Generator) -> ClientData:
    """Poison the training examples, and take the others away.

    A model that is spoiled on purpose must neither count in the scores nor select a round.
    """
    if not attack.defines("poison"):
        return data
    inputs, targets = _copy(data.train)
    count = round(attack.faults.poisoned * len(targets))
    chosen = torch.from_numpy(random.permutation(len(targets))[:count]).to(targets.device)
    inputs[chosen], targets[chosen] = attack.poison(inputs[chosen], targets[chosen], random)
    validation, test = data.validation.select(NONE), data.test.select(NONE)
    train = _holding(data.train, inputs, targets)
    return replace(data, train=train, validation=validation, test=test, seen=None)


def of_honest(attack: Attack, data: ClientData) -> ClientData:
    """Add the triggered test examples, which are those that are not of the target class."""
    if not attack.defines("trigger"):
        return data
    inputs, targets = _copy(data.test)
    others = targets != attack.target
    wanted = torch.full_like(targets[others], attack.target)
    return replace(data, triggered=_holding(data.test, attack.trigger(inputs[others]), wanted))


def _copy(examples: Examples) -> tuple[Tensor, Tensor]:
    return examples.pixels(examples.rows), examples.labels[examples.rows]


def _holding(like: Examples, inputs: Tensor, targets: Tensor) -> Examples:
    rows = torch.arange(len(targets), device=inputs.device)
    return replace(like, images=inputs, labels=targets, rows=rows, transform=IDENTITY)
