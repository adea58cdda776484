"""Groups the runs of a report into scenarios, with a row for each strategy."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from fedweave.comparisons.reports.arrangement import Setting, arrange
from fedweave.comparisons.reports.entries import REAL, SIMULATED, Entry, Manifest
from fedweave.comparisons.reports.folds import results_by_seed
from fedweave.comparisons.reports.metrics import ACCURACY, METRICS, Metric
from fedweave.comparisons.reports.statistics import (
    Difference,
    Estimate,
    difference_of_shares,
    estimate,
    holm,
    paired_difference,
)
from fedweave.comparisons.reports.targets import Target, make_target
from fedweave.comparisons.reports.tuning import (
    candidate_scores,
    chosen_entries,
    mean_scores,
    validation_score,
)
from fedweave.comparisons.reports.variants import (
    COMMUNICATION,
    is_among,
)
from fedweave.core.intervals import CONFIDENCE, effective_size
from fedweave.store.run_folder import RoundRecord

ALONE = "local"


@dataclass(frozen=True)
class Row:
    strategy: str  # with its variant
    entries: list[Entry]  # of the chosen candidate, failed ones included
    candidates: dict[str, float | None]  # with their score on validation data

    @cached_property
    def runs(self) -> dict[int, Entry]:
        """The runs that have a result, by seed. A seed's folds are pooled into one."""
        return results_by_seed(self.entries)

    @property
    def seeds(self) -> set[int]:
        return {entry.seed for entry in self.entries}

    @property
    def status(self) -> str:
        """The status of the first run that has not finished, if there is one."""
        return str(min(self.entries, key=lambda entry: entry.finished).summary["status"])

    @property
    def chosen(self) -> list[str]:
        """The candidate that was chosen, or that of each fold."""
        return list({entry.fold: entry.candidate for entry in self.entries}.values())

    @property
    def first(self) -> Entry:
        return next(iter(self.runs.values()))

    @property
    def is_federated(self) -> bool:
        return all(entry.is_federated for entry in self.entries)

    @property
    def scored(self) -> str:
        return str(self.first.summary["scored"]) if self.runs else ""

    @property
    def epsilon(self) -> float | None:
        """The largest ε that one of its runs has spent, if they are private."""
        spent = (entry.metrics.get("epsilon") for entry in self.entries)
        return max((each for each in spent if each is not None), default=None)

    @property
    def label(self) -> str:
        return f"{self.strategy} ({self.scored if self.is_federated else 'not federated'})"

    def by_seed(self, metric: str = "accuracy") -> dict[int, float]:
        found = {seed: run.metrics.get(metric) for seed, run in self.runs.items()}
        return {seed: value for seed, value in found.items() if value is not None}

    def of_client(self, client: int) -> dict[int, float]:
        """Return one client's test accuracy, by seed."""
        found = {s: run.by_client[client] for s, run in self.runs.items()}
        return {seed: share for seed, share in found.items() if share is not None}

    def estimate(self, metric: str) -> Estimate | None:
        return estimate(list(self.by_seed(metric).values()))


Columns = dict[str, Callable[[Row], str]]
"""How to fill a row's cell, by the column's heading."""


class Contrast(NamedTuple):
    """A row's difference from the baseline."""

    difference: Difference
    p_holm: float | None  # corrected for the number of rows that are held against the baseline

    @property
    def mark(self) -> str:
        return "*" if self.p_holm is not None and self.p_holm < 1 - CONFIDENCE else ""


