"""FedPrior, this project's own: one shared model, a private class prior, and a private blend.

    prior     π_k ∝ the client's class counts + smoothing; it is never sent
    training  CE(head(dropout(features)) + log π_k), the balanced softmax of FedRoD and FedLC,
              and in long runs + λ ‖the batch's mean features‖², DBE's pull but towards zero
    momentum  v ← β v + Δ and w ← w + Δ + β v, where Δ is the size-weighted mean update
    average   w̄ ← ρ w̄ + (1 − ρ) w
    blend     a client predicts with the scores of w̄ + b d_k, plus log π_k
    norms     and with BatchNorm's statistics halfway between w̄'s and its own

The prior takes label skew out of the updates, so what is left of a client's own update shows its
feature shift. d_k is a moving average of those updates, so an evaluation trains nothing. The client
fits b, from 0 to 1.5, to its validation examples, whose accuracy is then a little too high. The
server needs only the sum of the uploads.

By default the dropout and λ apply only without `train.augment`, where the model would soon overfit,
and never to a linear model. The prior is never sent, but an update can still show which classes a
client lacks.

Without classes, the offset that fits the received model to the client takes the place of log π_k.
A quarter of it goes into the uploaded bias, so that the shared model is right without any offset.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedweave.core.settings.values import BelowOne, NonNegative, Positive
from fedweave.core.tensors import Bundle, Tensors, average
from fedweave.datasets.batches.examples import Examples
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.prior import fitting_offset, fitting_smoothing, log_prior, with_bias
from fedweave.strategies.base.statistics import with_own_statistics
from fedweave.strategies.base.summing import Total
from fedweave.strategies.fedavg import PersonalFedAvg
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor

DROPOUT_UNAUGMENTED = 0.5  # against overfitting; with augmentation it only slows the learning
PENALTY_UNAUGMENTED = 1 / 64  # λ, against the overfitting that the dropout leaves
PENALTY_DELAY = 50  # rounds without it, and as many to reach λ; it would slow a young model
RAMP_ROUNDS = 4  # after which the average keeps half; young models improve too quickly for more
DRIFT_KEPT = 0.8  # of d_k, for each round since the client last trained
BLENDS = (0.0, 0.5, 1.0, 1.5)
MISTAKE_COST = 0.5  # by which a validation mistake lowers the logarithm of a blend's weight
# A loss follows the noise of a few examples closely, and the run would select the round that does
# so best. So without classes, the blend leaves the usual one only on strong evidence.
USUAL_BLEND, USUAL_LOG_ODDS = 0.5, 5.0
EXAMPLES_FOR_BLEND = 256
OFFSET_SHARED = 0.25


@dataclass(kw_only=True, eq=False)
class FedPrior(PersonalFedAvg):
    momentum: BelowOne = 0.75
    average: BelowOne = 0.8

    def initial_state(self) -> Bundle:
        initial = self.initial
        return {
            "model": dict(initial),
            "velocity": {name: torch.zeros_like(initial[name]) for name in self.layout.parameters},
            "average": dict(initial),
            "history": {"rounds": torch.tensor(0)},
        }

    def send(self, client: int) -> Bundle:
        return self.broadcast()

    def send_for_scoring(self, client: int) -> Bundle:
        return self.send_to_newcomer()

    def send_to_newcomer(self) -> Bundle:
        return {"model": self.global_model()}

    def global_model(self) -> Tensors:
        return self.state["average"]

    def apply(self, total: Total) -> None:
        mean, state, beta = total.mean(), self.state, self.momentum_for(self.momentum)
        model, rounds = state["model"], int(state["history"]["rounds"])
        velocity = {n: beta * v + (mean[n] - model[n]) for n, v in state["velocity"].items()}
        # Buffers stay at the mean: a variance that overshoots may be negative.
        model = mean | {name: mean[name] + beta * v for name, v in velocity.items()}
        kept = share_kept(rounds, self.average)
        self.state = {
            "model": model,
            "velocity": velocity,
            "average": average([state["average"], model], [kept, 1 - kept]),
            "history": {"rounds": torch.tensor(rounds + 1)},
        }


def share_kept(rounds: int, most: float) -> float:
    """Return ρ for an average of so many rounds."""
    return min(most, rounds / (rounds + RAMP_ROUNDS))


@dataclass(frozen=True, kw_only=True)
class PriorClient(ClientHalf):
    """Trains under its own class prior, which it keeps out of the weights that it uploads."""

    smoothing: Positive | None = None  # or else each client fits it to its counts
    dropout: BelowOne | None = None
    feature_penalty: NonNegative | None = None

    needs_plain_head = True

    def prior(self, learner: Learner) -> Tensor:
        counts = learner.class_counts()
        return log_prior(counts, self.smoothing or fitting_smoothing(counts))

    def offset(self, learner: Learner, model: Tensors) -> Tensor:
        """Return what this client adds to the outputs of `model`."""
        if learner.is_sealed:  # through it, one example would change every gradient
            return torch.zeros(learner.layout.classes, device=learner.device)
        return self.prior(learner) if learner.task.has_classes else fitting_offset(learner, model)

    def trained_from(self, model: Tensors, learner: Learner, prior: Tensor) -> Tensors:
        rate = _regularization(learner, self.dropout, DROPOUT_UNAUGMENTED)
        penalty = _regularization(learner, self.feature_penalty, PENALTY_UNAUGMENTED)
        penalty *= min(1, max(0, learner.server_round / PENALTY_DELAY - 1))
        if learner.is_sealed:  # DP-SGD has no batch to take a mean of, and noise enough
            rate, penalty = self.dropout or 0.0, 0.0
        loss = learner.usual_loss(learner.in_place("prior", prior), rate, penalty)
        learner.load(model)
        learner.fit(loss, same_loss=(PriorClient, rate, penalty))
        return learner.weights()

    def trained_predictor(
        self, learner: Learner, received: Bundle, upload: Bundle, state: Bundle
    ) -> Predictor:
        return Predictor(with_bias(upload["model"], self.offset(learner, upload["model"])))


@dataclass(frozen=True, kw_only=True)
class FedPriorClient(PriorClient):
    blend: NonNegative | None = None  # b; or else each client fits it to its validation examples

    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        start = received["model"]
        offset = self.offset(learner, start)
        upload = trained = self.trained_from(start, learner, offset)
        if not learner.task.has_classes:
            upload = with_bias(trained, OFFSET_SHARED * offset)
        if self.blend == 0:
            return {"model": upload}, {}
        drift = {name: trained[name] - start[name] for name in learner.layout.parameters}
        now = torch.full((), learner.server_round, device=learner.device)
        if earlier := state.get("drift"):
            kept = DRIFT_KEPT ** (now - state["turn"]["round"]).clamp(min=1)  # `init` counts anew
            drift = {name: drift[name].lerp(earlier[name], kept) for name in drift}
        return {"model": upload}, {"drift": drift, "turn": {"round": now}}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        shared = with_bias(received["model"], self.offset(learner, received["model"]))
        if not (drift := state.get("drift")):
            return shared
        blend = fitting_blend(learner, shared, drift) if self.blend is None else self.blend
        return with_own_statistics(learner, blended(shared, drift, blend))

    def serve_newcomer(self, learner: Learner, received: Bundle) -> Predictor:
        if not received:
            return super().serve_newcomer(learner, received)
        has_drift = len(learner.data.train) and self.blend != 0
        state = self.train(learner, received, {})[1] if has_drift else {}
        return self.build_predictor(learner, received, state)


def blended(shared: Tensors, drift: Tensors, blend: float | Tensor) -> Tensors:
    return shared | {name: shared[name] + blend * change for name, change in drift.items()}


def fitting_blend(learner: Learner, shared: Tensors, drift: Tensors) -> Tensor:
    """Average `BLENDS`, with more weight on those that do better on the validation examples.

    Taking the best would follow the noise of a few examples.
    """
    held_out, evidence = learner.data.validation, []
    held_out = held_out.select(learner.random.permutation(len(held_out))[:EXAMPLES_FOR_BLEND])
    for blend in BLENDS:
        learner.load(blended(shared, drift, blend))
        evidence.append(_log_weight(learner, held_out, blend))
    weights = torch.stack(evidence).softmax(dim=0)
    return torch.stack([blend * each for blend, each in zip(BLENDS, weights, strict=True)]).sum()


def _log_weight(learner: Learner, held_out: Examples, blend: float) -> Tensor:
    if learner.task.has_classes:
        return MISTAKE_COST * learner.count_correct(held_out)
    # The likelihood of normal errors, at the variance that fits them. So it needs no scale.
    fit = -len(held_out) / 2 * learner.tally(held_out)["loss"].clamp(min=1e-30).log()
    return fit + USUAL_LOG_ODDS * (blend == USUAL_BLEND)


def _regularization(learner: Learner, given: float | None, unaugmented: float) -> float:
    if given is not None:
        return given
    is_linear = next(learner.network.body.parameters(), None) is None  # its features are inputs
    return 0.0 if learner.recipe.augment or is_linear else unaugmented
