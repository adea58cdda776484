"""FedProto (Tan et al., 2022): only class prototypes travel, and the nearest one is the answer.

Departures from the paper: prototypes are computed after training, and weighted by their counts. The
authors' prototypes are unweighted.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from fedweave.core.settings.values import NonNegative
from fedweave.core.tensors import Bundle, Tensors
from fedweave.federation.quantizer import Weighting
from fedweave.strategies.base import prototypes
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.summing import SummingServer, Total
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor


@dataclass(kw_only=True, eq=False)
class FedProto(SummingServer):
    needs_alike = "features"
    broadcast_parts = ("prototypes",)
    weighting: ClassVar[Mapping[str, Weighting]] = {"prototypes": "counts"}

    def shared(self) -> tuple[str, ...]:
        return ()

    def initial_state(self) -> Bundle:
        return {"prototypes": prototypes.no_prototypes(self.layout)}

    def upload_form(self) -> Bundle:
        return self.initial_state()

    def apply(self, total: Total) -> None:
        sums, known = total.sums["prototypes"], self.state["prototypes"]
        self.state["prototypes"] = prototypes.renewed(known, sums["means"], sums["counts"])


@dataclass(frozen=True, kw_only=True)
class FedProtoClient(ClientHalf):
    lam: NonNegative = 1.0
    own_classes: bool = False  # whether a client answers only with classes that it holds

    private = ("model",)
    needs_plain_head = True
    obstacle_to_dp_sgd = "its clients also send the exact mean features of each class"

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(state.get("model", {}))
        learner.fit(prototypes.aligning_loss(learner, received["prototypes"], self.lam))
        return {"prototypes": prototypes.own_prototypes(learner)}, {"model": learner.weights()}

    def serve_newcomer(self, learner: Learner, received: Bundle) -> Predictor:
        """Train a new model towards the prototypes, and predict with that model's head."""
        known = received.get("prototypes")
        learner.fit(prototypes.aligning_loss(learner, known, self.lam) if known else None)
        return Predictor(learner.weights())

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        """Express the nearest prototype as a linear head: −‖f − P‖² = 2 P·f − ‖P‖² + a constant."""
        means, known = received["prototypes"]["means"], received["prototypes"]["counts"] > 0
        if self.own_classes:
            known = known & (learner.class_counts() > 0)
        weight, bias = 2 * means, -means.square().sum(dim=1)
        # A class without a prototype scores less than the mean of the others, so it never wins.
        shares = known / known.sum().clamp(min=1)
        head = {
            "head.weight": torch.where(known[:, None], weight, shares @ weight),
            "head.bias": torch.where(known, bias, shares @ bias - 1),
        }
        return state.get("model", {}) | head
