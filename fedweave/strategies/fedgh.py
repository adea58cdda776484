"""FedGH (Yi et al., 2023): the server trains one head on the clients' class means.

Departures from the paper: the server takes a step for each client, where the authors take one for
each class. They score a client after its local training, as `eval.after_training=true` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import cross_entropy, linear

from fedweave.core.settings.values import Epochs, NonNegative
from fedweave.core.tensors import Bundle, Tensors, pick
from fedweave.strategies.base import perceptron, prototypes
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.server import ServerHalf, Upload
from fedweave.training.learner import Learner


@dataclass(kw_only=True, eq=False)
class FedGH(ServerHalf):
    lr: NonNegative = 0.01
    server_epochs: Epochs = 1

    needs_alike = "features"
    broadcast_parts = ("model",)

    def shared(self) -> tuple[str, ...]:
        return self.layout.head

    def initial_state(self) -> Bundle:
        return {"model": pick(self.initial, self.shared())}

    def upload_form(self) -> Bundle:
        return {"prototypes": prototypes.no_prototypes(self.layout)}

    def update(self, uploads: Sequence[Upload]) -> None:
        """Take one step of gradient descent on each client's means in turn."""
        for upload in list(uploads) * self.server_epochs:
            theirs, head = upload.returned["prototypes"], perceptron.trainable(self.state["model"])
            if (held := theirs["counts"].nonzero().flatten()).numel():
                scores = linear(theirs["means"][held], head["head.weight"], head.get("head.bias"))
                loss = cross_entropy(scores, held)
                self.state["model"] = perceptron.ascend(head, loss, torch.tensor(-1.0), self.lr)


@dataclass(frozen=True, kw_only=True)
class FedGHClient(ClientHalf):
    private = ("body",)
    needs_plain_head = True
    obstacle_to_dp_sgd = "its clients also send the exact mean features of each class"

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(self.model(learner, received, state))
        learner.fit()
        body = learner.weights(learner.layout.body)
        return {"prototypes": prototypes.own_prototypes(learner)}, {"body": body}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return state.get("body", {}) | received["model"]
