"""Tabulates the time and the bytes that each row takes, to the target and in all."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from fedweave.comparisons.reports.entries import TOTALS, Entry
from fedweave.comparisons.reports.findings import NOTHING
from fedweave.comparisons.reports.metrics import REAL, SIMULATED
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.rows import Columns, Row
from fedweave.comparisons.reports.statistics import Ratio, paired_ratio

MB = 1e6
TIMES = {SIMULATED: "Simulated s", REAL: "Real s"}
TRAINING = {"bytes_up": "MB up", "bytes_down": "MB down"}
WIRE = {"wire_up": "Wire MB up", "wire_down": "Wire MB down"}
TO_TARGET = {"round": "rounds_to_target"} | {key: f"{key}_to_target" for key in TOTALS}


class Spent(NamedTuple):
    """A row's mean cost up to the target. A seed that misses it counts with its whole run."""

    mean: float
    reached: int  # seeds
    seeds: int

    @property
    def is_exact(self) -> bool:
        """Whether every seed reached the target. If not, the mean is a lower bound."""
        return self.reached == self.seeds


def spent(scenario: Scenario, row: Row, key: str) -> Spent | None:
    runs = _racing(scenario, row)
    records = list(map(scenario.at_target, runs))
    costs = [(at or run.evaluations[-1]).get(key) for at, run in zip(records, runs, strict=True)]
    if not costs or None in costs:
        return None
    return Spent(fmean(cost or 0 for cost in costs), sum(map(bool, records)), len(runs))


def speedup(scenario: Scenario, row: Row) -> Ratio | None:
    """Say how many times as soon as the baseline a row reaches the target, if all seeds do."""
    if not ((baseline := scenario.baseline) and (clock := scenario.clock)) or row is baseline:
        return None
    theirs, ours = (
        {run.seed: scenario.at_target(run).get(clock) for run in _racing(scenario, each)}
        for each in (baseline, row)
    )
    pairs = [(theirs[seed] or 0, ours[seed] or 0) for seed in ours if seed in theirs]
    return paired_ratio(pairs) if pairs and all(map(all, pairs)) else None


def target_columns(scenario: Scenario) -> Columns:
    def rounds(row: Row) -> str:
        if not (found := spent(scenario, row, "round")):
            return NOTHING
        if not found.reached:
            return "not reached"
        some = "" if found.is_exact else f" ({found.reached} of {found.seeds})"
        return cost("round", 1, row) + some

    def cost(key: str, unit: float, row: Row) -> str:
        if not (found := spent(scenario, row, key)):
            return NOTHING
        return ("" if found.is_exact else "> ") + _number(found.mean / unit)

    if not scenario.target:
        return {}
    columns: Columns = {f"Rounds to {scenario.target}": rounds}
    if clock := scenario.clock:
        columns[TIMES[clock]] = partial(cost, clock, 1)
        if scenario.baseline and len(scenario.rows) > 1:
            columns["Times as soon"] = lambda row: str(speedup(scenario, row) or NOTHING)
    return columns | {heading: partial(cost, key, MB) for key, heading in TRAINING.items()}


def cost_columns(scenario: Scenario) -> Columns:
    """Make the columns to the target, or else those of the whole run."""
    columns = target_columns(scenario)
    if columns:
        columns["MB in all"] = partial(_total, "bytes", MB)
    return (columns or total_columns(scenario)) | {"Seconds": partial(_total, "seconds", 1)}


def total_columns(scenario: Scenario, wire: bool = False) -> Columns:
    """Make the columns of the whole run, without those that no run has recorded."""
    columns: Columns = {}
    if scenario.clock == SIMULATED:
        columns[TIMES[SIMULATED]] = partial(_total, SIMULATED, 1)
    for key, heading in (TRAINING | (WIRE if wire else {})).items():
        if any(row.by_seed(key) for row in scenario.rows):
            columns[heading] = partial(_total, key, MB)
    return columns


def cost_notes(scenario: Scenario) -> Iterator[str]:
    if not (target := scenario.target):
        yield "Times and MB are of the whole run. MB up and down are the payloads of training."
        return
    words = target.metric.words
    level = f"{words} {target} on {'test' if target.source == 'number' else 'validation'} data"
    if target.source == "baseline":
        level = f"the baseline's validation {words} in the same seed, on average {target}"
    yield (
        f"Rounds, {'time, ' if scenario.clock else ''}MB up and MB down count until an evaluation "
        f"first reaches {level}. MB are the payloads of training."
    )
    rounds = filter(None, (spent(scenario, row, "round") for row in scenario.rows))
    if any(not each.is_exact for each in rounds):
        yield "> marks a lower bound: a seed that misses the target counts with its whole run."


def cost_record(scenario: Scenario, row: Row) -> dict[str, Any]:
    """List a row's costs for `table.csv`. One to the target is empty unless all seeds reach it."""
    found = {name: spent(scenario, row, key) for key, name in TO_TARGET.items()}
    rounds, ratio, target = found["rounds_to_target"], speedup(scenario, row), scenario.target
    return {
        **{key: _mean_of_all(row, key) for key in TOTALS},
        "target": target and fmean(target.levels.values()),
        "target_metric": target and target.key,
        "seeds_at_target": rounds and rounds.reached,
        **{name: each.mean if each and each.is_exact else None for name, each in found.items()},
        **dict(zip(("speedup", "speedup_low", "speedup_high"), ratio or [None] * 3, strict=True)),
    }


def _racing(scenario: Scenario, row: Row) -> list[Entry]:
    """List the row's runs that have a target. A seed in which the baseline failed may have none."""
    levels = scenario.target.levels if scenario.target else {}
    return [run for seed, run in row.runs.items() if seed in levels and run.evaluations]


def _mean_of_all(row: Row, key: str) -> float | None:
    """Average over the seeds, unless one of them has not recorded the key."""
    values = row.by_seed(key).values()
    return fmean(values) if values and len(values) == len(row.runs) else None


def _total(key: str, unit: float, row: Row) -> str:
    mean = _mean_of_all(row, key)
    return NOTHING if mean is None else _number(mean / unit)


def _number(value: float) -> str:
    """Show one decimal, or two significant digits of what is smaller than 1."""
    return f"{value:#.2g}" if 0 < value < 1 else f"{value:,.1f}"
