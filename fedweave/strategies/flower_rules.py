"""The aggregation rules that Flower also has: three server optimizers and three robust means.

They are written in torch, and tested against Flower's classes. Those would need every upload as a
message, and keep their state where no checkpoint finds it. Unlike Flower's, these rules cover only
the trainable tensors, since a step could make a BatchNorm variance negative.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Ge, Lt
from torch import Tensor

from fedweave.core.settings.values import BelowOne, Positive
from fedweave.core.tensors import Bundle, Tensors, average, omit, pick
from fedweave.errors import UsageError
from fedweave.strategies.base.memory import check_room_for, fewest_in_a_round, most_in_a_round
from fedweave.strategies.base.server import Upload
from fedweave.strategies.base.summing import Total
from fedweave.strategies.base.updates import update_products
from fedweave.strategies.fedavg import FedAvg

Minority = Annotated[float, Ge(0), Lt(0.5)]


@dataclass(kw_only=True, eq=False)
class ServerOptimizer(FedAvg):
    """Steps the global model along Δ, the clients' mean update. Buffers take the plain mean."""

    @abstractmethod
    def step(self, name: str, change: Tensor) -> Tensor:
        """Return what to add to the tensor `name`, given its Δ, and update its moments."""

    def send(self, client: int) -> Bundle:
        return self.broadcast()

    def apply(self, total: Total) -> None:
        old, mean = pick(self.state["model"], self.layout.parameters), total.mean()
        stepped = {name: w + self.step(name, mean[name] - w) for name, w in old.items()}
        self.state["model"] = mean | stepped

    def moment(self, part: str, name: str) -> Tensor:
        """Return a tensor of the state to update in place. It starts at zero."""
        if name not in (moments := self.state.setdefault(part, {})):
            moments[name] = torch.zeros_like(self.state["model"][name])
        return moments[name]


@dataclass(kw_only=True, eq=False)
class FedAvgM(ServerOptimizer):
    """FedAvgM (Hsu et al., 2019) takes steps with momentum: v ← β v − Δ and w ← w − η v."""

    lr: Positive = 1.0
    momentum: BelowOne = 0.5

    def step(self, name: str, change: Tensor) -> Tensor:
        if not self.momentum:
            return self.lr * change
        momentum = self.momentum_for(self.momentum)
        return -self.lr * self.moment("momentum_vector", name).mul_(momentum).sub_(change)


@dataclass(kw_only=True, eq=False)
class AdaptiveOptimizer(ServerOptimizer):
    """Takes Adam's steps, without its bias correction: w ← w + η m / (√v + τ)."""

    lr: Positive = 0.01
    beta_1: BelowOne = 0.9
    beta_2: BelowOne = 0.99
    tau: Positive = 0.001

    def step(self, name: str, change: Tensor) -> Tensor:
        m, v = self.moment("m_t", name), self.moment("v_t", name)
        m.lerp_(change, 1 - self.beta_1)
        self.update_second_moment(v, change.square())
        return self.rate() * m / (v.sqrt() + self.tau)

    def update_second_moment(self, v: Tensor, square: Tensor) -> None:
        v.lerp_(square, 1 - self.beta_2)

    def rate(self) -> float:
        return self.lr


@dataclass(kw_only=True, eq=False)
class FedAdam(AdaptiveOptimizer):
    """FedAdam (Reddi et al., 2021), by default with a bias correction that the paper lacks.

    The correction is Flower's, which counts the first round as step 2.
    """

    bias_correction: bool = True

    def rate(self) -> float:
        if not self.bias_correction:
            return self.lr
        steps = self.server_round + 1
        return self.lr * math.sqrt(1 - self.beta_2**steps) / (1 - self.beta_1**steps)


@dataclass(kw_only=True, eq=False)
class FedYogi(AdaptiveOptimizer):
    """FedYogi (Reddi et al., 2021) changes v more gently: v ← v − (1 − β₂) Δ² sign(v − Δ²)."""

    def update_second_moment(self, v: Tensor, square: Tensor) -> None:
        v.addcmul_(square, (v - square).sign(), value=self.beta_2 - 1)


