"""FedBABU (Oh et al., 2022): the body is trained and averaged under one random, fixed head.

A client fine-tunes the whole model for its own use.
"""

from dataclasses import dataclass

from fedweave.core.settings.values import Epochs
from fedweave.core.tensors import Bundle
from fedweave.strategies.fedavg_ft import FineTuningClient
from fedweave.training.learner import Learner


@dataclass(frozen=True, kw_only=True)
class FedBABUClient(FineTuningClient):
    finetune_epochs: Epochs = 5

    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(received["model"])
        learner.fit(parameters=learner.parameters(learner.layout.body))
        return {"model": learner.weights(learner.layout.body)}, {}
