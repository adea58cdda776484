"""FedCP (Zhang et al., 2023): a policy divides each feature between two heads.

    share   s = a soft Gumbel-softmax of policy(f ⊙ v), where v is the unit sum of h's rows
    scores  h(s ⊙ f) + H((1 − s) ⊙ f), with the client's own head h and the frozen global head H
    loss    CE + λ MMD²(f, the received body's f)

The body, the policy and (h + H) / 2 are averaged. The server knows H, so it can work out h.

This was read against PFLlib. It predicts without the Gumbel noise, which PFLlib also adds then.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from fedweave.core.seeding import random_stream
from fedweave.core.settings.values import NonNegative
from fedweave.core.tensors import Bundle, Tensors, average, pick, squared_distances
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.layers import dense, new_layer, normed
from fedweave.strategies.base.mmd import squared_discrepancy
from fedweave.strategies.base.parts import FurtherParts, detached, flattened, trainable_copy
from fedweave.training.learner import Learner
from fedweave.training.predictors import DecisionRule, Predictor

KERNEL_WIDTHS = (20.0, 30.0, 40.0, 100.0)  # in squared distances


@dataclass(kw_only=True, eq=False)
class FedCP(FurtherParts):
    def further_parts(self) -> Bundle:
        width = self.layout.features
        return {"policy": new_layer(width, 2 * width, random_stream(self.seed, "policy"))}


@dataclass(frozen=True, kw_only=True)
class FedCPClient(ClientHalf):
    lam: NonNegative = 5.0

    copies_network = needs_plain_head = True
    needs_classes = False
    obstacle_to_dp_sgd = "its loss compares the examples of a batch with each other"

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        shared, parts = received["model"], trainable_copy(received, ["policy"])
        start = self.model(learner, received, state)
        teacher, context = learner.frozen_body(shared), _context(start)

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            features, taught = learner.network.body(inputs), teacher(inputs)
            # The difference of two Gumbel draws is logistic.
            noise = torch.rand_like(features, dtype=torch.float32).logit(eps=1e-7)
            own = features * (_log_odds(features * context, parts["policy"]) + noise).sigmoid()
            rest = linear(features - own, shared["head.weight"], shared["head.bias"])
            fit = learner.task.loss(learner.network.head(own) + rest, targets)
            with learner.in_float32():
                distances = squared_distances(torch.cat([features, taught]).float())
                return fit + self.lam * squared_discrepancy(distances, KERNEL_WIDTHS)

        learner.load(start)
        trained = learner.parameters(learner.layout.names) | flattened(parts)
        learner.fit(loss, parameters=trained, effort=4 / 3)  # with the teacher's forward pass
        head = learner.weights(learner.layout.head)
        model = learner.weights(learner.layout.body) | average([head, shared], [1, 1])
        return {"model": model} | detached(parts), {"head": head}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return received["model"] | state.get("head", {})

    def build_predictor(self, learner: Learner, received: Bundle, state: Bundle) -> Predictor:
        own, shared = self.model(learner, received, state), received["model"]
        heads = {
            "context": _context(own),
            "gap": shared["head.weight"] - own["head.weight"],
            "shared_bias": shared["head.bias"].clone(),
        }
        return Predictor(own, DecisionRule(two_heads, heads | received["policy"]))

    def trained_predictor(
        self, learner: Learner, received: Bundle, upload: Bundle, state: Bundle
    ) -> Predictor:
        model = upload["model"] | pick(received["model"], learner.layout.head)
        return self.build_predictor(learner, upload | {"model": model}, state)


def two_heads(
    features: Tensor,
    scores: Tensor,
    context: Tensor,
    gap: Tensor,
    shared_bias: Tensor,
    **policy: Tensor,
) -> Tensor:
    """Score with both heads, without noise: 1 − s of each feature moves from h's `scores` to H."""
    moved = features * (-_log_odds(features * context, policy)).sigmoid()
    return scores + linear(moved, gap, shared_bias)


def _context(model: Tensors) -> Tensor:
    return normalize(model["head.weight"].sum(dim=0), dim=0)


def _log_odds(inputs: Tensor, policy: Tensors) -> Tensor:
    """Return the log odds of each feature's going to the client's own head."""
    own, shared = normed(dense(inputs, policy), policy).relu().chunk(2, dim=1)
    return own - shared
