"""Chooses what a report plots against what, and works out the points."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from fedweave.comparisons.reports.curves import mean_curve
from fedweave.comparisons.reports.entries import TOTALS
from fedweave.comparisons.reports.metrics import Metric
from fedweave.comparisons.reports.names import axis_name, settings_name, strategy_name
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.rows import Row
from fedweave.comparisons.reports.statistics import Estimate
from fedweave.comparisons.reports.targets import Target
from fedweave.comparisons.reports.variants import as_number, numeric_axes, row_name, variant_name

GROWING = ("round", "seconds", *TOTALS)  # from round to round, so that a curve can run along it


@dataclass
class Line:
    name: str
    is_dashed: bool
    points: list[tuple[float, Estimate]] = field(default_factory=list)
    level: Estimate | None = None  # where the axis is not set, as in a run without privacy


@dataclass
class Panel:
    title: str
    lines: list[Line]
    target: Target | None = None


@dataclass(frozen=True)
class Chart:
    y: Metric
    x: Metric
    kind: Literal["curves", "across", "points"]  # over a run; over an axis; one number by another
    panels: list[Panel]

    @property
    def name(self) -> str:
        return re.sub(r"[^A-Za-z0-9_-]", "_", f"{self.y.key}-by-{self.x.key}")[:200]

    @property
    def lines(self) -> list[Line]:
        return [line for panel in self.panels for line in panel.lines]

    def records(self) -> list[dict[str, Any]]:
        """List the points, in the units of `results.csv`."""
        return [
            {"setting": panel.title, "name": line.name, self.x.key: x, self.y.key: found.mean}
            | {"spread": found.margin}
            for panel in self.panels
            for line in panel.lines
            for x, found in (*line.points, (None, line.level))
            if found
        ]


def charts_of(scenarios: list[Scenario]) -> Iterator[Chart]:
    """Yield those that were asked for, one across each numeric axis, and then the curves."""
    axes = numeric_axes([row.entries[0].axes for each in scenarios for row in each.rows])
    pairs: list[tuple[Metric, str]] = []
    for each in scenarios:
        pairs += [(each.named(y) if y else each.metric, x) for y, x in each.display.plotted]
    pairs += [(each.metric, axis) for each in scenarios for axis in axes]
    for each in scenarios:
        along = [each.clock, "bytes_up", "bytes_down"] if len(scenarios) == 1 else []
        if each.metric.key in GROWING:
            along.insert(0, each.metric.key)
        has_curve = any(each.metric.key in row.first.evaluations[-1] for row in each.scored_rows)
        y = each.metric if has_curve and each.metric.key not in GROWING else each.main
        pairs += [(y, x) for x in ("round", *along) if x]
    for y, x in {(y.key, x): (y, x) for y, x in pairs}.values():
        if x in axes:
            chart = Chart(y, Metric(x, axis_name(x)), "across", _across(scenarios, y, x, x))
        else:
            is_growing = x in GROWING or (x == "epsilon" and not axes)
            chart = Chart(y, scenarios[0].named(x), "curves", _curves(scenarios, y, x) * is_growing)
            if not chart.panels and x != "round":
                panels = _across(scenarios, y, x, next(iter(axes), ""))
                chart = Chart(y, chart.x, "points", panels)
        if chart.panels:
            yield chart


def _curves(scenarios: list[Scenario], y: Metric, x: str) -> list[Panel]:
    def panel(scenario: Scenario) -> Panel:
        lines = [
            Line(row.name, _is_dashed(row, y, scenarios), curve)
            for row in scenario.scored_rows
            if (curve := mean_curve(row, y.key, x, scenario.display.spread))
        ]
        target = scenario.target
        is_shown = target and target.is_asked and y.key == scenario.main.key
        return Panel(scenario.name, lines, target if is_shown else None)

    return [each for each in map(panel, scenarios) if each.lines]


def _across(scenarios: list[Scenario], y: Metric, x: str, axis: str) -> list[Panel]:
    """Make a point of each row in each setting, and join those that differ only in `axis`."""
    rows = [(each, row) for each in scenarios for row in each.scored_rows if row.by_seed(y.key)]
    others = _free_axes([row.entries[0].axes for _, row in rows], axis)
    panels: dict[str, dict[str, Line]] = defaultdict(dict)
    for scenario, row in rows:
        entry, found = row.entries[0], scenario.summarized(row, y.key)
        assert found
        own = {key: entry.axes[key] for key in others if key in entry.axes.keys() - scenario.axes}
        name = row.name
        if axis in entry.axes.keys() - scenario.axes:  # then its name has its value of the axis
            plain = row_name(entry.strategy, variant_name(own))
            name = strategy_name(plain, scenario.display.names, row.title)
        title = settings_name({key: scenario.axes[key] for key in others if key in scenario.axes})
        line = panels[title].setdefault(name, Line(name, _is_dashed(row, y, scenarios)))
        values = row.by_seed(x).values()
        at = as_number(entry.axes.get(x)) if x == axis else fmean(values) if values else None
        if at is None:
            line.level = found
        else:
            line.points = sorted([*line.points, (at, found)], key=lambda point: point[0])
    drawn = (Panel(title, list(lines.values())) for title, lines in panels.items())
    return [panel for panel in drawn if any(line.points for line in panel.lines)]


def _free_axes(settings: list[dict[str, str]], axis: str) -> list[str]:
    """List the other axes, but for those whose value follows from that of `axis`."""

    def count(*keys: str) -> int:
        return len({tuple(map(each.get, keys)) for each in settings})

    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if count(axis, key) > count(axis)]


def _is_dashed(row: Row, y: Metric, scenarios: list[Scenario]) -> bool:
    """Tell whether a row is scored with one global model, where others have personal ones."""
    others = (other.scored for each in scenarios for other in each.rows)
    return y.is_as_scored and row.scored == "global" and "personal" in others
