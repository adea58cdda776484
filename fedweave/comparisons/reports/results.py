"""Groups the runs of a report into scenarios, with a row for each strategy."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from fedweave.comparisons.reports.arrangement import Setting, arrange
from fedweave.comparisons.reports.entries import Entry, Manifest
from fedweave.comparisons.reports.findings import NOTHING
from fedweave.comparisons.reports.luck import variance_of
from fedweave.comparisons.reports.metrics import REAL, SIMULATED, Metric, metric_named
from fedweave.comparisons.reports.names import settings_name
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.rows import Columns, Row
from fedweave.comparisons.reports.statistics import (
    Difference,
    Estimate,
    difference_with_luck,
    holm,
    paired_difference,
    summarize,
)
from fedweave.comparisons.reports.targets import Target, make_target
from fedweave.comparisons.reports.tuning import (
    candidate_scores,
    chosen_entries,
    judge_for,
    mean_scores,
    task_of,
    validation_score,
)
from fedweave.comparisons.reports.variants import COMMUNICATION, is_among
from fedweave.core.intervals import CONFIDENCE, effective_size
from fedweave.core.metrics import TaskMetrics
from fedweave.datasets.inputs import noun_of
from fedweave.store.run_folder import RoundRecord

ALONE = "local"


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
    task: TaskMetrics
    display: Display
    tuned_by: Metric
    trials: list[Entry] = field(default_factory=list)

    def named(self, key: str) -> Metric:
        better = self.display.better if key == self.display.metric else None
        metric = metric_named(key, self.task, better)
        scores = (abs(row.mean(key)) for row in self.rows if row.by_seed(key))
        return metric.written_like(min(scores, default=0)) if metric.is_tested else metric

    @cached_property
    def main(self) -> Metric:
        return self.named(self.task.main.name)

    @cached_property
    def metric(self) -> Metric:
        """The number that ranks the rows."""
        return self.named(self.display.metric or self.main.key)

    @property
    def judge(self) -> Metric:
        """The score by which validation picks a row."""
        return self.metric if self.metric.validation else self.main

    @property
    def has_classes(self) -> bool:
        return self.task.task == "classes"

    @property
    def noun(self) -> str:
        return next((noun_of(row.first.settings.dataset) for row in self.scored_rows), "examples")

    @property
    def name(self) -> str:
        """The setting as a paper writes it, where `title` has it as it is typed."""
        return settings_name(self.axes)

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
        """The rows that could be deployed, and that have the score that picks one."""
        return [row for row in self.rows if row.is_federated and row.by_seed(self.judge.key)]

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
        """The rank by the metric, from 1, of each row that could be deployed."""
        key, sign = self.metric.key, self.metric.sign
        rows = (row for row in self.rows if row.is_federated and row.by_seed(key))
        means = {row.strategy: sign * row.mean(key) for row in rows}
        return {name: 1 + sum(other > means[name] for other in means.values()) for name in means}

    @cached_property
    def leaders(self) -> list[Row]:
        """The best row, and then all that are within noise of it, or equal to it in print."""
        metric, ranked = self.metric, [row for row in self.rows if row.strategy in self.ranks]
        if not ranked:
            return []
        best, *others = sorted(ranked, key=lambda row: self.ranks[row.strategy])

        def is_behind(row: Row) -> bool:
            gap = self.difference(row, best, metric)
            shown = {metric.value(each.mean(metric.key)) for each in (best, row)}
            return bool(gap and gap.excludes_zero) and len(shown) > 1

        return [best, *(row for row in others if not is_behind(row))]

    @cached_property
    def numbers(self) -> set[str]:
        return {key for row in self.rows for key in row.numbers}

    def summarized(self, row: Row, key: str) -> Estimate | None:
        return summarize(list(row.by_seed(key).values()), self.display.spread)

    def trivial(self, metric: Metric) -> Estimate | None:
        """Return the trivial baseline's score, on the test examples that all rows share."""
        found = (self.summarized(row, f"baseline_{metric.key}") for row in self.rows)
        return next(filter(None, found), None)

    def column(self, key: str, spread: bool = True) -> Columns:
        metric = self.named(key)

        def cell(row: Row) -> str:
            found = self.summarized(row, key)
            return metric.show(found if spread or not found else replace(found, margin=None))

        return {metric.heading: cell}

    def against_baseline(self, metric: Metric) -> Columns:
        """Make the column of paired differences, if there is anything to compare."""
        if not self.baseline or len(self.rows) == 1:
            return {}
        contrasts = self.contrasts(metric)

        def cell(row: Row) -> str:
            contrast = contrasts.get(row.strategy)
            return metric.gap(contrast.difference) + contrast.mark if contrast else NOTHING

        return {f"vs {self.baseline.name}": cell}

    @cached_property
    def site_names(self) -> tuple[str, ...]:
        """The clients' names if each is the same site in every run, and else none."""
        runs = [run for row in self.rows for run in row.runs.values()]
        named = {run.site_names for run in runs}
        return named.pop() if len(named) == 1 else ()

    def difference(self, row: Row, other: Row, metric: Metric) -> Difference | None:
        """Compare two rows. With fixed sites or folds, the interval covers the test set's luck."""
        ours, theirs = row.by_seed(metric.key), other.by_seed(metric.key)
        if ours and metric.pools and (self.site_names or self.folds):
            sizes = [size for client in row.first.scored_subject_sizes for size in client]
            if luck := variance_of(metric.pools, effective_size(sizes), row.first.label_shares):
                return difference_with_luck(ours, theirs, luck)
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
        """Return the share of clients whose score is strictly better than theirs under `local`."""
        if not self.alone or run.strategy == ALONE or not run.has_result:
            return None
        rivals = self.alone.runs.values() if run.fold is None else self.alone.entries
        alone = next((e for e in rivals if (e.seed, e.fold) == (run.seed, run.fold)), None)
        if alone is None or not alone.has_result:
            return None
        pairs = zip(run.by_client, alone.by_client, strict=True)
        wins = [self.task.main.gain(a, b) > 0 for a, b in pairs if a is not None and b is not None]
        return sum(wins) / len(wins) if wins else None

    def at_target(self, run: Entry) -> RoundRecord:
        """Return the first evaluated round that reaches the target, or an empty record."""
        return self.target.reached(run) if self.target else {}

    def _best_by_validation(self, rows: list[Row]) -> Row | None:
        """Pick the best row over the seeds that all have, since some partitions are easier."""
        common = self.seeds.intersection(*(row.runs for row in rows)) or self.seeds
        scores = (
            (validation_score([row.runs[s] for s in row.runs if s in common], self.judge), row)
            for row in rows
        )
        known = [(self.judge.sign * score, row) for score, row in scores if score is not None]
        return max(known, key=lambda pair: pair[0])[1] if known else None


