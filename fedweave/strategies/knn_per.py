"""kNN-Per (Marfoq et al., 2022): FedAvg's model, blended with a vote of the client's own examples.

The probabilities are λ vote + (1 − λ) softmax. The k training examples with the nearest features
vote, each with the weight exp(−distance² / d), where d is the number of features.
Under regression the vote is the mean of their targets, and is blended with the outputs.

The vote was read against the authors' code, which scores a grid of λ on test examples. Here, unless
`lam` is set, each client takes the λ with the least loss on its validation examples, or 0.5 if it
has none. Its validation accuracy is then a little too high.

A saved model holds the features and labels of the client's training examples.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedweave.core.settings.values import Count, Share
from fedweave.core.tensors import Bundle, Tensors, element_at
from fedweave.datasets.batches.examples import EncodedExamples
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.learner import Learner
from fedweave.training.predictors import DecisionRule, Predictor

# The first is taken where nothing tells them apart, as without validation examples.
SHARES = (0.5, 0.0, 0.1, 0.3, 0.7, 0.9, 0.99)
LEAST_PROBABILITY = 1e-30
LEAST_DOUBT = 1e-7  # what float32 can tell from 1
BLOCK = 256  # examples at a time, each with a table of neighbours × classes


@dataclass(frozen=True, kw_only=True)
class KnnPerClient(FedAvgClient):
    neighbours: Count = 10
    lam: Share | None = None  # or else each client's validation examples choose

    needs_classes = False
    serves_newcomers_untrained = True
    stores_examples = True

    def build_predictor(self, learner: Learner, received: Bundle, state: Bundle) -> Predictor:
        if not len(learner.data.train):
            return Predictor(received["model"])
        learner.load(received["model"])
        stored, labels = learner.features()
        votes, examples = _votes(learner, labels), learner.data.train
        if isinstance(examples, EncodedExamples):
            votes = _pooled(votes, examples.pixels(examples.rows))
        memory = {
            "stored": stored,
            "votes": votes,
            "voters": stored.new_zeros(min(self.neighbours, len(labels))),  # its length is k
        }
        share = _best_share(learner, memory) if self.lam is None else stored.new_full((), self.lam)
        rule = DecisionRule(RULES[learner.task.name], memory | {"share": share})
        return Predictor(received["model"], rule)


@torch.no_grad()
def _best_share(learner: Learner, memory: Tensors) -> Tensor:
    """Return the vote's share with the least loss on the validation examples."""
    held_out = learner.data.validation
    features, labels = learner.features_of(held_out), held_out.labels[held_out.rows]
    shares = torch.tensor(SHARES).to(features)
    losses, rule = torch.zeros_like(shares), RULES[learner.task.name]
    for rows, named in zip(features.split(BLOCK), labels.split(BLOCK), strict=True):
        outputs = rule(rows, learner.network.head(rows), **memory, share=shares[:, None, None])
        if len(rows):
            losses += len(rows) * torch.stack([learner.task.loss(each, named) for each in outputs])
    return element_at(shares, losses.argmin())


def _votes(learner: Learner, targets: Tensor) -> Tensor:
    """Return examples × outputs. Classes take one byte a cell, since there may be many."""
    if not learner.task.has_classes:
        return targets
    return targets[:, None] == torch.arange(learner.layout.classes, device=targets.device)


def _pooled(votes: Tensor, inputs: Tensor) -> Tensor:
    """Give equal inputs, which tables often have, their mean vote. Then no order counts."""
    _, twin, counts = inputs.flatten(1).cpu().unique(dim=0, return_inverse=True, return_counts=True)
    sums = torch.zeros(len(counts), votes.shape[1]).index_add_(0, twin, votes.cpu().float())
    means: Tensor = sums / counts[:, None]
    return means[twin].to(votes.device)


def with_vote(features: Tensor, scores: Tensor, **memory: Tensor) -> Tensor:
    return with_mean(features, scores.softmax(dim=1), **memory).clamp(min=LEAST_PROBABILITY).log()


def with_label_vote(features: Tensor, scores: Tensor, **memory: Tensor) -> Tensor:
    return with_mean(features, scores.sigmoid(), **memory).logit(LEAST_DOUBT)


def with_mean(
    features: Tensor, scores: Tensor, stored: Tensor, votes: Tensor, voters: Tensor, share: Tensor
) -> Tensor:
    # −distance², but for a term that is the same for all of an example's neighbours.
    nearness, nearest = (2 * features @ stored.T - stored.square().sum(dim=1)).topk(len(voters))
    weights = (nearness / features.shape[1]).softmax(dim=1)
    vote = (weights[..., None] * votes[nearest]).sum(dim=1)
    return share * vote + (1 - share) * scores


RULES: dict[str, Callable[..., Tensor]] = {
    "classes": with_vote,
    "labels": with_label_vote,
    "regression": with_mean,
}
