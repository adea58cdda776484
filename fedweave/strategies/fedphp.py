"""FedPHP (Li et al., 2021): a moving average of a client's models teaches each new one.

The local loss is (1 − λ) CE + λ MMD(features, the average's features).

Departures from the paper: the momentum rises over `ramp_turns` local updates and not over the
planned rounds, so that rounds can be added. The moving average and the evaluation follow the
authors' code.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedweave.core.settings.values import BelowOne, Count
from fedweave.core.tensors import Bundle, Tensors, average, squared_distances
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.mmd import squared_discrepancy
from fedweave.training.learner import Learner, Loss

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)  # in mean squared distances


@dataclass(frozen=True, kw_only=True)
class FedPHPClient(ClientHalf):
    lam: BelowOne = 0.01
    momentum: BelowOne = 0.9
    ramp_turns: Count = 50  # the momentum rises from 0 over this many of the client's turns

    copies_network = True
    needs_classes = False
    obstacle_to_dp_sgd = "its loss compares the examples of a batch with each other"

    # The average is not declared private: after the first local update it equals that upload.

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(received["model"])
        loss = self._loss(learner, state["average"]) if state else None
        learner.fit(loss, effort=4 / 3 if state else 1)  # with the teacher's forward pass
        trained = learner.weights()
        turns = int(state["history"]["turns"]) if state else 0
        kept = self.momentum * min(1, turns / self.ramp_turns)
        inherited = average([state.get("average", trained), trained], [kept, 1 - kept])
        history = {"turns": torch.tensor(turns + 1)}
        return {"model": trained}, {"average": inherited, "history": history}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return state.get("average", received["model"])

    def _loss(self, learner: Learner, inherited: Tensors) -> Loss:
        teacher = learner.frozen_body(inherited)

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            features = learner.network.body(inputs)
            fit = learner.task.loss(learner.network.head(features), targets)
            taught = teacher(inputs)
            with learner.in_float32():
                return (1 - self.lam) * fit + self.lam * squared_mmd(features, taught)

        return loss


def squared_mmd(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the squared MMD of two samples of one size, under a sum of Gaussian kernels."""
    both, count = torch.cat([ours, theirs]).float(), len(ours)
    distances = squared_distances(both)
    typical = (distances.detach().sum() / (2 * count * (2 * count - 1))).clamp(min=1e-12)
    return squared_discrepancy(distances, [typical * width for width in BANDWIDTHS])
