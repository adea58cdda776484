"""Trains one model on all clients' examples together, as a reference that is not federated.

A personal model gains from knowing its client's classes, so a fair reference must know them too.
Each client therefore swaps the pool's prior π for its own π_k, and predicts with
scores + log(π_k / π). The model without that is the global one. Under the other tasks, each
client adds its offset, as in FedPrior.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fedweave.core.settings.values import Positive
from fedweave.core.tensors import Bundle, Tensors
from fedweave.errors import UsageError
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.prior import fitting_offset, log_prior, with_bias
from fedweave.strategies.base.server import Upload
from fedweave.strategies.fedavg import PersonalFedAvg
from fedweave.training.learner import Learner


@dataclass(kw_only=True, eq=False)
class Centralized(PersonalFedAvg):
    is_federated = False
    obstacle_to_privacy = "its model trains on all clients' examples together"
    broadcast_parts = ("model", "pool")

    def upload_form(self) -> Bundle:
        counts = torch.zeros(self.layout.classes, dtype=torch.int64)
        return super().upload_form() | {"pool": {"counts": counts}}

    def initial_state(self) -> Bundle:
        return self.upload_form()

    def update(self, uploads: Sequence[Upload]) -> None:
        (only,) = uploads
        self.state = {part: dict(only.returned[part]) for part in self.state}


@dataclass(frozen=True, kw_only=True)
class CentralizedClient(ClientHalf):
    smoothing: Positive = 0.1

    is_federated = False
    needs_plain_head = serves_newcomers_untrained = True
    needs_classes = False
    obstacle_to_dp_sgd = "its model trains on all clients' examples together"

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        if (pool := learner.data.pool) is None:
            raise UsageError("strategy=centralized runs only in fedweave's own simulation")
        learner.load(received["model"])
        learner.fit(examples=pool)
        none = torch.zeros(learner.layout.classes, dtype=torch.int64, device=learner.device)
        counts = learner.class_counts(pool) if learner.task.has_classes else none
        return {"model": learner.weights(), "pool": {"counts": counts}}, {}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        if not learner.task.has_classes:
            return with_bias(received["model"], fitting_offset(learner, received["model"]))
        own, pooled = learner.class_counts(), received["pool"]["counts"]
        shift = log_prior(own, self.smoothing) - log_prior(pooled, self.smoothing)
        # The model has not learnt a class that is not in the pool, and nothing is to be undone.
        return with_bias(received["model"], shift * (pooled > 0))
