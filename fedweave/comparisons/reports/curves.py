"""Averages a row's accuracy over its seeds, by round, by time or by bytes."""

from bisect import bisect_right

from fedweave.comparisons.reports.results import Row
from fedweave.comparisons.reports.statistics import Estimate, estimate


def mean_curve(row: Row, along: str) -> list[tuple[float, Estimate]]:
    """Average every seed's latest test accuracy. It is empty if a seed has not recorded `along`.

    Seeds reach a round at different times. So each counts, at any point, with what it had scored by
    then, and a seed that has ended keeps its last score.
    """
    runs = [run.evaluations for run in row.runs.values()]
    if not all(run and run[-1].get(along) for run in runs):
        return []
    axes = [[record[along] for record in run] for run in runs]
    start = max(axis[0] for axis in axes)
    points = sorted({at for axis in axes for at in axis if at >= start and at > 0})

    def scores(at: float) -> list[float]:
        pairs = zip(runs, axes, strict=True)
        return [run[bisect_right(axis, at) - 1]["accuracy"] for run, axis in pairs]

    return [(at, mean) for at in points if (mean := estimate(scores(at)))]
