"""Trains and scores a network that says yes or no to each of several labels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fedweave.core.tensors import Tensors
from fedweave.training.tasks.base import Scores, Sums, Task, mean_of_known, ratio
from fedweave.training.tasks.ranking import Ranking

RAREST = 1e-6  # the baseline's probability for a label that training never has


@dataclass(frozen=True)
class Labels(Task):
    """Takes targets of 0 or 1, and outputs before the sigmoid. An output above 0 says yes."""

    name = "labels"
    told = ("loss", "ranked", "auroc")
    chance = 0.5

    @property
    def _ranking(self) -> Ranking:
        return Ranking(self.outputs)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(outputs.float(), targets)

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def constant(self, targets: Tensor) -> Tensor:
        return targets.mean(dim=0).logit(RAREST)

    def some_targets(self, count: int) -> Tensor:
        return (torch.arange(count)[:, None] + torch.arange(self.outputs)).remainder(2).float()

    def schema(self, is_detailed: bool) -> Sums:
        return {"examples": 0, "loss": 0.0} | self._ranking.schema(is_detailed)

    def sums(self, tally: Tensors, is_detailed: bool) -> Sums:
        logits, is_positive = tally["outputs"].numpy(), tally["targets"].numpy() > 0.5
        sums = {"examples": len(logits), "loss": float(tally["loss"])}
        return sums | self._ranking.sums(logits, is_positive, is_detailed)

    def metrics(self, sums: Sums) -> Scores:
        scores = self._ranking.metrics(sums)
        if "histogram" in sums:
            counts = self._ranking.by_bin(sums["histogram"])
            wrong, right = counts[..., self._ranking.bins // 2 :].sum(axis=2)  # of the yeses
            either = counts[1].sum(axis=1) + wrong + right
            each = list(map(ratio, (2 * right).tolist(), either.tolist()))
            scores |= {"macro_f1": mean_of_known(each), "label_f1": each}
        return scores | ({"loss": ratio(sums["loss"], sums["examples"])} if "loss" in sums else {})

    def fault_in(self, sums: Sums) -> str | None:
        return "loss" if sums.get("loss", 0) < 0 else self._ranking.fault_in(sums)
