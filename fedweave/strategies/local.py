"""Trains each client alone, which is the baseline that every personalized method has to beat.

A client that needs no server has no reason to wait for one. So it trains in every round, and it
repeats the round's training until its validation loss has stopped falling. From then on it trains
once a round. It never goes back to its own best weights: a few validation images would choose by
chance, and flatter its validation accuracy. The run selects a round, as for any strategy.
"""

import math
from dataclasses import dataclass

import torch

from fedweave.core.settings.values import Count
from fedweave.core.tensors import Bundle, Tensors
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.summing import SummingServer, Total
from fedweave.training.learner import Learner
from fedweave.training.streams import wait_for_stream

LEAST_GAIN = 0.01  # in the mean loss; on separable data it would keep falling for ever


@dataclass(kw_only=True, eq=False)
class Local(SummingServer):
    ignores_participation: bool = False

    needs_alike = None
    obstacle_to_privacy = "its clients send no model, so there is nothing to add noise to"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignores_participation:
            self.participation = 1.0

    def shared(self) -> tuple[str, ...]:
        return ()

    def initial_state(self) -> Bundle:
        return {}

    def send(self, client: int) -> Bundle:
        return {}

    def apply(self, total: Total) -> None:
        """Do nothing, since clients upload nothing."""


@dataclass(frozen=True, kw_only=True)
class LocalClient(ClientHalf):
    patience: Count | None = None  # repeats without a lower validation loss; or else it makes none

    private = ("model",)
    needs_classes = False
    trains_alone = True

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(state.get("model", {}))
        if not (self.patience and len(learner.data.validation)):
            learner.fit()
            return {}, {"model": learner.weights()}
        progress = _fit_while_improving(learner, state.get("progress", {}), self.patience)
        return {}, {"model": learner.weights(), "progress": progress}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return state.get("model", {})


def _fit_while_improving(learner: Learner, progress: Tensors, patience: int) -> Tensors:
    """Train at least once, and return the least validation loss and the repeats since."""
    held_out = learner.data.validation
    least, since = float(progress.get("least_loss", math.inf)), int(progress.get("since", 0))
    while True:
        learner.fit()
        total = learner.tally(held_out)["loss"]
        wait_for_stream()
        loss = float(total / len(held_out))
        least, since = (loss, 0) if loss < least - LEAST_GAIN else (least, since + 1)
        if since >= patience:
            return {"least_loss": torch.tensor(least), "since": torch.tensor(since)}
