"""SCAFFOLD (Karimireddy et al., 2020): control variates cancel each client's drift.

c_i estimates client i's gradient and c = Σ (n_i / n) c_i the global one. Local steps follow
gradient + c − c_i.

Departures from the paper: clients are weighted by size. They train without momentum, at `lr_factor`
× `train.lr`. Gradients are clipped, because the method diverges on the digits otherwise, and
`max_grad_norm=null` turns that off.

Without masks, the server can add up a client's changes of c_i, and so learns its mean gradient.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from fedweave.core.settings.values import Positive
from fedweave.core.tensors import Bundle, Tensors
from fedweave.federation.strategy import WhenStale
from fedweave.strategies.base.summing import Total
from fedweave.strategies.fedavg import FedAvg, FedAvgClient
from fedweave.training.learner import Learner


@dataclass(kw_only=True, eq=False)
class Scaffold(FedAvg):
    obstacle_to_privacy = "its clients also send their control variates"
    # Only whole changes keep c the mean of the clients' c_i.
    when_stale: ClassVar[Mapping[str, WhenStale]] = {"control change": "as_is"}

    def initial_state(self) -> Bundle:
        control = {name: torch.zeros_like(self.initial[name]) for name in self.layout.parameters}
        return super().initial_state() | {"control": control}

    def upload_form(self) -> Bundle:
        return super().upload_form() | {"control change": self.state["control"]}

    def send_for_scoring(self, client: int) -> Bundle:
        return self.broadcast()

    def apply(self, total: Total) -> None:
        super().apply(total)
        share = total.weight / int(self.sizes().sum())
        change, control = total.mean("control change"), self.state["control"]
        self.state["control"] = {name: control[name] + share * change[name] for name in control}


@dataclass(frozen=True, kw_only=True)
class ScaffoldClient(FedAvgClient):
    # The estimate of c_i holds for plain SGD only, which needs a larger rate than with momentum.
    lr_factor: Positive = 5.0
    # Clipping bounds c_i, where one large gradient would push every step of the next round.
    max_grad_norm: Positive | None = 3.0

    needs_sgd = "its control variates are read off the steps"
    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        start, control = received["model"], received["control"]
        own: Tensors = state.get("control") or {n: torch.zeros_like(c) for n, c in control.items()}
        drift = {name: control[name] - own[name] for name in control}
        lr = self.lr_factor * learner.recipe.lr
        learner.load(start)
        steps = learner.fit(
            correction=lambda name, _, gradient: gradient.add_(drift[name]),
            lr=lr,
            momentum=0.0,
            max_grad_norm=self.max_grad_norm or learner.recipe.max_grad_norm,
        )
        end = learner.weights()
        change = {
            name: (start[name] - end[name]) / (steps * lr) - control[name] for name in control
        }
        new_own = {name: own[name] + change[name] for name in control}
        return {"model": end, "control change": change}, {"control": new_own}
