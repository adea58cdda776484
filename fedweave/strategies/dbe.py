"""DBE (Zhang et al., 2023): a private bias takes up what is particular in a client's features.

The head sees features + bias, and κ MSE(running mean of the features, consensus) keeps the
features themselves alike on all clients. The consensus is agreed once, before round 1.

Departures from the paper: one setting of κ and of the running mean serves every model.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Gt, Le
from torch import Tensor
from torch.nn.functional import mse_loss

from fedweave.core.settings.values import NonNegative
from fedweave.core.tensors import Bundle, Tensors
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.prior import with_bias
from fedweave.strategies.base.summing import Total
from fedweave.strategies.fedavg import PersonalFedAvg
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor


@dataclass(kw_only=True, eq=False)
class DBE(PersonalFedAvg):
    obstacle_to_privacy = "its clients also tell the mean of their features"

    def statistics_form(self) -> Bundle:
        return {"features": {"mean": torch.zeros(self.layout.features)}}

    def initial_state(self) -> Bundle:
        return super().initial_state() | {"consensus": self.statistics_form()["features"]}

    def apply_statistics(self, total: Total) -> None:
        self.state["consensus"] = total.mean("features")


@dataclass(frozen=True, kw_only=True)
class DBEClient(ClientHalf):
    kappa: NonNegative = 1.0
    batch_weight: Annotated[float, Gt(0), Le(1)] = 0.1  # of each batch in the running mean

    private = ("features",)
    needs_plain_head = True
    needs_classes = False
    obstacle_to_dp_sgd = "its clients also tell the exact mean of their features"

    def describe(self, learner: Learner) -> Bundle:
        learner.fit(epochs=1)
        features, labels = learner.features()
        return {"features": {"mean": features.sum(dim=0) / max(1, len(labels))}}

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        consensus = received["consensus"]["mean"]
        bias = (state["features"]["bias"] if state else 0 * consensus).clone().requires_grad_()
        running: Tensor | None = None

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            nonlocal running
            features = learner.network.body(inputs).float()
            mean = features.mean(dim=0)
            if running is None:
                running = mean.detach().clone()
            smoothed = torch.lerp(running, mean, self.batch_weight)
            running.copy_(smoothed.detach())  # in place, for a CUDA graph to find it again
            fit = learner.task.loss(learner.network.head(features + bias), targets)
            return fit + self.kappa * mse_loss(smoothed, consensus)

        learner.load(received["model"])
        learner.fit(loss, parameters=learner.parameters(learner.layout.names) | {"bias": bias})
        return {"model": learner.weights()}, {"features": {"bias": bias.detach()}}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        """Fold the private bias into the head's: W (f + b) + c = W f + (W b + c)."""
        model = received["model"]
        return (
            with_bias(model, model["head.weight"] @ state["features"]["bias"]) if state else model
        )

    def trained_predictor(
        self, learner: Learner, received: Bundle, upload: Bundle, state: Bundle
    ) -> Predictor:
        return self.build_predictor(learner, upload, state)
