"""FedAvg, where each client shifts the scores by its own share of each class."""

import torch

from fedweave.strategies import DecisionRule, Predictor
from fedweave.strategies.fedavg import FedAvgClient

WITH_PRIOR = (
    "strategy=fedavg",
    "strategy.server=fedweave.strategies.fedavg.PersonalFedAvg",
    f"strategy.client={__name__}.PriorClient",
)


def with_prior(features, scores, counts):
    return scores + counts.log()


class PriorClient(FedAvgClient):
    def build_predictor(self, learner, received, state):
        counts = torch.bincount(learner.features()[1], minlength=learner.layout.classes)
        return Predictor(received["model"], DecisionRule(with_prior, {"counts": counts}))
