"""Scores a classifier on a client's examples, without waiting for the device."""

import math
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedweave.core.tensors import Tensors
from fedweave.datasets.batches.examples import Batch

CONFIDENCE_BINS = 10
# Confidence is counted in whole parts of this, so that its sums do not depend on their order.
CERTAIN = 10_000


@torch.no_grad()
def tally(
    classifier: nn.Module, batches: Iterable[Batch], classes: int, device: torch.device
) -> Tensors:
    """Sum the cross-entropy, and count the right answers.

    `classes` has three counts for each class: its images, the answers that name it, and the right
    ones among those. `overconfidence` sums, in bins of equal width, each answer's probability less
    1 if it is right. The loss is NaN if some scores make no probabilities.
    """
    loss = torch.zeros((), device=device)
    counts = torch.zeros(3, classes, dtype=torch.int64, device=loss.device)
    overconfidence = torch.zeros(CONFIDENCE_BINS, dtype=torch.int64, device=loss.device)
    for images, labels in batches:
        scores = classifier(images)
        best, answers = scores.max(dim=1)
        has_answer = best.isfinite()
        loss += cross_entropy(scores.float(), labels, reduction="sum")
        counts[0].index_add_(0, labels, torch.ones_like(labels))
        counts[1].index_add_(0, answers, has_answer.long())
        is_right = (has_answer & (answers == labels)).long()
        counts[2].index_add_(0, labels, is_right)
        confidence = scores.float().softmax(dim=1).amax(dim=1).nan_to_num(0)
        bins = (confidence * CONFIDENCE_BINS).long().clamp(max=CONFIDENCE_BINS - 1)
        overconfidence.index_add_(
            0, bins, (confidence * CERTAIN).round().long() - CERTAIN * is_right
        )
    correct = counts[2].sum()
    return {"loss": loss, "correct": correct, "classes": counts, "overconfidence": overconfidence}


def calibration_error(overconfidence: Iterable[int], examples: int) -> float:
    """Return the expected calibration error, from the sums that `tally` gives for the bins."""
    return sum(map(abs, overconfidence)) / (CERTAIN * examples) if examples else math.nan
