"""FedALA (Zhang et al., 2023): a client learns how to blend the global model into its own.

In the top layers, ŵ = own + (global − own) ⊙ W, with each element of W in [0, 1]. The layers
below are the global ones.

Departures from the paper: the first blend trains for a fixed number of epochs, and not to
convergence.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Gt, Le
from torch import Tensor

from fedweave.core.settings.values import Count, Epochs, NonNegative
from fedweave.core.tensors import Bundle, Tensors
from fedweave.strategies.base.client import ClientHalf
from fedweave.training.learner import Learner


@dataclass(frozen=True, kw_only=True)
class FedALAClient(ClientHalf):
    layers: Count = 1
    blend_lr: NonNegative = 1.0
    data_share: Annotated[float, Gt(0), Le(1)] = 0.8
    first_epochs: Epochs = 6  # for a new W; one epoch keeps it up afterwards

    private = ("blend",)
    needs_classes = False
    obstacle_to_dp_sgd = "its clients first fit a blend to their examples, and train from that"

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        start, blend = self._adapt(learner, received["model"], state)
        learner.load(start)
        learner.fit()
        own = learner.weights(self._top_parameters(learner))
        return {"model": learner.weights()}, {"own": own, "blend": blend}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return self._adapt(learner, received["model"], state)[0]

    def _adapt(self, learner: Learner, shared: Tensors, state: Bundle) -> tuple[Tensors, Tensors]:
        """Train the blend W, and return ŵ and W."""
        if not state:
            return shared, {}
        own, learned = state["own"], state["blend"]
        blend = {n: learned.get(n, torch.ones_like(own[n])).clone().requires_grad_() for n in own}

        def blended() -> Tensors:
            for weights in blend.values():
                weights.data.clamp_(0, 1)
            return {name: torch.lerp(own[name], shared[name], blend[name]) for name in own}

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            return learner.loss(inputs, targets, weights=blended())

        count = len(learner.data.train)
        chosen = learner.random.permutation(count)[: math.ceil(self.data_share * count)]
        learner.load(shared)
        learner.fit(
            loss,
            parameters=blend,
            examples=learner.data.train.select(chosen),
            epochs=1 if learned else self.first_epochs,
            optimizer="sgd",
            lr=self.blend_lr,
            momentum=0.0,
            weight_decay=0.0,
        )
        with torch.no_grad():
            return shared | blended(), {name: weights.detach() for name, weights in blend.items()}

    def _top_parameters(self, learner: Learner) -> list[str]:
        layer_of = {  # weight norm keeps a layer's tensors two levels below it
            name: name.rpartition(".")[0].partition(".parametrizations.")[0]
            for name in learner.layout.parameters
        }
        top = list(dict.fromkeys(layer_of.values()))[-self.layers :]
        return [name for name, layer in layer_of.items() if layer in top]
