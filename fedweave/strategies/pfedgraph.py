"""pFedGraph (Ye et al., 2023): the server infers a graph of who should learn from whom.

similarity  S_ij = cos(w_i − w₀, w_j − w₀), and 1 where that is above 0.9
weights     a_i  = the nearest point of the simplex to (data shares + S_i / 2α)
local loss  CE − λ Σ_j a_ij cos(w, w_j), from the start Σ_j a_ij w_j

This was read against the authors' code. α is `alpha` times the number of clients. The loss rewards
similarity to the peers, where that code penalizes it. We know the paper's sign only from its
readers' accounts. That code also scores each client's best model by validation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedweave.core.settings.values import NonNegative, Positive
from fedweave.core.tensors import Bundle, Tensors, cosines_of, inner_products, pick
from fedweave.strategies.base.bank import ModelBank
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.server import Upload
from fedweave.training.learner import Learner

ALIKE = 0.9


@dataclass(kw_only=True, eq=False)
class PFedGraph(ModelBank):
    alpha: Positive = 0.08  # for each client, since the data shares fall with their number
    predicts_with: Literal["trained", "mix"] = "trained"

    def initial_state(self) -> Bundle:
        seen = torch.zeros(self.clients, dtype=torch.bool)
        graph = {"weights": torch.eye(self.clients), "seen": seen}
        return super().initial_state() | {"graph": graph}

    def send_to_each(self, clients: Sequence[int]) -> list[Bundle]:
        weights = self.mixing()[list(clients)]
        lengths = self.models[:, self.packing.trainable].norm(dim=1).clamp(min=1e-30)
        return [
            start | {"direction": pick(unit["model"], self.layout.parameters)}
            for start, unit in zip(self.mix(weights), self.mix(weights / lengths), strict=True)
        ]

    def send_for_scoring(self, client: int) -> Bundle:
        return self.mix(self.mixing()[[client]])[0] if self.predicts_with == "mix" else {}

    def update(self, uploads: Sequence[Upload]) -> None:
        self.store(uploads)
        seen, trainable = self.state["graph"]["seen"], self.packing.trainable
        seen[[upload.client for upload in uploads]] = True
        moves = self.models[:, trainable] - self.packing.pack(self.initial)[trainable]
        cosines = cosines_of(inner_products(moves, moves))[:, seen]
        similarity = cosines.masked_fill(cosines > ALIKE, 1).double()
        sizes = self.sizes()[seen]
        wanted = sizes / sizes.sum() + similarity / (2 * self.alpha * len(sizes))
        self.mixing().zero_()[:, seen] = onto_simplex(wanted).float()

    def mixing(self) -> Tensor:
        return self.state["graph"]["weights"]


def onto_simplex(rows: Tensor) -> Tensor:
    """Project each row onto the nearest point with entries of at least 0 that sum to 1."""
    rows = rows - rows.amax(dim=1, keepdim=True)  # or the 1 below could be lost in rounding
    totals = rows.sort(dim=1, descending=True).values.cumsum(dim=1)
    level = ((totals - 1) / torch.arange(1, rows.shape[1] + 1)).amax(dim=1, keepdim=True)
    return (rows - level).clamp(min=0)


@dataclass(frozen=True, kw_only=True)
class PFedGraphClient(ClientHalf):
    lam: NonNegative = 0.01

    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        direction, weights = received["direction"], learner.parameters(learner.layout.names)

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            product = torch.stack([(direction[name] * weights[name]).sum() for name in weights])
            square = torch.stack([each.square().sum() for each in weights.values()])
            similarity = product.sum() / square.sum().sqrt()
            return learner.loss(inputs, targets) - self.lam * similarity

        learner.load(received["model"])
        learner.fit(loss)
        trained = {"model": learner.weights()}
        return trained, trained

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return received.get("model") or state.get("model", {})