@dataclass(frozen=True)
class Scenario:
    """One combination of the axes, under which the strategies are compared."""

    axes: dict[str, str]
    rows: list[Row]
    baseline: Row | None
    target: Target | None
    metric: Metric = ACCURACY  # which ranks the rows
    tuned_by: Metric = ACCURACY
    trials: list[Entry] = field(default_factory=list)

    @property
    def title(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.axes.items())

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.entries]

    @property
    def seeds(self) -> set[int]:
        return {entry.seed for entry in self.entries}

    @property
    def folds(self) -> list[int]:
        return sorted({entry.fold for entry in self.entries if entry.fold is not None})

    def of_fold(self, fold: int) -> "Scenario":
        """Return the scenario as one fold alone shows it."""
        rows = [
            replace(row, entries=[replace(e, fold=None) for e in row.entries if e.fold == fold])
            for row in self.rows
        ]
        return replace(self, rows=[row for row in rows if row.entries], baseline=None)

    @property
    def round_words(self) -> str:
        """Say which round the metrics are of."""
        ran = [entry for entry in self.entries if entry.has_result]
        selected = [entry.is_at_selected_round for entry in ran]
        if not any(selected):
            return "the last round"
        return "the round that validation selected" + (
            "" if all(selected) else ", or else the last"
        )

    @property
    def scored_rows(self) -> list[Row]:
        return [row for row in self.rows if row.runs]

    @property
    def contenders(self) -> list[Row]:
        """The rows that could be deployed, and that have the metric."""
        return [row for row in self.rows if row.is_federated and row.by_seed(self.metric.key)]

    @property
    def alone(self) -> Row | None:
        return next((row for row in self.rows if row.entries[0].strategy == ALONE), None)

    @cached_property
    def clock(self) -> str | None:
        """The key of the time that the runs have, if they have any."""
        keys = (key for key in (SIMULATED, REAL) if any(row.by_seed(key) for row in self.rows))
        return next(keys, None)

    @cached_property
    def varies_communication(self) -> bool:
        """Whether the rows differ in how their updates travel."""
        used = (row.first.settings.deciding() for row in self.scored_rows)
        return len({str([(k, v[k]) for k in v if is_among(k, COMMUNICATION)]) for v in used}) > 1

    @cached_property
    def picked(self) -> Row | None:
        return self._best_by_validation(self.contenders)

    @cached_property
    def federated(self) -> Row | None:
        """The row that is held against training alone. Without validation data, the first."""
        rows = [row for row in self.contenders if row.entries[0].strategy != ALONE]
        return self._best_by_validation(rows) or next(iter(rows), None)

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Each contender's rank by the metric on test data, from 1."""
        key, sign = self.metric.key, self.metric.sign
        means = {row.strategy: sign * fmean(row.by_seed(key).values()) for row in self.contenders}
        return {name: 1 + sum(other > means[name] for other in means.values()) for name in means}

    @cached_property
    def site_names(self) -> tuple[str, ...]:
        """The clients' names if each is the same site in every run, and else none."""
        runs = [run for row in self.rows for run in row.runs.values()]
        named = {run.site_names for run in runs}
        return named.pop() if len(named) == 1 else ()

    def difference(self, row: Row, other: Row, metric: Metric) -> Difference | None:
        """Compare two rows. With fixed sites or folds, the interval covers the test set's luck."""
        ours, theirs = row.by_seed(metric.key), other.by_seed(metric.key)
        if ours and metric.is_hit_rate and (self.site_names or self.folds):
            sizes = [size for client in row.first.scored_subject_sizes for size in client]
            return difference_of_shares(ours, theirs, effective_size(sizes))
        return paired_difference(ours, theirs)

    def contrasts(self, metric: Metric) -> dict[str, Contrast]:
        """Compare each other strategy with the baseline."""
        if (baseline := self.baseline) is None:
            return {}
        found = {
            row.strategy: difference
            for row in self.rows
            if row is not baseline and (difference := self.difference(row, baseline, metric))
        }
        p = {name: each.p for name, each in found.items() if each.p is not None}
        corrected = dict(zip(p, holm(list(p.values())), strict=True))
        return {name: Contrast(each, corrected.get(name)) for name, each in found.items()}

    def better_than_alone(self, run: Entry) -> float | None:
        """Return the share of clients whose accuracy is strictly above theirs under `local`."""
        if not self.alone or run.strategy == ALONE or not run.has_result:
            return None
        rivals = self.alone.runs.values() if run.fold is None else self.alone.entries
        alone = next((e for e in rivals if (e.seed, e.fold) == (run.seed, run.fold)), None)
        if alone is None or not alone.has_result:
            return None
        pairs = zip(run.by_client, alone.by_client, strict=True)
        return fmean(a > b for a, b in pairs if a is not None and b is not None)

    def at_target(self, run: Entry) -> RoundRecord:
        """Return the first evaluated round that reaches the target, or an empty record."""
        return self.target.reached(run) if self.target else {}

    def _best_by_validation(self, rows: list[Row]) -> Row | None:
        """Pick the best row over the seeds that all have, since some partitions are easier."""
        common = self.seeds.intersection(*(row.runs for row in rows)) or self.seeds
        scores = (
            (validation_score([row.runs[s] for s in row.runs if s in common], self.metric), row)
            for row in rows
        )
        known = [(self.metric.sign * score, row) for score, row in scores if score is not None]
        return max(known, key=lambda pair: pair[0])[1] if known else None


def make_scenarios(manifest: Manifest) -> list[Scenario]:
    layout, scores = arrange(manifest), candidate_scores(manifest)
    tables: dict[Setting, dict[str, list[Entry]]] = defaultdict(dict)
    for entry in chosen_entries(manifest):
        shown = layout.in_its_row(entry).at(manifest.display.round)
        tables[layout.setting(entry)].setdefault(shown.row, []).append(shown)
    metrics = METRICS[manifest.display.metric or "accuracy"], METRICS[manifest.tuned_by]
    scenarios = []
    for axes, by_name in tables.items():
        rows = [
            Row(name, runs, mean_scores([*{r.fold: scores[r.contest] for r in runs}.values()]))
            for name, runs in by_name.items()
        ]
        reference = next((row for row in rows if row.strategy == layout.baseline), None)
        setter = reference or (None if manifest.target else rows[0])
        seeds = {seed for row in rows for seed in row.seeds}
        target = make_target(manifest.target, setter.runs if setter else {}, seeds)
        trials = [trial for trial in manifest.trials if layout.setting(trial) == axes]
        scenarios.append(Scenario(dict(axes), rows, reference, target, *metrics, trials))
    return scenarios
