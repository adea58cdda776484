"""FedAPA Prior, this project's own: a private prior for label skew, and groups for feature shift.

    prior     π_k ∝ the client's class counts + smoothing; it never leaves the client
    choice    of the groups' models w, the client takes the one with its least loss
    training  CE(head(dropout(features)) + log π_k), the balanced softmax of FedRoD and FedLC,
              and in long runs + λ ‖the batch's mean features‖², DBE's pull but towards zero
    groups    one splits when its updates keep falling into two camps, as in clustered FL
    momentum  v ← β v + Δ and w ← w + Δ + β v, where Δ is the group's size-weighted mean update
              and β = momentum · √(the group's share of the round's images)
    average   w̄ ← ρ w̄ + (1 − ρ) w; a client predicts with w̄'s scores + log π_k

The prior takes label skew out of the updates. So updates that still disagree show feature shift,
and without it there is one group, which is FedAvg with Nesterov momentum. The choice is IFCA's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout

from fedweave.federation.registry import ClientInfo
from fedweave.settings.values import BelowOne, NonNegative, Positive
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.clusters import ChosenClusters, best_fitting, part_of, update_products
from fedweave.strategies.base.memory import check_room_for, most_in_a_round
from fedweave.strategies.base.prior import fitting_smoothing, log_prior, with_bias
from fedweave.strategies.base.server import Upload
from fedweave.strategies.fedavg import average_part
from fedweave.tensors import Bundle, Tensors, average, cosines_of
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor

SMALLEST_CAMP = 3  # two clients may agree because they hold the same classes
NEW_EVIDENCE = 0.3  # the weight of one round in the moving average of the contrast
MOST_COMPARED = 32  # of a group's updates in a round; the other clients follow by their choice
IMAGES_FOR_CHOICE = 256
DROPOUT_UNAUGMENTED = 0.5  # against overfitting; with augmentation it only slows the learning
PENALTY_UNAUGMENTED = 1 / 64  # λ, against the overfitting that the dropout leaves
PENALTY_DELAY = 50  # rounds without it, and as many to reach λ; it would slow a young model
RAMP_ROUNDS = 4  # after which the average keeps half; young models improve too quickly for more


@dataclass(kw_only=True, eq=False)
class FedAPAPrior(ChosenClusters):
    momentum: BelowOne = 0.75
    average: BelowOne = 0.8
    contrast: NonNegative = 0.15
    max_groups: Annotated[int, Ge(1), Le(1000)] = 8

    def check(self, initial: Tensors) -> None:
        compared = min(MOST_COMPARED, most_in_a_round(self.clients, self.participation))
        models = 3 * min(self.max_groups, self.clients) + compared
        why = f"FedAPAPrior may hold {models} models, three for each group"
        check_room_for(models, initial, self.shared(), why)

    def initial_state(self) -> Bundle:
        velocity = {name: torch.zeros_like(self.initial[name]) for name in self.layout.parameters}
        history = {"contrast": torch.tensor(0.0), "rounds": torch.tensor(0)}
        further = {"velocity": velocity, "average": dict(self.initial), "history": history}
        return super().initial_state() | further

    def send_for_scoring(self, client: int) -> Bundle:
        return self.all_models("average")

    def send_to_newcomer(self) -> Bundle:
        return self.all_models("average")

    def global_model(self) -> Tensors:
        """The first group's, which keeps the larger camp of each split."""
        return self.state["average"]

    def weight_of(self, member: ClientInfo) -> int:
        return member.train

    def update(self, uploads: Sequence[Upload]) -> None:
        self.note_choices(uploads)
        for group, members in self.by_cluster(uploads).items():
            self._split_if_divided(group, members)
        images = sum(upload.examples for upload in uploads)
        for group, members in self.by_cluster(uploads).items():
            # The mean of fewer images is noisier, and their model overfits sooner.
            share = sum(upload.examples for upload in members) / images
            self._step(group, average_part(members), self.momentum * math.sqrt(share))

    def _split_if_divided(self, group: int, uploads: Sequence[Upload]) -> None:
        if self.count >= self.max_groups or len(uploads) < 2 * SMALLEST_CAMP:
            return
        uploads = sorted(uploads, key=lambda upload: -upload.examples)[:MOST_COMPARED]
        start, history = self.state[part_of(group)], self.state[part_of(group, "history")]
        products = update_products(uploads, start, self.layout.parameters)
        contrast, is_leaving = two_camps(cosines_of(products))
        history["contrast"] = history["contrast"].lerp(contrast, NEW_EVIDENCE)
        if history["contrast"] > self.contrast and contrast > self.contrast:
            history["contrast"] = torch.tensor(0.0)
            leaving = list(compress(uploads, is_leaving))
            self.split_off(group, leaving, "velocity", "average", "history")

    def _step(self, group: int, mean: Tensors, momentum: float) -> None:
        model, velocity, averaged, history = (
            self.state[part_of(group, kind)] for kind in ("model", "velocity", "average", "history")
        )
        velocity = {n: momentum * v + (mean[n] - model[n]) for n, v in velocity.items()}
        # Buffers stay at the mean: a variance that overshoots may be negative.
        model = mean | {name: mean[name] + momentum * v for name, v in velocity.items()}
        rounds = int(history["rounds"])
        kept = min(self.average, rounds / (rounds + RAMP_ROUNDS))
        self.state |= {
            part_of(group): model,
            part_of(group, "velocity"): velocity,
            part_of(group, "average"): average([averaged, model], [kept, 1 - kept]),
            part_of(group, "history"): history | {"rounds": torch.tensor(rounds + 1)},
        }


