"""Scores the trivial baseline on the test examples that a round's scores are of."""

import math
from typing import Any

import numpy as np
import torch

from fedweave.core.metrics import clients_that_told
from fedweave.datasets.partitions.partitioners import newcomers_of
from fedweave.federation.exchanges.scores import headline
from fedweave.server_app.plan import Plan
from fedweave.store.run_folder import RoundRecord
from fedweave.training.tasks import Sums, Task, task_of
from fedweave.training.tasks.totals import total_of

PREFIX = "baseline_"


def baseline_scores(plan: Plan, record: RoundRecord) -> dict[str, Any]:
    """Return the summary's `baseline_` keys. The main one is None if the clients have not told."""
    task = task_of(plan.model.data)
    main = task.metric.name
    if PREFIX + main in record:  # masked devices send it as a sum
        return {key: value for key, value in record.items() if key.startswith(PREFIX)}
    members = plan.strategy.members
    told = {c: members[c].baseline for c in clients_that_told(record) if c < len(members)}
    untold = [client for client, sums in told.items() if sums is None]
    if not told or any(members[client].train or not plan.data for client in untold):
        return {PREFIX + main: None if record.get(main) is None else task.chance}
    parts = {client: sums for client, sums in told.items() if sums}
    parts |= _with_all_training_data(plan, task, untold) if untold else {}
    # An answer without details may stand beside others with them.
    schema = task.shared(task.schema(is_detailed=True))
    schema = {name: schema[name] for name in schema if all(name in s for s in parts.values())}
    pooled = headline(task, total_of(schema, list(parts.values())), PREFIX)
    each = [
        task.own_metrics(parts[c])[main] if c in parts else math.nan for c in range(len(members))
    ]
    return {key: _or_none(score) for key, score in pooled.items()} | {
        f"client_{PREFIX}{main}": list(map(_or_none, each))
    }


def _with_all_training_data(plan: Plan, task: Task, clients: list[int]) -> dict[int, Sums]:
    """Score sites that only test, by the best constant for all that the federation trains on."""
    assert plan.data
    data, partition, newcomers = plan.data, plan.partition, newcomers_of(plan.settings)
    trained = [rows for client, rows in enumerate(partition.train) if client not in newcomers]
    targets = [data.train.labels[np.concatenate(trained)]]
    targets += [data.test.labels[partition.test[client]] for client in clients]
    encoding = plan.model.encoding
    train, *tests = (torch.tensor(encoding.scale_targets(t) if encoding else t) for t in targets)
    return {c: task.baseline(train, test) for c, test in zip(clients, tests, strict=True)}


def _or_none(score: float) -> float | None:
    return None if math.isnan(score) else score
