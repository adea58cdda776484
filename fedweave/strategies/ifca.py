"""IFCA (Ghosh et al., 2020): of k models, each client trains the one with its least loss.

Each model becomes the plain mean of its clients' uploads.

Departures from the paper: the models start equal, which keeps pretrained weights. Chance then makes
the first clusters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Ge, Le

from fedweave.core.tensors import Bundle, Tensors
from fedweave.strategies.base.clusters import ClusterClient, Clusters, best_fitting, part_of
from fedweave.strategies.base.memory import check_room_for
from fedweave.strategies.base.server import Upload
from fedweave.training.learner import Learner


@dataclass(kw_only=True, eq=False)
class IFCA(Clusters):
    clusters: Annotated[int, Ge(1), Le(1000)] = 2

    def check(self, initial: Tensors) -> None:
        why = f"IFCA keeps and sends strategy.clusters={self.clusters} models"
        check_room_for(2 * self.clusters, initial, self.shared(), why)

    def initial_state(self) -> Bundle:
        """Start every cluster from the initial model."""
        models = {part_of(cluster): dict(self.initial) for cluster in range(self.clusters)}
        return super().initial_state() | models

    def upload_form(self) -> Bundle:
        return super().upload_form() | {"cluster": {"number": torch.tensor(0)}}

    def send(self, client: int) -> Bundle:
        return self.all_models()

    def update(self, uploads: Sequence[Upload]) -> None:
        chosen = torch.stack([upload.returned["cluster"]["number"] for upload in uploads])
        self.cluster_of[[upload.client for upload in uploads]] = chosen.clamp(0, self.count - 1)
        self.take_plain_means(uploads)


@dataclass(frozen=True, kw_only=True)
class IFCAClient(ClusterClient):
    needs_classes = False
    obstacle_to_dp_sgd = "its clients choose a cluster by their exact loss"

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        number, model = best_fitting(learner, received)
        learner.load(model)
        learner.fit()
        return {"model": learner.weights(), "cluster": {"number": number}}, {}
