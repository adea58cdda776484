"""FedAPA (Sun et al., 2025): the server learns, for each client, how to mix everyone's bodies.

Θ holds the clients' latest bodies and A_i is client i's weights. The client is sent Θ A_i,
trains it into θ_i, and A_i takes a step down the proxy loss ½‖θ_i − Θ A_i‖².

The paper's Eq. 7 prints a minus in that step, which would climb the loss. The authors' code
descends it, and so does this. In all else this follows the paper and not that code, which has a
self-weight of 1, momentum on A, clients that are served one after another, and local momentum that
lasts from round to round. The paper chose its self-weight on test data. Its convergence bound grows
with the round, so it does not promise convergence.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from annotated_types import Gt, Le
from torch import Tensor

from fedweave.core.settings.values import NonNegative
from fedweave.core.tensors import Bundle, Tensors, pick
from fedweave.strategies.base.bank import ModelBank
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.server import Upload
from fedweave.training.learner import Learner

# Below this mean share of peers, for this many rounds on end, FedAPA is local training.
COLLAPSED_PEER_WEIGHT = 1e-4
COLLAPSED_ROUNDS = 3

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class FedAPA(ModelBank):
    lr: NonNegative = 0.01
    self_weight: Annotated[float, Gt(0), Le(1)] | None = 0.5
    sign: Literal["corrected", "as_printed"] = "corrected"
    clip: bool = True
    normalize: bool = True
    share_head: bool = False
    predicts_with: Literal["trained", "mix"] = "trained"

    def shared(self) -> tuple[str, ...]:
        return self.layout.names if self.share_head else self.layout.body

    def initial_state(self) -> Bundle:
        learned = {"weights": torch.eye(self.clients), "collapsed_rounds": torch.tensor(0)}
        return super().initial_state() | {"server": learned}

    def send_to_each(self, clients: Sequence[int]) -> list[Bundle]:
        return self.mix(self.mixing()[list(clients)])  # Eq. 5

    def send_for_scoring(self, client: int) -> Bundle:
        return self.send(client) if self.predicts_with == "mix" else {}

    def update(self, uploads: Sequence[Upload]) -> None:
        for block in self.in_blocks(uploads):
            clients = [upload.client for upload in block]
            self.mixing()[clients] = self.constrain(self.step(block), clients)
        self.store(uploads)
        self._watch_for_collapse()

    def step(self, uploads: Sequence[Upload]) -> Tensor:
        """Return A_i + η Θᵀ Δ_i. The paper's Eq. 7 prints a minus, which climbs the proxy loss."""
        descent = self.may_train() * sum(self.pulls(uploads).values())
        rate = self.lr if self.sign == "corrected" else -self.lr
        return self.mixing()[[upload.client for upload in uploads]] + rate * descent

    def constrain(self, weights: Tensor, clients: list[int]) -> Tensor:
        """Clip each row to [0, 1], set the client's own entry, and divide the row by its sum."""
        weights, own = weights.nan_to_num(), (range(len(clients)), clients)
        if self.clip:
            weights = weights.clamp(0, 1)
        if self.self_weight is None:
            weights[own] += weights.sum(dim=1) == 0  # with nothing left, a client keeps its body
        else:
            weights[own] = self.self_weight
        return weights / weights.sum(dim=1, keepdim=True) if self.normalize else weights

    def mixing(self) -> Tensor:
        return self.state["server"]["weights"]

    def figures(self) -> dict[str, float]:
        return {"peer_weight": self._peer_weight()}

    def _peer_weight(self) -> float:
        """Sum each mix's weights on other clients, and average that over all that train."""
        on_peers = self.mixing().sum(dim=1) - self.mixing().diagonal()
        return float(on_peers[self.may_train()].mean())

    def _watch_for_collapse(self) -> None:
        collapsed = self.clients > 1 and self._peer_weight() < COLLAPSED_PEER_WEIGHT
        streak = self.state["server"]["collapsed_rounds"]
        streak.fill_(int(streak) + 1 if collapsed else 0)
        if streak == COLLAPSED_ROUNDS:
            log.warning(
                "Round %d: FedAPA's weight on peers has collapsed to nothing, so every client "
                "trains alone. Weight decay and strategy.sign=as_printed can cause this.",
                self.server_round,
            )


@dataclass(frozen=True, kw_only=True)
class FedAPAClient(ClientHalf):
    """Trains the mix under its own head, and predicts with the result unless it is sent a mix."""

    private = ("head",)  # except in the ablation `share_head=true`
    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(state.get("head", {}) | received["model"])
        learner.fit()
        body, head = learner.weights(learner.layout.body), learner.weights(learner.layout.head)
        return {"model": pick(body | head, received["model"])}, {"body": body, "head": head}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return state.get("body", {}) | state.get("head", {}) | received.get("model", {})
