"""Sets the accuracy that the runs of a table race to, and finds where each reaches it.

A target that is taken from the runs is set and reached on validation data. So test data chooses
nothing, and the baseline reaches it in every seed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from fedweave.comparisons.reports.entries import Entry
from fedweave.store.run_folder import RoundRecord

STEP = 0.05  # of the default target
ROUNDING = 1e-9
VALIDATION = "validation_accuracy"


@dataclass(frozen=True)
class Target:
    levels: Mapping[int, float]  # by seed
    key: str = VALIDATION  # the accuracy that has to reach them
    is_baselines: bool = False

    def __str__(self) -> str:
        mean = 100 * fmean(self.levels.values())
        return f"{mean:.1f}%" if self.is_baselines else f"{mean:g}%"

    def reached(self, run: Entry) -> RoundRecord:
        """Return the first evaluated round that reaches the target, or an empty record."""
        if not run.has_result or run.seed not in self.levels:
            return {}
        level = self.levels[run.seed] - ROUNDING
        return next((each for each in run.evaluations if (each.get(self.key) or 0) >= level), {})


def make_target(
    asked: float | Literal["baseline"] | None, baseline: Mapping[int, Entry], seeds: set[int]
) -> Target | None:
    """Work out the key `target`. By default it is a round number, unless chance would reach it."""
    if isinstance(asked, int | float):
        return Target(dict.fromkeys(seeds, asked), "accuracy")
    levels = {seed: level for seed, run in baseline.items() if (level := _validated(run))}
    if not levels:
        return None
    if asked:
        return Target(levels, is_baselines=True)
    level = round(math.floor(min(levels.values()) / STEP + ROUNDING) * STEP, 2)
    classes = next(iter(baseline.values())).folder.read_holdings()[0]
    return Target(dict.fromkeys(seeds, level)) if level * len(classes) > 1 else None


def _validated(run: Entry) -> float:
    """Return the validation accuracy of the reported round, or 0 if there is none."""
    # Folds select different rounds, so their pooled score may be one that no single round has.
    highest = max((each.get(VALIDATION) or 0 for each in run.evaluations), default=0)
    return float(min(run.metrics.get(VALIDATION) or 0, highest))
