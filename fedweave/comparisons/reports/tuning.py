"""Chooses among a strategy's candidate values, on validation data and nothing else."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from fedweave.comparisons.reports.entries import Entry, Manifest
from fedweave.comparisons.reports.metrics import Metric, metric_named
from fedweave.core.metrics import TASKS, TaskMetrics

Scores = dict[str, float | None]
"""The validation score of each candidate."""


def task_of(entries: Iterable[Entry]) -> TaskMetrics:
    return next((entry.task for entry in entries if entry.finished), TASKS["classes"])


def judge_for(key: str | None, task: TaskMetrics) -> Metric:
    """Return the score that chooses: `key` if validation data has it, or else the main one."""
    metric = metric_named(key or task.main.name, task)
    return metric if metric.validation else metric_named(task.main.name, task)


def validation_score(entries: list[Entry], metric: Metric) -> float | None:
    """Average over the seeds. There is no score if a run failed, or left a client unscored."""
    are_whole = all(each.finished and not each.summary.get("unscored_clients") for each in entries)
    scores = [each.metrics.get(metric.validation) for each in entries] if are_whole else []
    return fmean(score or 0 for score in scores) if scores and None not in scores else None


def candidate_scores(manifest: Manifest) -> dict[object, Scores]:
    """Score each contest's candidates, from its trials if it has any, and else from its runs."""
    entries, trials = (
        _by_contest(entry.at(manifest.tuned_at) for entry in each)
        for each in (manifest.entries, manifest.trials)
    )
    return {
        contest: {
            name: validation_score(runs, judge_for(manifest.tuned_by, task_of(runs)))
            for name, runs in candidates.items()
        }
        for contest, candidates in (entries | trials).items()
    }


def chosen_entries(manifest: Manifest) -> list[Entry]:
    """Keep the runs of each contest's best candidate. A tie goes to the first."""
    tried = _by_contest([*manifest.entries, *manifest.trials])

    def best(contest: object, scores: Scores) -> str:
        task = task_of(run for runs in tried[contest].values() for run in runs)
        sign = judge_for(manifest.tuned_by, task).sign
        merit = {name: -math.inf if s is None else sign * s for name, s in scores.items()}
        return max(merit, key=merit.__getitem__)

    choices = {key: best(key, scores) for key, scores in candidate_scores(manifest).items()}
    return [entry for entry in manifest.entries if entry.candidate == choices[entry.contest]]


def _by_contest(entries: Iterable[Entry]) -> dict[object, dict[str, list[Entry]]]:
    contests: dict[object, dict[str, list[Entry]]] = defaultdict(dict)
    for entry in entries:
        contests[entry.contest].setdefault(entry.candidate, []).append(entry)
    return dict(contests)


def mean_scores(of_folds: list[Scores]) -> Scores:
    """Average each candidate's score over the folds. It has none unless it has one in each."""
    known = {
        name: [s for each in of_folds if (s := each.get(name)) is not None] for name in of_folds[0]
    }
    return {name: fmean(s) if len(s) == len(of_folds) else None for name, s in known.items()}
