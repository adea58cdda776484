"""Refuses a key of a report that names what its runs do not have."""

from collections.abc import Collection
from difflib import get_close_matches

from fedweave.comparisons.reports.entries import Entry
from fedweave.comparisons.reports.metrics import (
    OTHERS,
    OVER_CLIENTS,
    SCORE,
    SCORES,
    metric_named,
    scores_of,
)
from fedweave.comparisons.reports.names import strategy_of
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.variants import numeric_axes
from fedweave.core.metrics import TASKS, TaskMetrics, metric_of
from fedweave.core.settings.values import suggest
from fedweave.errors import UsageError

NEARLY_ALIKE = 0.8


def check_before_runs(
    asked: Display, target: object, entries: list[Entry], task: TaskMetrics | None
) -> None:
    """Refuse what is wrong whatever the runs log. Devices have no `task` before they run."""
    rows = dict.fromkeys(name for e in entries for name in (e.strategy, strategy_of(e.strategy)))
    if unknown := [name for name in asked.names or () if name not in rows]:
        raise UsageError(f"names has {unknown[0]}, which is not among {', '.join(rows)}.")
    if asked.better and not asked.metric:
        raise UsageError(f"better={asked.better} needs metric=NAME, the number that it is of.")
    if task:
        if isinstance(target, float) and target > 1 and task.main.unit != "target":
            raise UsageError(
                f"target={target:g} is refused: {task.main.label} is at most 1. Write 80% as 0.8."
            )
        for key, name in _numbers(asked):
            if name in SCORES and name not in task.names:
                raise UsageError(
                    f"{key} names {name}, but task={task.task} has {', '.join(task.names)}."
                )
    task = task or TASKS["classes"]
    if asked.metric and not metric_named(asked.metric, task, asked.better).sign:
        known = [*scores_of(task), *OVER_CLIENTS, *(key for key in OTHERS if OTHERS[key].sign)]
        hint = "" if metric_of(asked.metric) else suggest(asked.metric, known)
        raise UsageError(
            f"metric={asked.metric} is refused: it is not known which way is better.{hint} "
            "For a number that your runs log, add better=higher or better=lower. "
            f"These need neither: {', '.join(known)}."
        )


def check_spelling(asked: Display, entries: list[Entry]) -> None:
    """Refuse a name that is nearly that of a usual number, as no built-in strategy's figure is.

    Any other name may be of a strategy's own figure, which only its runs can show.
    """
    usual = [name for task in TASKS.values() for name in scores_of(task)]
    usual += [f"validation_{name}" for name in SCORES]
    usual += [*OTHERS, *OVER_CLIENTS, "rounds", *{axis for e in entries for axis in e.axes}]
    for key, name in (*_numbers(asked), *(("plots", x) for _, x in asked.plotted)):
        if SCORE.fullmatch(name.removesuffix("_margin")) or name.removeprefix("selected_") in usual:
            continue
        if meant := get_close_matches(name, usual, 1, NEARLY_ALIKE):
            raise UsageError(
                f"{key} names {name}, which no run will have. Did you mean {meant[0]}?"
            )


def check_logged(asked: Display, scenarios: list[Scenario]) -> None:
    """Refuse the name of a number that no run has, and list those that there are."""
    rows = [row for scenario in scenarios for row in scenario.scored_rows]
    logged = sorted({key for row in rows for key in row.numbers})
    axes = numeric_axes([row.entries[0].axes for row in rows])
    for key, name in _numbers(asked):
        _check_among(key, name, logged)
    for _, x in asked.plotted:
        _check_among("plots", x, [*axes, *logged])


def _check_among(key: str, name: str, known: Collection[str]) -> None:
    if known and name not in known:
        raise UsageError(
            f"{key} names {name}, which no run has.{suggest(name, known)} "
            f"They have: {', '.join(known)}."
        )


def _numbers(asked: Display) -> list[tuple[str, str]]:
    """List each name that must be that of a logged number, after the key that gives it."""
    named = [("metric", asked.metric), *(("columns", name) for name in asked.columns or ())]
    named += [("plots", y) for y, _ in asked.plotted]
    return [(key, name) for key, name in named if name]
