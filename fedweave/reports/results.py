"""The results of a report: a section for each setting, with a row for each strategy."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from fedweave.errors import UsageError
from fedweave.reports.entries import Entry, Manifest
from fedweave.reports.statistics import Estimate, estimate, paired_difference
from fedweave.reports.tuning import chosen_entries, validation_scores
from fedweave.run_folder import RoundRecord

ALONE = "local"
TARGET_STEP = 0.05


@dataclass(frozen=True)
class Row:
    strategy: str
    entries: list[Entry]  # of the chosen candidate, failed ones included
    candidates: dict[str, float | None]  # with their validation accuracy

    @property
    def runs(self) -> dict[int, Entry]:
        """By seed, those that have a result."""
        return {entry.seed: entry for entry in self.entries if entry.has_result}

    @property
    def first(self) -> Entry:
        return next(iter(self.runs.values()))

    @property
    def scored(self) -> str:
        return str(self.first.summary["scored"]) if self.runs else ""

    @property
    def label(self) -> str:
        return f"{self.strategy} ({self.scored})"

    def by_seed(self, metric: str = "accuracy") -> dict[int, float]:
        found = {seed: run.metrics.get(metric) for seed, run in self.runs.items()}
        return {seed: value for seed, value in found.items() if value is not None}

    def estimate(self, metric: str) -> Estimate | None:
        return estimate(list(self.by_seed(metric).values()))


@dataclass(frozen=True)
class Section:
    axes: dict[str, str]
    rows: list[Row]
    baseline: Row | None
    target: float | None

    @property
    def title(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.axes.items())

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.entries]

    @property
    def scored_rows(self) -> list[Row]:
        return [row for row in self.rows if row.runs]

    @property
    def alone(self) -> Row | None:
        return next((row for row in self.rows if row.strategy == ALONE), None)

    def difference(self, row: Row, metric: str) -> Estimate | None:
        if self.baseline is None or row is self.baseline:
            return None
        return paired_difference(row.by_seed(metric), self.baseline.by_seed(metric))

    def better_than_alone(self, run: Entry) -> float | None:
        """The share of clients whose accuracy is strictly above theirs under `local`."""
        alone = self.alone.runs.get(run.seed) if self.alone else None
        if alone is None or alone is run or not run.has_result:
            return None
        ours, theirs = (each.evaluations[-1]["client_accuracy"] for each in (run, alone))
        return fmean(a > b for a, b in zip(ours, theirs, strict=True) if None not in (a, b))

    def at_target(self, run: Entry) -> RoundRecord:
        """The first evaluated round that reaches the target, or an empty record."""
        if self.target is None or not run.has_result:
            return {}
        return next((each for each in run.evaluations if each["accuracy"] >= self.target), {})


def make_sections(manifest: Manifest) -> list[Section]:
    strategies = list(dict.fromkeys(entry.strategy for entry in manifest.entries))
    if manifest.baseline not in (None, *strategies):
        raise UsageError(f"baseline={manifest.baseline} is not among {', '.join(strategies)}.")
    baseline = manifest.baseline or strategies[0]
    tables: dict[tuple[tuple[str, str], ...], dict[str, list[Entry]]] = defaultdict(dict)
    for entry in manifest.entries:
        tables[tuple(entry.axes.items())].setdefault(entry.strategy, []).append(entry)
    sections = []
    for axes, by_strategy in tables.items():
        rows = [
            Row(name, chosen_entries(all_), validation_scores(all_))
            for name, all_ in by_strategy.items()
        ]
        reference = next((row for row in rows if row.strategy == baseline), None)
        target = manifest.target or _default_target(reference or rows[0])
        sections.append(Section(dict(axes), rows, reference, target))
    return sections


def _default_target(baseline: Row) -> float | None:
    reached = baseline.estimate("validation_accuracy")
    steps = math.floor(reached.mean / TARGET_STEP + 1e-9) if reached else 0
    return round(steps * TARGET_STEP, 2) or None