def make_scenarios(manifest: Manifest) -> list[Scenario]:
    layout, scores = arrange(manifest), candidate_scores(manifest)
    tables: dict[Setting, dict[str, list[Entry]]] = defaultdict(dict)
    for entry in chosen_entries(manifest):
        shown = layout.in_its_row(entry).at(manifest.display.round)
        tables[layout.setting(entry)].setdefault(shown.row, []).append(shown)
    scenarios = []
    for axes, by_name in tables.items():
        rows, task = [], task_of(run for runs in by_name.values() for run in runs)
        for name, runs in by_name.items():
            tried = mean_scores([*{run.fold: scores[run.contest] for run in runs}.values()])
            rows.append(Row(name, runs, tried, manifest.display.names))
        reference = next((row for row in rows if row.strategy == layout.baseline), None)
        setter = reference or (None if manifest.target else rows[0])
        seeds = {seed for row in rows for seed in row.seeds}
        main, tuned_by = judge_for(None, task), judge_for(manifest.tuned_by, task)
        target = make_target(manifest.target, main, setter.runs if setter else {}, seeds)
        trials = [trial for trial in manifest.trials if layout.setting(trial) == axes]
        scenarios.append(
            Scenario(dict(axes), rows, reference, target, task, manifest.display, tuned_by, trials)
        )
    return scenarios
