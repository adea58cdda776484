"""Pools the folds of a cross-validation into one result, in which each example was tested once.

The folds train on much the same examples, so they are never counted as repetitions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from statistics import fmean
from typing import Any

from fedweave.comparisons.reports.entries import Entry, is_number
from fedweave.core.metrics import METRICS, metric_of
from fedweave.store.run_folder import RoundRecord


@dataclass(frozen=True)
class PooledFolds(Entry):
    """Stands for the folds of one seed. Its folder and its settings are the first fold's."""

    parts: Sequence[Entry] = ()

    @cached_property
    def summary(self) -> dict[str, Any]:
        unscored = {c for part in self.parts for c in part.summary.get("unscored_clients", ())}
        return self.parts[0].summary | {"unscored_clients": sorted(unscored)}

    @property
    def client_images(self) -> dict[str, list[int]]:
        """Each client's test examples in all folds, and its other examples in an average fold."""

        def pool(split: str) -> list[int]:
            clients = zip(*(part.client_images[split] for part in self.parts), strict=True)
            return [sum(each) if split == "test" else round(fmean(each)) for each in clients]

        return {split: pool(split) for split in self.parts[0].client_images}

    @cached_property
    def subject_sizes(self) -> list[list[int]]:
        clients = zip(*(part.subject_sizes for part in self.parts), strict=True)
        return [[size for sizes in folds for size in sizes] for folds in clients]

    @cached_property
    def rounds(self) -> list[RoundRecord]:
        """The rounds that every fold played."""
        records = zip(*(part.rounds for part in self.parts), strict=False)
        return [self._pool(each) | {"round": each[0]["round"]} for each in records]

    @cached_property
    def by_client(self) -> list[float | None]:
        main = self.task.main.name

        def pool(client: int) -> float | None:
            parts = ((p.by_client[client], p.client_images["test"][client]) for p in self.parts)
            if not (scored := [(score, count) for score, count in parts if score is not None]):
                return None
            if main != "accuracy":
                return _pooled(main, *zip(*scored, strict=True))
            # By the counts, so that two runs with as many right answers tie exactly.
            right = sum(round(share * count) for share, count in scored)
            return right / sum(count for _, count in scored)

        return list(map(pool, range(len(self.parts[0].by_client))))

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return self._pool([p.metrics for p in self.parts]) | self._over_clients(self.by_client)

    @cached_property
    def _weights(self) -> list[int]:
        """The examples that each fold was tested on."""
        return [sum(map(sum, part.scored_subject_sizes)) for part in self.parts]

    def _pool(self, records: Sequence[dict[str, Any]]) -> dict[str, float]:
        known = (key for key in records[0] if all(is_number(each.get(key)) for each in records))
        return {key: _pooled(key, [each[key] for each in records], self._weights) for key in known}


def _pooled(key: str, values: Sequence[float], weights: Sequence[int]) -> float:
    """Average the folds' values. An RMSE is averaged as its square, as over all the examples."""
    if metric_of(key) is METRICS["rmse"]:
        return math.sqrt(fmean([value**2 for value in values], weights))
    return fmean(values, weights)


def results_by_seed(entries: Sequence[Entry]) -> dict[int, Entry]:
    """Return each seed's result. A seed has none unless all of its folds have."""
    results = {}
    for seed in dict.fromkeys(entry.seed for entry in entries):
        first, *_ = parts = [entry for entry in entries if entry.seed == seed]
        if all(part.has_result for part in parts):
            own: dict[str, Any] = {each.name: getattr(first, each.name) for each in fields(Entry)}
            own["fold"], is_fold = None, first.fold is not None
            results[seed] = PooledFolds(**own, parts=parts) if is_fold else first
    return results
