"""Ditto (Li et al., 2021): beside FedAvg, a personal v trained by CE + λ/2 ‖v − w₀‖²."""

from dataclasses import dataclass

from fedweave.core.settings.values import NonNegative
from fedweave.core.tensors import Bundle, Tensors
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.learner import Learner
from fedweave.training.optimizers import pull_towards


@dataclass(frozen=True, kw_only=True)
class DittoClient(FedAvgClient):
    lam: NonNegative = 0.1

    private = ("personal",)
    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        upload, _ = super().train(learner, received, state)
        learner.load(self.model(learner, received, state))
        with learner.for_own_use():
            learner.fit(correction=pull_towards(received["model"], self.lam))
        return upload, {"personal": learner.weights()}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return state.get("personal", received["model"])
