"""Trains and scores a network that names one class for each example."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedweave.core.tensors import Tensors
from fedweave.training.tasks.base import Scores, Sums, Task, ratio
from fedweave.training.tasks.ranking import Ranking

CONFIDENCE_BINS = 10
# Confidence is counted in whole parts of this, so that its sums do not depend on their order.
CERTAIN = 10_000
SECOND_CLASS = Ranking(labels=1)  # two classes also have an AUROC


@dataclass(frozen=True)
class Classes(Task):
    """Takes a class number for each example, and outputs before the softmax."""

    name = "classes"
    has_classes = True
    told = ("correct", "ranked", "auroc")
    own_only = ("loss", "classes", "bins")

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(outputs, targets)

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def constant(self, targets: Tensor) -> Tensor:
        return targets.bincount(minlength=self.outputs).double().log()

    def some_targets(self, count: int) -> Tensor:
        return torch.arange(count) % self.outputs

    def tally(self, batches: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> Tensors:
        """Sum the cross-entropy, and count the right answers.

        `classes` has three counts for each class: its examples, the answers that name it, and the
        right ones among those. `overconfidence` sums, in bins of equal width, each answer's
        probability less 1 if it is right. The loss is NaN if some scores make no probabilities.
        """
        loss = torch.zeros((), device=device)
        counts = torch.zeros(3, self.outputs, dtype=torch.int64, device=device)
        overconfidence = torch.zeros(CONFIDENCE_BINS, dtype=torch.int64, device=device)
        ranked = []
        for scores, labels in batches:
            best, answers = scores.max(dim=1)
            has_answer, scores = best.isfinite(), scores.float()
            loss += cross_entropy(scores, labels, reduction="sum")
            counts[0].index_add_(0, labels, torch.ones_like(labels))
            counts[1].index_add_(0, answers, has_answer.long())
            is_right = (has_answer & (answers == labels)).long()
            counts[2].index_add_(0, labels, is_right)
            confidence = scores.softmax(dim=1).amax(dim=1).nan_to_num(0)
            bins = (confidence * CONFIDENCE_BINS).long().clamp(max=CONFIDENCE_BINS - 1)
            overconfidence.index_add_(
                0, bins, (confidence * CERTAIN).round().long() - CERTAIN * is_right
            )
            if self.outputs == 2:
                ranked.append(torch.stack([scores[:, 1] - scores[:, 0], labels.float()], dim=1))
        tally = {"loss": loss, "correct": counts[2].sum(), "classes": counts}
        if self.outputs == 2:
            tally["logits and labels"] = torch.cat([loss.new_empty(0, 2), *ranked])
        return tally | {"overconfidence": overconfidence}

    def schema(self, is_detailed: bool) -> Sums:
        sums: Sums = {"examples": 0, "loss": 0.0, "correct": 0}
        if is_detailed:
            sums |= {"classes": [0] * 3 * self.outputs, "bins": [0] * CONFIDENCE_BINS}
        return sums | (SECOND_CLASS.schema(is_detailed) if self.outputs == 2 else {})

    def sums(self, tally: Tensors, is_detailed: bool) -> Sums:
        examples, answers, right = tally["classes"].tolist()
        sums: Sums = {
            "examples": sum(examples),
            "loss": float(tally["loss"]),
            "correct": sum(right),
        }
        if is_detailed:  # these show something of the labels, and a bin may hold a single example
            sums |= {
                "classes": examples + answers + right,
                "bins": tally["overconfidence"].tolist(),
            }
        if self.outputs == 2:
            both = tally["logits and labels"].numpy()
            sums |= SECOND_CLASS.sums(both[:, :1], both[:, 1:] > 0, is_detailed)
        return sums

    def metrics(self, sums: Sums) -> Scores:
        count = sums["examples"]
        scores = {"accuracy": ratio(sums["correct"], count)}
        if "classes" in sums:
            examples, answers, right = torch.tensor(sums["classes"]).view(3, -1).double()
            scores["balanced_accuracy"] = float((right / examples).nanmean())
            scores["macro_f1"] = float((2 * right / (examples + answers)).nanmean())
            scores["calibration_error"] = ratio(sum(map(abs, sums["bins"])), CERTAIN * count)
        if "ranked" in sums:
            scores |= SECOND_CLASS.metrics(sums)
            scores.pop("label_auroc", None)
        return scores | ({"loss": ratio(sums["loss"], count)} if "loss" in sums else {})

    def fault_in(self, sums: Sums) -> str | None:
        if "classes" in sums:
            count, size = sums["examples"], self.outputs
            examples, answers, right = (sums["classes"][at * size :][:size] for at in range(3))
            if not (
                (sum(examples), sum(right)) == (count, sums["correct"])
                and sum(answers) <= count
                and all(
                    0 <= r <= min(e, a) for e, a, r in zip(examples, answers, right, strict=True)
                )
            ):
                return "counts for each class"
            if sum(map(abs, sums["bins"])) > CERTAIN * count:
                return "sums for the calibration"
        return SECOND_CLASS.fault_in(sums) if "ranked" in sums else None
