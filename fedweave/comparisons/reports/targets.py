"""Sets the score that the runs of a table race to, and finds where each reaches it.

A target that is taken from the runs is set and reached on validation data. So test data chooses
nothing, and the baseline reaches it in every seed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from fedweave.comparisons.reports.entries import Entry
from fedweave.comparisons.reports.metrics import Metric
from fedweave.store.run_folder import RoundRecord

STEP = 0.05  # of the default target, where a higher score is better
ROUNDING = 1e-9
CHANCE = {"auroc": 0.5}


@dataclass(frozen=True)
class Target:
    levels: Mapping[int, float]  # by seed
    metric: Metric
    source: Literal["number", "baseline", "default"]

    def __str__(self) -> str:
        mean = fmean(self.levels.values())
        if self.source == "baseline":
            return self.metric.value(mean)
        return f"{self.metric.scale * mean:g}" + "%" * self.metric.is_share

    @property
    def is_asked(self) -> bool:
        return self.source != "default"

    @property
    def key(self) -> str:
        """The score that has to reach the level."""
        return self.metric.key if self.source == "number" else self.metric.validation

    def reached(self, run: Entry) -> RoundRecord:
        """Return the first evaluated round that reaches the target, or an empty record."""
        if not run.has_result or run.seed not in self.levels:
            return {}
        sign, level = self.metric.sign, self.levels[run.seed]
        scored = (each for each in run.evaluations if each.get(self.key) is not None)
        return next((r for r in scored if sign * (r[self.key] - level) >= -ROUNDING * level), {})


def make_target(
    asked: float | Literal["baseline"] | None,
    metric: Metric,
    baseline: Mapping[int, Entry],
    seeds: set[int],
) -> Target | None:
    """Work out the key `target`. By default it is a round number, unless chance would reach it."""
    if isinstance(asked, int | float):
        return Target(dict.fromkeys(seeds, asked), metric, "number")
    levels = {seed: level for seed, run in baseline.items() if (level := _validated(run, metric))}
    if not levels:
        return None
    if asked:
        return Target(levels, metric, "baseline")
    run = next(iter(baseline.values()))
    if metric.sign > 0:
        level = round(math.floor(min(levels.values()) / STEP + ROUNDING) * STEP, 2)
        is_earned = level > CHANCE.get(metric.key, 1 / len(run.folder.read_holdings()[0]))
    else:  # an error, rounded up to two digits
        step = 10 ** (math.floor(math.log10(worst := max(levels.values()))) - 1)
        level = float(f"{math.ceil(worst / step - ROUNDING) * step:.2g}")
        is_earned = level < (run.metrics.get(f"baseline_{metric.key}") or math.inf)
    return Target(dict.fromkeys(seeds, level), metric, "default") if is_earned else None


def _validated(run: Entry, metric: Metric) -> float | None:
    """Return the validation score of the reported round, if there is one."""
    scores = [each[metric.validation] for each in run.evaluations if each.get(metric.validation)]
    if not (scores and (reported := run.metrics.get(metric.validation))):
        return None
    # Folds select different rounds, so their pooled score may be one that no single round has.
    best = max(metric.sign * score for score in scores)
    return float(metric.sign * min(metric.sign * reported, best))
