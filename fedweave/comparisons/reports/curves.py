"""Averages a row's accuracy over its seeds, by round, by time or by bytes."""

from bisect import bisect_right
from statistics import fmean

from fedweave.comparisons.reports.results import Row
from fedweave.comparisons.reports.statistics import Span


def mean_curve(row: Row, along: str) -> list[tuple[float, Span]]:
    """Average every seed's latest test accuracy. It is empty if a seed has not recorded `along`.

    Seeds reach a round at different times. So each counts, at any point, with what it had scored by
    then, and a seed that has ended keeps its last score. The band spans the seeds, since the 95%
    interval of two or three would fill the plot.
    """
    runs = [run.evaluations for run in row.runs.values()]
    if not all(run and run[-1].get(along) for run in runs):
        return []
    axes = [[record[along] for record in run] for run in runs]
    start = max(axis[0] for axis in axes)
    points = sorted({at for axis in axes for at in axis if at >= start and at > 0})

    def span(at: float) -> Span:
        pairs = zip(runs, axes, strict=True)
        scores = [run[bisect_right(axis, at) - 1]["accuracy"] for run, axis in pairs]
        return Span(fmean(scores), (min(scores), max(scores)))

    return [(at, span(at)) for at in points]
