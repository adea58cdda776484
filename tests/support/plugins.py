"""A user's own attack, selectors and halves, for runs to import."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from fedweave.attacks import Attack, Backdoor
from fedweave.strategies import Selector
from fedweave.strategies.fedavg import FedAvgClient


@dataclass(frozen=True, kw_only=True)
class Shrinks(Attack):
    factor: float = 1.0

    def corrupt(self, change, random):
        return self.factor * change


class Spike(Backdoor):
    def trigger(self, inputs):
        inputs[:, -1] = 8
        return inputs


@dataclass(frozen=True, kw_only=True)
class Neediest(Selector):
    """Takes those that have never trained at random, and then those with the highest loss."""

    def select(self, candidates, count, server_round, random):
        shuffled = [candidates[at] for at in random.permutation(len(candidates))]
        return sorted(shuffled, key=lambda each: -(each.last_loss or torch.inf))[:count]


class Twice(Selector):
    def select(self, candidates, count, server_round, random):
        return [candidates[0]] * 2


class CountsSteps(FedAvgClient):
    steps: ClassVar[dict] = {}

    def train(self, learner, received, state):
        learner.load(received["model"])
        self.steps[learner.server_round, learner.client] = learner.fit()
        return {"model": learner.weights()}, {}


def narrow(num_classes, features):
    layers = nn.Flatten(), nn.Linear(24 * 24, features), nn.ReLU(), nn.Linear(features, num_classes)
    return nn.Sequential(*layers)
