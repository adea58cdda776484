"""Pools the folds of a cross-validation into one result, in which each example was tested once.

The folds train on much the same examples, so they are never counted as repetitions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from statistics import fmean
from typing import Any

from fedweave.comparisons.reports.entries import ACCURACIES, TOTALS, Entry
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
        """Each client's test images in all folds, and its other images in an average fold."""

        def pool(split: str) -> list[int]:
            clients = zip(*(part.client_images[split] for part in self.parts), strict=True)
            return [sum(each) if split == "test" else round(fmean(each)) for each in clients]

        return {split: pool(split) for split in self.parts[0].client_images}

    @cached_property
    def subject_sizes(self) -> list[list[int]]:
        clients = zip(*(part.subject_sizes for part in self.parts), strict=True)
        return [[size for sizes in folds for size in sizes] for folds in clients]

    @cached_property
    def evaluations(self) -> list[RoundRecord]:
        """The rounds that every fold evaluated."""
        by_round = [{each["round"]: each for each in part.evaluations} for part in self.parts]
        return [
            {"round": number}
            | self._pool([each[number] for each in by_round], *ACCURACIES, *TOTALS)
            for number in sorted(set(by_round[0]).intersection(*by_round))
        ]

    @cached_property
    def by_client(self) -> list[float | None]:
        def pool(client: int) -> float | None:
            shares = [part.by_client[client] for part in self.parts]
            images = [part.client_images["test"][client] for part in self.parts]
            scored = [(s, n) for s, n in zip(shares, images, strict=True) if s is not None]
            # By the counts, so that two runs with as many right answers tie exactly.
            right = sum(round(share * count) for share, count in scored)
            return right / sum(count for _, count in scored) if scored else None

        return list(map(pool, range(len(self.parts[0].by_client))))

    @cached_property
    def metrics(self) -> dict[str, Any]:
        of_parts = [part.metrics for part in self.parts]
        numbers = (k for k in of_parts[0] if all(type(m.get(k)) in (int, float) for m in of_parts))
        return self._pool(of_parts, *numbers) | self._spread_over_clients()

    def _pool(self, records: list[dict[str, Any]], *keys: str) -> dict[str, float]:
        """Average the folds' values, weighted by the images that each was tested on."""
        weights = [sum(map(sum, part.scored_subject_sizes)) for part in self.parts]
        known = (key for key in keys if all(each.get(key) is not None for each in records))
        return {key: fmean([each[key] for each in records], weights) for key in known}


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
