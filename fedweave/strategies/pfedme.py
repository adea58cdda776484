"""pFedMe (Dinh et al., 2020): the shared model descends each client's Moreau envelope.

On each batch, the personal θ takes K steps on CE(θ) + λ/2 ‖θ − w‖². The local copy w of the shared
model then steps along that loss's gradient, λ (w − θ). The server takes (1 − β) old + β mean.

This was read against PFLlib. The outer step is the run's optimizer. The default `inner_lr` is
PFLlib's, and the authors have 0.09. A client predicts with the θ of its latest batch.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor

from fedweave.core.settings.values import NonNegative, Positive
from fedweave.core.tensors import Bundle, Tensors
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.inner_loop import loss_and_gradients
from fedweave.strategies.base.summing import Total
from fedweave.strategies.fedavg import PersonalFedAvg
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor


@dataclass(kw_only=True, eq=False)
class PFedMe(PersonalFedAvg):
    beta: Positive = 1.0

    def apply(self, total: Total) -> None:
        old, mean = self.state["model"], total.mean()
        moved = {name: old[name].lerp(mean[name], self.beta) for name in self.layout.parameters}
        self.state["model"] = mean | moved


@dataclass(frozen=True, kw_only=True)
class PFedMeClient(ClientHalf):
    lam: Positive = 15.0
    inner_steps: Annotated[int, Ge(1), Le(1000)] = 5
    inner_lr: NonNegative = 0.01

    needs_classes = False
    obstacle_to_dp_sgd = "each batch moves a personal model, which the next gradient follows"

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(received["model"])
        local = learner.parameters(learner.layout.names)
        personal = learner.weights(local)

        def envelope(inputs: Tensor, targets: Tensor) -> Tensor:
            for _ in range(self.inner_steps):
                fit, gradients = loss_and_gradients(learner, personal, inputs, targets)
                with torch.no_grad():
                    for name, theta in personal.items():
                        slope = gradients[name].add(theta - local[name], alpha=self.lam)
                        theta.sub_(slope, alpha=self.inner_lr)
            squares = [(local[name] - personal[name]).square().sum() for name in local]
            return fit + self.lam / 2 * torch.stack(squares).sum()

        learner.fit(envelope, effort=self.inner_steps)
        trained = learner.weights()
        return {"model": trained}, {"personal": trained | personal}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return state.get("personal", received["model"])

    def trained_predictor(
        self, learner: Learner, received: Bundle, upload: Bundle, state: Bundle
    ) -> Predictor:
        return Predictor(state["personal"])
