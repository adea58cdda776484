"""Per-FedAvg (Fallah et al., 2020): the shared model is trained to be one step from each client's.

To first order and with two batches, w descends ∇L₂(w − α ∇L₁(w)). A client predicts with the
global model after a step of size α on its own images.

This is the paper's first-order form, and was read against PFLlib. A step takes two batches, so an
epoch has half as many steps.
"""

from dataclasses import dataclass

from torch import Tensor

from fedweave.core.settings.values import Epochs, Positive
from fedweave.core.tensors import Bundle, Tensors
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.inner_loop import loss_and_gradients
from fedweave.training.learner import Learner


@dataclass(frozen=True, kw_only=True)
class PerFedAvgClient(ClientHalf):
    inner_lr: Positive = 0.01
    finetune_steps: Epochs = 1

    needs_classes = False
    obstacle_to_dp_sgd = "it adapts on some examples, and takes the gradient on others"

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        weights, size = learner.parameters(learner.layout.names), learner.recipe.batch_size

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            """Adapt on one batch and score on the other. An epoch's last two overlap."""
            _, slope = loss_and_gradients(learner, weights, inputs[:size], targets[:size])
            adapted = {name: weights[name] - self.inner_lr * slope[name] for name in weights}
            return learner.loss(inputs[-size:], targets[-size:], weights=adapted)

        learner.load(received["model"])
        learner.fit(loss, batch_size=2 * size)
        return {"model": learner.weights()}, {}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        learner.load(received["model"])
        steps, rate = self.finetune_steps, self.inner_lr
        learner.fit(steps=steps, optimizer="sgd", lr=rate, momentum=0.0, weight_decay=0.0)
        return learner.weights()
