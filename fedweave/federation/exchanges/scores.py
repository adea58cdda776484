"""Pools the clients' sums into metrics. A metric is NaN where there is no such data."""

import math
from collections.abc import Mapping

from flwr.app import MetricRecord

from fedweave.core.metrics import METRICS, WITHOUT_COPIES
from fedweave.federation.score_sheet import (
    BASELINE,
    GLOBAL_MODEL,
    OWN_MODEL,
    TRIGGERED,
    UNSEEN,
    Rows,
    ScoreSheet,
    row_of,
)
from fedweave.federation.scored import OwnScores
from fedweave.training.tasks import Sums, Task
from fedweave.training.tasks.base import Scores
from fedweave.training.tasks.totals import total_of

METRIC_PREFIXES = {"test": "", "validation": "validation_"}  # by split
SCORED_IMAGES = "client_validation_images"  # in a record, unless all told their own score


def pool_scores(
    sheet: ScoreSheet, total: Rows, own: Mapping[int, OwnScores], clients: int
) -> MetricRecord:
    """Work out every metric from the summed rows. `own` adds only each client's."""
    task, tested = sheet.task, total["test"]["examples"]
    metrics: Scores = {}
    for model in sheet.models:
        for split, prefix in METRIC_PREFIXES.items():
            row, start = row_of(model, split), f"{model}_{prefix}".removeprefix("_")
            if model == OWN_MODEL:
                metrics |= {start + name: each for name, each in task.metrics(total[row]).items()}
            else:
                metrics |= headline(task, total[row], start)
            if model != GLOBAL_MODEL:
                metrics |= _of_each_client(sheet, own, clients, row, start)
    if len(own) < clients or not all(told.rows for told in own.values()):
        metrics[SCORED_IMAGES] = _validation_sizes(own, clients, total["validation"]["examples"])
    # A sum that leaves out some test examples is no baseline.
    if BASELINE in total and 0 < total[BASELINE]["examples"] == tested:
        metrics |= headline(task, total[BASELINE], "baseline_")
    if copies := tested - total[UNSEEN]["examples"]:
        main = task.metric.name
        metrics |= {"test_copies": copies, main + WITHOUT_COPIES: task.metrics(total[UNSEEN])[main]}
    if TRIGGERED in total and (tried := total[TRIGGERED]["examples"]):
        metrics["attack_success"] = total[TRIGGERED]["correct"] / tried
    return MetricRecord(metrics)


def pool_newcomers(sheet: ScoreSheet, own: Mapping[int, OwnScores], clients: int) -> Scores:
    """Work out the test scores of the newcomers, who have told all their sums."""
    total = total_of(sheet.shared, [own[client].rows["test"] for client in sorted(own)])
    each = _of_each_client(sheet, own, clients, "test", "newcomer_")
    return headline(sheet.task, total, "newcomer_") | each


def headline(task: Task, sums: Sums, prefix: str) -> Scores:
    """Work out the metrics of a model beside the clients' own, without those of each output."""
    return {prefix + name: each for name, each in task.metrics(sums).items() if name in METRICS}


def _of_each_client(
    sheet: ScoreSheet, own: Mapping[int, OwnScores], clients: int, row: str, prefix: str
) -> Scores:
    task = sheet.task
    lists = {name: [math.nan] * clients for name in task.own_metrics(sheet.rows[row])}
    for client, told in own.items():
        if told.rows:
            for name, score in task.own_metrics(told.rows[row]).items():
                lists[name][client] = score
    return {f"client_{prefix}{name}": scores for name, scores in lists.items()}


def _validation_sizes(own: Mapping[int, OwnScores], clients: int, pooled: int) -> list[int]:
    """Count each client's examples in the pooled score, so that rounds can be compared."""
    sizes = {client: told.examples["validation"] for client, told in own.items()}
    if sum(sizes.values()) != pooled:  # no masks hid the rest
        sizes = {client: size for client, size in sizes.items() if own[client].rows}
    return [sizes.get(client, 0) for client in range(clients)]