def two_camps(cosines: Tensor) -> tuple[Tensor, Tensor]:
    """The contrast of the clearest division in two, and which updates are in its smaller camp.

    The contrast is the mean cosine within the looser camp, less that between the camps.
    """
    count, others = len(cosines), 1 - torch.eye(len(cosines))
    cosines = cosines * others
    filled = cosines + (cosines.sum(dim=1) / (count - 1)).diag()
    centred = filled - filled.mean(dim=0) - filled.mean(dim=1, keepdim=True) + filled.mean()
    side = torch.linalg.eigh(centred).eigenvectors[:, -1] > 0
    side = side != side[0]  # an eigenvector's sign is arbitrary
    smaller = side if 2 * side.sum() <= count else ~side
    if smaller.sum() < SMALLEST_CAMP:
        return torch.tensor(0.0), smaller
    camps = torch.stack([smaller, ~smaller]).float()
    means = camps @ cosines @ camps.T / (camps @ others @ camps.T)
    return means.diagonal().min() - means[0, 1], smaller


@dataclass(frozen=True, kw_only=True)
class FedAPAPriorClient(ClientHalf):
    smoothing: Positive | None = None  # or else each client fits it to its counts
    dropout: BelowOne | None = None
    feature_penalty: NonNegative | None = None

    needs_plain_head = serves_newcomers_untrained = True

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        prior = self._prior(learner)
        group, model = _choose(learner, received, prior)
        rate = _regularization(learner, self.dropout, DROPOUT_UNAUGMENTED)
        penalty = _regularization(learner, self.feature_penalty, PENALTY_UNAUGMENTED)
        penalty *= min(1, max(0, learner.server_round / PENALTY_DELAY - 1))

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            features = learner.network.body(images)
            fit = cross_entropy(learner.network.head(dropout(features, rate)) + prior, labels)
            return fit + penalty * features.float().mean(dim=0).square().sum() if penalty else fit

        learner.load(model)
        learner.fit(loss)
        return {"model": learner.weights(), "cluster": {"number": group}}, {}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        prior = self._prior(learner)
        return with_bias(_choose(learner, received, prior)[1], prior)

    def trained_predictor(
        self, learner: Learner, received: Bundle, upload: Bundle, state: Bundle
    ) -> Predictor:
        return self.build_predictor(learner, {"model": upload["model"]}, state)

    def _prior(self, learner: Learner) -> Tensor:
        counts = learner.class_counts()
        return log_prior(counts, self.smoothing or fitting_smoothing(counts))


def _regularization(learner: Learner, given: float | None, unaugmented: float) -> float:
    if given is not None:
        return given
    return 0.0 if learner.recipe.augment else unaugmented


def _choose(learner: Learner, received: Bundle, prior: Tensor) -> tuple[Tensor, Tensors]:
    return best_fitting(learner, received, partial(with_bias, shift=prior), IMAGES_FOR_CHOICE)
