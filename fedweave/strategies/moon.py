"""MOON (Li et al., 2021): features are drawn to the global model's and away from the last own.

Departures from the paper: there is no projection head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fedweave.core.settings.values import NonNegative, Positive
from fedweave.core.tensors import Bundle
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.learner import Learner, Loss


@dataclass(frozen=True, kw_only=True)
class MoonClient(FedAvgClient):
    mu: NonNegative = 1.0
    temperature: Positive = 0.5

    copies_network = True
    needs_trained_body = "its loss shapes the features, and without that it is FedAvg"
    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(received["model"])
        loss = self._loss(learner, received, state) if state else None
        learner.fit(loss, effort=5 / 3 if state else 1)  # two more forward passes
        return {"model": learner.weights()}, {"previous": learner.weights(learner.layout.body)}

    def _loss(self, learner: Learner, received: Bundle, state: Bundle) -> Loss:
        anchors = learner.frozen_body(received["model"]), learner.frozen_body(state["previous"])

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            features = learner.network.body(inputs)
            likeness = torch.stack([cosine_similarity(features, body(inputs)) for body in anchors])
            contrast = -(likeness / self.temperature).log_softmax(dim=0)[0].mean()
            return learner.task.loss(learner.network.head(features), targets) + self.mu * contrast

        return loss
