"""FedAMP (Huang et al., 2021): each client is drawn to a mix u_i of the models nearest its own.

The weight of peer j is α exp(−‖w_i − w_j‖² / σ) / peers, and the client keeps the rest. It trains
by CE + λ/2α ‖w − u_i‖².

Departures from the paper: σ is relative to the median squared distance, and α to the number of
peers, so that one setting suits every model. Training starts from the mix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Gt, Le
from torch import Tensor

from fedweave.core.settings.values import NonNegative, Positive
from fedweave.core.tensors import Bundle, Tensors, squared_distances
from fedweave.strategies.base.bank import ModelBank
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.server import Upload
from fedweave.training.learner import Learner
from fedweave.training.optimizers import pull_towards

Alpha = Annotated[float, Gt(0), Le(1)]


@dataclass(kw_only=True, eq=False)
class FedAMP(ModelBank):
    alpha: Alpha = 1.0
    sigma: Positive = 1.0  # in median squared distances, so that it suits any model

    def initial_state(self) -> Bundle:
        seen = torch.zeros(self.clients, dtype=torch.bool)
        return super().initial_state() | {
            "attention": {"weights": torch.eye(self.clients), "seen": seen}
        }

    def send_to_each(self, clients: Sequence[int]) -> list[Bundle]:
        return self.mix(self.mixing()[list(clients)])

    def send_for_scoring(self, client: int) -> Bundle:
        return {}

    def update(self, uploads: Sequence[Upload]) -> None:
        clients, seen = [upload.client for upload in uploads], self.state["attention"]["seen"]
        self.store(uploads)
        seen[clients] = True
        is_peer = seen & ~torch.eye(self.clients, dtype=torch.bool)
        if not is_peer.any():
            return
        distances = squared_distances(self.models[:, self.packing.trainable])
        scale = (self.sigma * distances[is_peer].median()).clamp(min=1e-30)
        peers = is_peer.sum(dim=1, keepdim=True).clamp(min=1)
        attention = self.alpha * (-distances / scale).exp() * is_peer / peers
        self.state["attention"]["weights"] = attention + (1 - attention.sum(dim=1)).diag()

    def mixing(self) -> Tensor:
        return self.state["attention"]["weights"]


@dataclass(frozen=True, kw_only=True)
class FedAMPClient(ClientHalf):
    alpha: Alpha = 1.0
    lam: NonNegative = 0.1

    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(received["model"])
        learner.fit(correction=pull_towards(received["model"], self.lam / self.alpha))
        trained = {"model": learner.weights()}
        return trained, trained

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return state.get("model", {})
