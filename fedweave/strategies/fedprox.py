"""FedProx (Li et al., 2020): FedAvg with the local loss CE + μ/2 ‖w − w₀‖²."""

from dataclasses import dataclass

from fedweave.core.settings.values import NonNegative
from fedweave.core.tensors import Bundle
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.learner import Learner
from fedweave.training.optimizers import pull_towards


@dataclass(frozen=True, kw_only=True)
class FedProxClient(FedAvgClient):
    mu: NonNegative = 0.01

    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(received["model"])
        learner.fit(correction=pull_towards(received["model"], self.mu))
        return {"model": learner.weights()}, {}
