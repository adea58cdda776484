"""FedAvg, after which each client fine-tunes the global model for its own use."""

from dataclasses import dataclass

from fedweave.core.settings.values import Epochs
from fedweave.core.tensors import Bundle, Tensors
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.learner import Learner


@dataclass(frozen=True, kw_only=True)
class FineTuningClient(FedAvgClient):
    finetune_epochs: Epochs = 1

    needs_classes = False
    obstacle_to_dp_sgd = None

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        learner.load(received["model"])
        learner.fit(epochs=self.finetune_epochs)
        return learner.weights()