@dataclass(kw_only=True, eq=False)
class RobustRule(FedAvg):
    """Aggregates so that a few bad uploads do little harm.

    Buffers take their median, since one client could ruin a mean of BatchNorm statistics.
    """

    obstacle_to_privacy = "its server compares the clients' own models"

    @abstractmethod
    def robust_mean(self, models: list[Tensors], examples: list[int]) -> Tensors:
        """Aggregate the clients' trainable tensors."""

    def check(self, initial: Tensors) -> None:
        most = most_in_a_round(self.clients, self.participation)
        why = f"{type(self).__name__} holds two copies of a round's {most} models"
        check_room_for(2 * most, initial, initial, why)

    def update(self, uploads: Sequence[Upload]) -> None:
        models, names = [upload.returned["model"] for upload in uploads], self.layout.parameters
        buffers = {
            name: torch.stack([model[name] for model in models]).median(dim=0).values
            for name in omit(models[0], names)
        }
        trainable = [pick(model, names) for model in models]
        self.state["model"] = self.robust_mean(trainable, [up.examples for up in uploads]) | buffers


@dataclass(kw_only=True, eq=False)
class FedMedian(RobustRule):
    """FedMedian (Yin et al., 2018) takes the median of each weight."""

    def robust_mean(self, models: list[Tensors], examples: list[int]) -> Tensors:
        return trimmed_mean(models, cut=(len(models) - 1) // 2)


@dataclass(kw_only=True, eq=False)
class FedTrimmedAvg(RobustRule):
    """FedTrimmedAvg (Yin et al., 2018) takes each weight's mean without its extreme values."""

    trim: Minority = 0.2  # the share cut from each end, rounded down
    at_least_one: bool = False  # as when lost replies leave a round short

    def check(self, initial: Tensors) -> None:
        super().check(initial)
        fewest = fewest_in_a_round(self.clients, self.participation)
        if self.trim and not self._cut(fewest):
            raise UsageError(
                f"strategy.trim={self.trim} of {fewest} clients a round trims nobody. "
                "Raise clients or participation, or use strategy=fedavg."
            )

    def robust_mean(self, models: list[Tensors], examples: list[int]) -> Tensors:
        return trimmed_mean(models, self._cut(len(models)))

    def _cut(self, count: int) -> int:
        return max(int(self.trim * count), int(self.at_least_one and self.trim > 0 and count > 2))


@dataclass(kw_only=True, eq=False)
class MultiKrum(RobustRule):
    """Multi-Krum (Blanchard et al., 2017) drops the f of n models that lie furthest from the rest.

    A model's score is the sum of its squared distances to its n − f − 2 nearest neighbours. As in
    Flower, the models that are kept are weighted by the clients' sizes.
    """

    malicious: Minority = 0.2  # f as a share of the replies, rounded up

    def robust_mean(self, models: list[Tensors], examples: list[int]) -> Tensors:
        count = len(models)
        dropped = min(math.ceil(round(self.malicious * count, 9)), count - 1)
        # Centred on the global model and not on their mean, which an outlier could move far away.
        products = update_products(models, self.state["model"], self.layout.parameters)
        distances = products.diagonal()[:, None] + products.diagonal() - (products + products.T)
        nearest = (
            distances.fill_diagonal_(torch.inf).sort().values[:, : max(1, count - dropped - 2)]
        )
        kept = sorted(nearest.sum(dim=1).argsort(stable=True)[: count - dropped].tolist())
        return average((models[at] for at in kept), [examples[at] for at in kept])


def trimmed_mean(models: Sequence[Tensors], cut: int) -> Tensors:
    """Average each weight without its `cut` least and its `cut` greatest values."""
    means = {}
    for name in models[0]:
        values = torch.stack([model[name] for model in models])
        values.numpy().sort(axis=0)  # in place, where torch would make a copy and its indices
        means[name] = values[cut : len(models) - cut].mean(dim=0)
    return means
