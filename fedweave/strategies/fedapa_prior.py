"""FedAPA Prior, this project's own: FedPrior with a model for each client, and learned weights.

Client i has n_i examples. It is sent w_i, and trains it into θ_i = w_i + Δ_i as in FedPrior.

    evidence  g_ij = cos(Δ_i, θ_j − w_i), less its mean over j; an absent peer has θ_j = w_j
    scores    L ← clip(L + η (G + Gᵀ) / 2, −1, 0.3), from 0, where G = g + goodwill
    weights   A_ij ∝ n_j min(1, 1 + L_ij), over the round's clients j
    momentum  v_i ← β_i v_i + Σ_j A_ij Δ_j and w_i ← Σ_j A_ij θ_j + β_i v_i, sampled or not
    average   w̄_i ← ρ w̄_i + (1 − ρ) w_i, which the client blends and predicts with

The scores take FedAPA's step and its clip, on unit vectors: a peer gains if training moved the
client towards that peer's model. The prior takes label skew out of the updates, so what still
divides them is feature shift. While no score is negative, this is FedPrior.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedweave.core.settings.values import BelowOne, NonNegative
from fedweave.core.tensors import STRETCH, Bundle, Tensors, cast_like, cosine
from fedweave.strategies.base.clusters import best_fitting, part_of
from fedweave.strategies.base.memory import check_memory, most_in_a_round
from fedweave.strategies.base.prior import with_bias
from fedweave.strategies.base.server import ServerHalf, Upload
from fedweave.strategies.fedprior import FedPriorClient, share_kept
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor
from fedweave.training.threads import on_all_cores

MOST_CREDIT = 0.3  # above 0, so that one round's noise does not lower a good peer's weight
FEWEST_TO_LEARN = 3
MOST_FOR_NEWCOMERS = 8
FEWEST_SERVED = 3  # clients that a further model for newcomers must suit, so none is a client's own
EXAMPLES_FOR_CHOICE = 256

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class FedAPAPrior(ServerHalf):
    lr: NonNegative = 5.0
    goodwill: NonNegative = 0.02
    momentum: BelowOne = 0.75
    average: BelowOne = 0.8

    obstacle_to_privacy = "its server tells single clients apart"

    def check(self, initial: Tensors) -> None:
        models = 3 * self.clients + most_in_a_round(self.clients, self.participation)
        size = sum(initial[name].numel() for name in self.shared())
        why = f"FedAPAPrior keeps three models for each of {self.clients} clients"
        check_memory(models * size + 4 * self.clients**2, f"{why} (fedprior keeps three in all)")
        if self.lr and most_in_a_round(self.clients, self.participation) < FEWEST_TO_LEARN:
            log.warning(
                "FedAPA Prior compares a client's peers with each other, so it learns no weights "
                "with fewer than %d clients in a round. This run is FedPrior.",
                FEWEST_TO_LEARN,
            )

    def initial_state(self) -> Bundle:
        """Stack each tensor, with a row for each client."""
        initial, count = self.initial, self.clients
        models = {name: torch.stack([t.float()] * count) for name, t in initial.items()}
        return {
            "models": models,
            "velocities": {name: torch.zeros_like(models[name]) for name in self.layout.parameters},
            "averages": {name: stack.clone() for name, stack in models.items()},
            "server": {
                "scores": torch.zeros(count, count),
                "has_trained": torch.zeros(count, dtype=torch.bool),
                "rounds": torch.tensor(0),
            },
        }

    def send(self, client: int) -> Bundle:
        return {"model": self._row("models", client)}

    def send_for_scoring(self, client: int) -> Bundle:
        return {"model": self._row("averages", client)}

    def global_model(self) -> Tensors:
        return self._row("averages", next(self._representatives()))

    def send_to_newcomer(self) -> Bundle:
        chosen = enumerate(self._representatives())
        return {part_of(place): self._row("averages", client) for place, client in chosen}

    def update(self, uploads: Sequence[Upload]) -> None:
        cohort = torch.tensor([upload.client for upload in uploads])
        sizes = torch.tensor([upload.examples for upload in uploads], dtype=torch.float32)
        trained = self._stacked(uploads)
        self._learn(cohort, self._cosines(cohort, trained))
        self._mix(cohort, sizes, trained)

    def trust(self) -> Tensor:
        """Return min(1, 1 + L_ij): what one of client j's examples counts for in client i's mix."""
        return (1 + self.state["server"]["scores"]).clamp(max=1)

    def mixing(self) -> Tensor:
        """Return the weights of a round in which all clients train."""
        return normalize(self.trust() * self.sizes(), p=1)

    def figures(self) -> dict[str, float]:
        """Measure the share of the clients that a mix draws on, which is 1 under FedPrior."""
        known = self.state["server"]["has_trained"]
        return {"trust": float(self.trust()[known][:, known].mean()) if known.any() else 1.0}

    def _cosines(self, cohort: Tensor, trained: Tensors) -> Tensor:
        """Return cos(Δ_i, θ_j − w_i), as a matrix of the round's clients × all clients."""

        def products(name: str) -> Tensor:
            """Return Δ_i · (θ_j − w_i), ‖Δ_i‖² and ‖θ_j − w_i‖² over one tensor."""
            sums = torch.zeros(3, len(cohort), self.clients)
            for models, returned in _stretches(self.state["models"][name], trained[name]):
                # What all models have in common would swamp their differences.
                origin = models[cohort[0]]
                peers, change = models - origin, returned - models[cohort]
                sent = peers[cohort]
                peers[cohort] = returned - origin
                sums[0].addmm_(change, peers.T).sub_(_dots(change, sent))
                sums[1].add_(_dots(change, change))
                sums[2].addmm_(sent, peers.T, alpha=-2).add_(_dots(sent, sent))
                sums[2].add_(_dots(peers, peers).T)
            return sums

        return cosine(*sum(on_all_cores(products, self.layout.parameters), torch.zeros(3, 1, 1)))

    def _learn(self, cohort: Tensor, cosines: Tensor) -> None:
        """Step the scores. There is no evidence about a client that has never trained."""
        server, everyone = self.state["server"], torch.arange(self.clients)
        is_present, is_other = torch.isin(everyone, cohort), everyone != cohort[:, None]
        evidence = torch.zeros_like(server["scores"])
        # A new upload and an absent peer's model give cosines of different sizes.
        for peers in (is_present & is_other, server["has_trained"] & ~is_present & is_other):
            mean = cosines.where(peers, torch.nan).nanmean(dim=1, keepdim=True)
            evidence[cohort] += (cosines - mean + self.goodwill).where(peers, 0)
        server["scores"].add_(evidence + evidence.T, alpha=self.lr / 2).clamp_(-1, MOST_CREDIT)
        server["has_trained"] |= is_present

    def _mix(self, cohort: Tensor, sizes: Tensor, trained: Tensors) -> None:
        """Step every client's model, velocity and average, in place."""
        trust = self.trust()[:, cohort]
        weights = normalize(trust * sizes, p=1)
        # A mix of fewer examples is noisier, so β_i = β √(its share of the round's examples).
        examples = (weights.square() / sizes).sum(dim=1, keepdim=True).reciprocal()
        momentum = self.momentum * (examples / sizes.sum()).nan_to_num(posinf=0).sqrt()
        # An absent client moves only as far as it trusts the best peer of the round.
        reach = trust.amax(dim=1, keepdim=True)
        weights *= reach
        state = self.state
        kept = share_kept(int(state["server"]["rounds"]), self.average)

        def step(name: str) -> None:
            stacks = [trained[name], state["models"][name], state["averages"][name]]
            # Buffers have no velocity: a variance that overshoots may be negative.
            stacks += [state["velocities"][name]] if name in state["velocities"] else []
            for returned, models, averages, *velocities in _stretches(*stacks):
                change = returned - models[cohort]
                models.mul_(1 - reach).addmm_(weights, returned)
                for velocity in velocities:
                    models.addcmul_(momentum, velocity.mul_(momentum).addmm_(weights, change))
                averages.lerp_(models, 1 - kept)

        on_all_cores(step, trained)
        state["server"]["rounds"] += 1

    def _representatives(self) -> Iterator[int]:
        """Yield clients whose models serve the others, beginning with the one that serves most."""
        unserved = self.state["server"]["has_trained"].clone()
        serves = (self.trust() > 0.5) & unserved[:, None]
        for place in range(MOST_FOR_NEWCOMERS):
            counts = (serves & unserved).sum(dim=1)
            if place and counts.max() < FEWEST_SERVED:
                return
            yield (best := int(counts.argmax()))
            unserved &= ~serves[best]

    def _stacked(self, uploads: Sequence[Upload]) -> Tensors:
        stacks = {name: torch.empty(len(uploads), *t.shape) for name, t in self.initial.items()}
        for row, upload in enumerate(uploads):
            for name, tensor in upload.returned["model"].items():  # it may be read from disk
                stacks[name][row] = tensor
        return stacks

    def _row(self, part: str, client: int) -> Tensors:
        stacks = self.state[part]
        return {
            name: cast_like(stacks[name][client].clone(), t) for name, t in self.initial.items()
        }


def _stretches(*stacks: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the same columns of each stack, few enough to stay in the cache."""
    return zip(*(stack.view(len(stack), -1).split(STRETCH, 1) for stack in stacks), strict=True)


def _dots(rows: Tensor, others: Tensor) -> Tensor:
    return (rows * others).sum(dim=1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class FedAPAPriorClient(FedPriorClient):
    """Does as FedPrior's client, but as a newcomer first chooses the model with its least loss."""

    needs_classes = False
    obstacle_to_dp_sgd = None

    def serve_newcomer(self, learner: Learner, received: Bundle) -> Predictor:
        def adapt(model: Tensors) -> Tensors:
            return with_bias(model, self.offset(learner, model))

        if len(received) > 1 and len(learner.data.train):
            received = {"model": best_fitting(learner, received, adapt, EXAMPLES_FOR_CHOICE)[1]}
        return super().serve_newcomer(learner, received)
