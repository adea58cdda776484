"""Defines the base of the methods whose server keeps a model for each cluster of clients."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from fedweave.core.tensors import Bundle, Tensors, average, element_at
from fedweave.strategies.base.server import ServerHalf, Upload
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor

MOST_CLIENTS_IN_MIXING = 2000  # its size grows with their square


def part_of(cluster: int) -> str:
    """Name the part that holds a cluster's model. The first cluster's has no number."""
    return f"model {cluster}" if cluster else "model"


@dataclass(kw_only=True, eq=False)
class Clusters(ServerHalf):
    """Keeps a model for each cluster of clients. All clients start in cluster 0."""

    obstacle_to_privacy = "its server tells single clients apart"

    def initial_state(self) -> Bundle:
        everyone = torch.zeros(self.clients, dtype=torch.int64)
        return {"clusters": {"of_client": everyone}, "model": dict(self.initial)}

    @property
    def cluster_of(self) -> Tensor:
        return self.state["clusters"]["of_client"]

    @property
    def count(self) -> int:
        return next(cluster for cluster in count() if part_of(cluster) not in self.state)

    def all_models(self) -> Bundle:
        return {part_of(each): self.state[part_of(each)] for each in range(self.count)}

    def send_to_newcomer(self) -> Bundle:
        return self.all_models()

    def forget(self, client: int) -> None:
        """Replace the model of a cluster that has only this client by the largest cluster's."""
        own, members = int(self.cluster_of[client]), self.cluster_of.bincount()
        if members[own] == 1:
            members[own] = 0
            other = self.state[part_of(int(members.argmax()))] if members.any() else self.initial
            self.state[part_of(own)] = {name: tensor.clone() for name, tensor in other.items()}

    def by_cluster(self, uploads: Sequence[Upload]) -> dict[int, list[Upload]]:
        members = defaultdict(list)
        for upload in uploads:
            members[int(self.cluster_of[upload.client])].append(upload)
        return dict(members)

    def take_plain_means(self, uploads: Sequence[Upload]) -> None:
        for cluster, members in self.by_cluster(uploads).items():
            trained = (upload.returned["model"] for upload in members)
            self.state[part_of(cluster)] = average(trained, [1] * len(members))

    def split_off(self, cluster: int, leaving: Sequence[Upload]) -> None:
        """Move these clients to a new cluster, which starts with their cluster's model."""
        new, held = self.count, self.state[part_of(cluster)]
        self.state[part_of(new)] = {name: tensor.clone() for name, tensor in held.items()}
        self.cluster_of[[upload.client for upload in leaving]] = new

    def mixing(self) -> Tensor | None:
        if self.clients > MOST_CLIENTS_IN_MIXING:
            return None
        weights = torch.tensor([int(member.train > 0) for member in self.members])
        within = weights * (self.cluster_of[:, None] == self.cluster_of)
        return within / within.sum(dim=1, keepdim=True).clamp(min=1)

    def figures(self) -> dict[str, float]:
        return {"clusters": len(self.cluster_of.unique())}


@dataclass(frozen=True, kw_only=True)
class ClusterClient(FedAvgClient):
    """Predicts with the model that fits its examples best, of those that it is sent."""

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return best_fitting(learner, received)[1]

    def serve_newcomer(self, learner: Learner, received: Bundle) -> Predictor:
        chosen = {"model": self.model(learner, received, {})} if received else {}
        return super().serve_newcomer(learner, chosen)


def best_fitting(
    learner: Learner,
    received: Bundle,
    adapt: Callable[[Tensors], Tensors] = dict,
    most: int | None = None,
) -> tuple[Tensor, Tensors]:
    """Return the cluster whose model, once adapted, has the least training loss, and that model.

    The loss is taken on `most` random examples, or on all. Chance decides between equal losses.
    Nothing waits for the device.
    """
    if len(received) == 1:
        return torch.zeros((), dtype=torch.int64, device=learner.device), received["model"]
    models, losses = [received[part_of(each)] for each in range(len(received))], []
    examples = learner.data.train
    examples = examples.select(learner.random.permutation(len(examples))[:most])
    for model in models:
        learner.load(adapt(model))
        losses.append(learner.tally(examples)["loss"])
    order = torch.from_numpy(learner.random.permutation(len(models))).to(learner.device)
    best = element_at(order, torch.stack(losses).nan_to_num(torch.inf)[order].argmin())
    stacks = ((name, torch.stack([model[name] for model in models])) for name in models[0])
    return best, {name: stack.index_select(0, best[None])[0] for name, stack in stacks}
