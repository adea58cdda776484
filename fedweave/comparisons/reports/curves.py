"""Averages a row's values over its seeds, by round, by time or by bytes."""

from bisect import bisect_right

from fedweave.comparisons.reports.rows import Row
from fedweave.comparisons.reports.statistics import Estimate, Spread, summarize


def mean_curve(row: Row, key: str, along: str, spread: Spread) -> list[tuple[float, Estimate]]:
    """Average every seed's latest `key`. The curve is empty if a seed lacks that, or `along`.

    Seeds reach a round at different times. So each counts, at any point, with what it had logged by
    then, and a seed that has ended keeps its last value.
    """
    runs = [[r for r in run.rounds if r.get(key) is not None] for run in row.runs.values()]
    if not all(run and run[-1].get(along) for run in runs):
        return []
    runs = [[record for record in run if record.get(along) is not None] for run in runs]
    axes = [[record[along] for record in run] for run in runs]
    start = max(axis[0] for axis in axes)
    points = sorted({at for axis in axes for at in axis if at >= start and at > 0})

    def latest(at: float) -> list[float]:
        return [run[bisect_right(axis, at) - 1][key] for run, axis in zip(runs, axes, strict=True)]

    return [(at, found) for at in points if (found := summarize(latest(at), spread))]
