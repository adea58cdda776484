"""FedPer (Arivazhagan et al., 2019): bodies are averaged, and each client keeps its head.

Departures from the paper: the head is always one layer.
"""

from dataclasses import dataclass
from typing import ClassVar

from fedweave.core.tensors import Bundle, Tensors, omit, pick
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.fedavg import PersonalFedAvg
from fedweave.training.learner import Learner


@dataclass(kw_only=True, eq=False)
class FedPer(PersonalFedAvg):
    def shared(self) -> tuple[str, ...]:
        return self.layout.body


@dataclass(frozen=True, kw_only=True)
class FedPerClient(ClientHalf):
    """Returns the tensors that it was sent, and keeps the rest."""

    private = ("own",)
    needs_classes = False
    obstacle_to_dp_sgd: ClassVar[str | None] = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(self.model(learner, received, state))
        self.fit(learner)
        trained, shared = learner.weights(), received["model"]
        return {"model": pick(trained, shared)}, {"own": omit(trained, shared)}

    def fit(self, learner: Learner) -> None:
        learner.fit()

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return received["model"] | state.get("own", {})
