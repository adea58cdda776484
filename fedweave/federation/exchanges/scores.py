"""Pools the clients' counts into metrics. A metric is NaN where there is no such data."""

import math
from collections.abc import Mapping, Sequence

import torch
from flwr.app import MetricRecord, MetricRecordValues
from torch import Tensor

from fedweave.federation.replies import GLOBAL_MODEL, OWN_MODEL, OwnScores, Scored
from fedweave.training.scoring import calibration_error

METRIC_PREFIXES = {"test": "", "validation": "validation_"}  # by split
SCORED_IMAGES = "client_validation_images"  # in a record, unless all told their own accuracy


def pool_scores(
    pooled: Scored, own: Mapping[int, OwnScores], clients: int, models: Sequence[str]
) -> MetricRecord:
    """Work out every metric of `models` from the summed counts. `own` adds only each client's."""
    metrics = MetricRecord()
    for model in models:
        for split, prefix in METRIC_PREFIXES.items():
            name, score = f"{model}_{prefix}accuracy".removeprefix("_"), pooled.splits[split]
            metrics[name] = ratio(score.correct[model], score.examples)
            if model != GLOBAL_MODEL:
                metrics[f"client_{name}"] = _accuracies(own, clients, model, split)
    for split, prefix in METRIC_PREFIXES.items():
        score = pooled.splits[split]
        metrics[f"{prefix}loss"] = ratio(score.loss, score.examples)
        if score.by_class:
            counts = torch.tensor(score.by_class).view(3, -1)
            metrics[f"{prefix}balanced_accuracy"] = balanced_accuracy(counts)
            metrics[f"{prefix}macro_f1"] = macro_f1(counts)
            error = calibration_error(score.overconfidence, score.examples)
            metrics[f"{prefix}calibration_error"] = error
    if len(own) < clients or not all(told.correct for told in own.values()):
        metrics[SCORED_IMAGES] = _validation_images(own, clients, pooled)
    if pooled.baseline is not None:
        metrics["baseline_accuracy"] = ratio(pooled.baseline, pooled.splits["test"].examples)
    if pooled.copies:
        others = pooled.splits["test"].examples - pooled.copies
        metrics["test_copies"] = pooled.copies
        metrics["accuracy_without_copies"] = ratio(pooled.correct_without_copies, others)
    tried, fooled = pooled.triggered
    if tried:
        metrics["attack_success"] = fooled / tried
    return metrics


def pool_newcomers(own: Mapping[int, OwnScores], clients: int) -> dict[str, MetricRecordValues]:
    right = sum(told.correct["test"][OWN_MODEL] for told in own.values())
    return {
        "newcomer_accuracy": ratio(right, sum(told.examples["test"] for told in own.values())),
        "client_newcomer_accuracy": _accuracies(own, clients, OWN_MODEL, "test"),
    }


def _validation_images(own: Mapping[int, OwnScores], clients: int, pooled: Scored) -> list[int]:
    """Count each client's images in the pooled score, so that rounds can be compared."""
    sizes = {client: told.examples["validation"] for client, told in own.items()}
    if sum(sizes.values()) != pooled.splits["validation"].examples:  # no masks hid the rest
        sizes = {client: size for client, size in sizes.items() if own[client].correct}
    return [sizes.get(client, 0) for client in range(clients)]


def _accuracies(own: Mapping[int, OwnScores], clients: int, model: str, split: str) -> list[float]:
    accuracies = [math.nan] * clients
    for client, told in own.items():
        if told.correct:
            accuracies[client] = ratio(told.correct[split][model], told.examples[split])
    return accuracies


def balanced_accuracy(counts: Tensor) -> float:
    """Return the mean recall of the classes that have images."""
    images, _, right = counts.double()
    return float((right / images).nanmean())


def macro_f1(counts: Tensor) -> float:
    """Return the mean F1 of the classes that have images or are ever the answer."""
    images, answers, right = counts.double()
    return float((2 * right / (images + answers)).nanmean())


def ratio(part: float, whole: int) -> float:
    return part / whole if whole else math.nan
