"""Clustered FL (Sattler et al., 2021): a cluster splits in two once its updates cancel out.

Each cluster's model becomes the plain mean of its members' uploads. A cluster splits when
‖mean Δ‖ < ratio · max ‖Δ‖, by complete linkage on the cosines of its members' updates Δ.

Departures from the paper: its two thresholds, on the mean and on the largest update, depend on the
model, and are replaced by their `ratio`. Clients that miss the round of a split stay with the
larger half.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor

from fedweave.core.settings.values import Share
from fedweave.core.tensors import Bundle, Tensors, cosines_of
from fedweave.strategies.base.clusters import ClusterClient, Clusters, part_of
from fedweave.strategies.base.memory import check_room_for, most_in_a_round
from fedweave.strategies.base.server import Upload
from fedweave.strategies.base.updates import update_products

SMALLEST_TO_SPLIT = 3


@dataclass(kw_only=True, eq=False)
class CFL(Clusters):
    ratio: Share = 0.25
    warm_up: Annotated[int, Ge(0), Le(10**9)] = 20  # rounds without a split

    def check(self, initial: Tensors) -> None:
        most = most_in_a_round(self.clients, self.participation)
        why = f"CFL holds two copies of a round's {most} models"
        check_room_for(2 * most, initial, self.shared(), why)

    def send(self, client: int) -> Bundle:
        return {"model": self.state[part_of(int(self.cluster_of[client]))]}

    def update(self, uploads: Sequence[Upload]) -> None:
        if self.server_round > self.warm_up:
            for cluster, members in self.by_cluster(uploads).items():
                self._split_if_stationary(cluster, members)
        self.take_plain_means(uploads)

    def _split_if_stationary(self, cluster: int, uploads: Sequence[Upload]) -> None:
        if len(uploads) < SMALLEST_TO_SPLIT:
            return
        trained = [upload.returned["model"] for upload in uploads]
        products = update_products(trained, self.state[part_of(cluster)], self.layout.parameters)
        if products.mean() < self.ratio**2 * products.diagonal().max():
            # Members that are absent this round stay with the larger half.
            leaving = _smaller_half(cosines_of(products))
            self.split_off(cluster, [uploads[place] for place in leaving])


@dataclass(frozen=True, kw_only=True)
class CFLClient(ClusterClient):
    """Trains the one model that it is sent, which is its cluster's."""

    needs_classes = False
    obstacle_to_dp_sgd = None


def _smaller_half(cosines: Tensor) -> list[int]:
    from scipy.cluster.hierarchy import linkage, to_tree

    rows, columns = torch.triu_indices(len(cosines), len(cosines), offset=1)
    root = to_tree(linkage((1 - cosines[rows, columns]).numpy(), "complete"))
    halves: list[list[int]] = [root.left.pre_order(), root.right.pre_order()]
    return min(halves, key=len)
