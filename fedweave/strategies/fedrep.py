"""FedRep (Collins et al., 2021): FedPer, training first the head alone and then the body alone.

Departures from the paper: bodies are weighted by the clients' sizes.
"""

from dataclasses import dataclass

from fedweave.core.settings.values import Epochs
from fedweave.strategies.fedper import FedPerClient
from fedweave.training.learner import Learner


@dataclass(frozen=True, kw_only=True)
class FedRepClient(FedPerClient):
    head_epochs: Epochs = 3

    needs_classes = False
    obstacle_to_dp_sgd = "it trains in two passes, and the budget is worked out for one"

    def fit(self, learner: Learner) -> None:
        learner.fit(parameters=learner.parameters(learner.layout.head), epochs=self.head_epochs)
        learner.fit(parameters=learner.parameters(learner.layout.body))
