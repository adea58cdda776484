"""One table for a whole comparison: a row for each strategy, and columns for each setting."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fedweave.comparisons.reports.costs import cost_notes, target_columns, total_columns
from fedweave.comparisons.reports.departures import departures
from fedweave.comparisons.reports.entries import OF_WHOLE_RUN
from fedweave.comparisons.reports.findings import NOTHING, Bold, Table
from fedweave.comparisons.reports.metrics import capitalized
from fedweave.comparisons.reports.names import listed, setting_name
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.rows import Columns, Row
from fedweave.comparisons.reports.statistics import never_zero
from fedweave.core.settings.inputs import OWN_SOURCES

TRIVIAL = "Trivial baseline"
LOST, UNSCORED = "†", "‡"


class Column(NamedTuple):
    setting: tuple[str, ...]  # from its outermost group inwards
    heading: str
    cells: dict[str, str]  # by the row's key in `Overview.names`


@dataclass(frozen=True)
class Overview:
    columns: list[Column]
    names: dict[str, str]  # to show, by row
    apart: set[str]  # the rows that are only for reference
    caption: str
    label: str

    @property
    def headings(self) -> list[tuple[str, ...]]:
        """Each column's headings, from the outermost. The caption names a lone metric."""
        is_alone = self.columns[0].setting and len({each.heading for each in self.columns}) == 1
        return [
            each.setting if is_alone else (*each.setting, each.heading) for each in self.columns
        ]

    @property
    def blocks(self) -> list[list[list[str]]]:
        """The lines of the strategies, and then those for reference. Each starts with a name."""
        return [
            [
                [name, *(column.cells.get(row, NOTHING) for column in self.columns)]
                for row, name in self.names.items()
                if (row in self.apart) == is_apart
            ]
            for is_apart in (False, True)
        ]

    def flat(self) -> Table:
        header = ["Strategy", *(", ".join(heading) for heading in self.headings)]
        return Table(header, [line for block in self.blocks for line in block], text_columns=1)

    def long(self) -> Table:
        """Lay it out with the settings one below the other."""
        headings = list(dict.fromkeys(column.heading for column in self.columns))
        lines = []
        for setting in dict.fromkeys(column.setting for column in self.columns):
            own = {each.heading: each.cells for each in self.columns if each.setting == setting}
            rows = [row for row in self.names if any(row in cells for cells in own.values())]
            for row in sorted(rows, key=self.apart.__contains__):
                cells = (own.get(heading, {}).get(row, NOTHING) for heading in headings)
                lines.append([", ".join(setting), self.names[row], *cells])
        return Table(["Setting", "Strategy", *headings], lines)


def overview(scenarios: list[Scenario], marks: bool) -> Overview:
    """Build the table. `marks` stars the significant differences from the baseline."""
    scenarios, display = _grouped(scenarios), scenarios[0].display
    rows = {row.strategy: row for scenario in scenarios for row in scenario.rows}
    order = list(rows)
    if display.metric:
        order.sort(key=lambda name: _mean_rank(name, scenarios))
    has_costs = any(each.target and each.target.is_asked for each in scenarios) or (
        display.columns is None and any(each.varies_communication for each in scenarios)
    )
    columns = []
    for scenario in scenarios:
        setting = tuple(setting_name(*axis) for axis in scenario.axes.items())
        own: Columns = {
            scenario.metric.heading: partial(_cell, scenario, marks, _in_bold(scenario, marks))
        }
        further = asked_columns(scenario) | (_cost_columns(scenario) if has_costs else {})
        for heading, cell in (own | further | own).items():
            cells = {row.strategy: cell(row) for row in scenario.rows}
            columns.append(Column(setting, heading, cells | _trivial(scenario, heading)))
    apart = {row.strategy for each in scenarios for row in each.rows if not row.is_federated}
    names = {row: rows[row].name + " (not federated)" * (row in apart) for row in order}
    sentences = _caption(scenarios, marks)
    if any("" in column.cells for column in columns):
        names[""] = TRIVIAL
        guesses = dict.fromkeys(each.task.baseline for each in scenarios)
        sentences.append(f"The trivial baseline is {' or '.join(guesses)}.")
    sentences += dict.fromkeys(note for s in scenarios if has_costs for note in cost_notes(s))
    return Overview(columns, names, apart | {""}, " ".join(sentences), display.label)


def asked_columns(scenario: Scenario) -> Columns:
    """Make the columns that the keys `columns` and `best_test_round` ask for."""
    keys = (key for key in scenario.display.shown if key in scenario.numbers)
    columns: Columns = {}
    for key in keys:
        columns |= epsilon_column(scenario) if key == "epsilon" else scenario.column(key)
    if scenario.display.best_test_round:
        heading = "Best test round" + " %" * scenario.main.is_share
        best = f"best_test_{scenario.main.key}"
        columns[heading] = lambda row: scenario.main.show(scenario.summarized(row, best))
    return columns


def epsilon_column(scenario: Scenario) -> Columns:
    """Make the column of the most that a row's runs spent, since a mean would promise too much."""

    def epsilon(row: Row) -> str:
        if row.epsilon is None:
            return NOTHING
        unit = next(entry.settings.privacy.unit for entry in row.entries if entry.finished)
        spent = never_zero(row.epsilon, 2) if row.epsilon < 100 else f"{np.ceil(row.epsilon):,.0f}"
        return f"{spent} ({unit})"

    return {"ε": epsilon} if any(row.epsilon is not None for row in scenario.rows) else {}


def _cost_columns(scenario: Scenario) -> Columns:
    clients = scenario.column("worst_tenth", spread=False) | epsilon_column(scenario)
    costs = target_columns(scenario)
    if scenario.display.columns is None:
        return clients | (costs or total_columns(scenario))
    # The same heading may be among those asked for, where it is of the whole run.
    return {h if h.startswith(("Rounds", "Times")) else f"{h} to it": c for h, c in costs.items()}


def _trivial(scenario: Scenario, heading: str) -> dict[str, str]:
    """Return the trivial baseline's cell of a column, under the empty key, if it has one."""
    metrics = (scenario.metric, *map(scenario.named, scenario.display.columns or ()))
    metric = next((each for each in metrics if each.heading == heading), None)
    return {"": metric.show(found)} if metric and (found := scenario.trivial(metric)) else {}


def _grouped(scenarios: list[Scenario]) -> list[Scenario]:
    """Put scenarios that share their outer axes together, in the order in which they came."""
    settings = [tuple(scenario.axes.values()) for scenario in scenarios]

    def place(scenario: Scenario) -> list[int]:
        own = tuple(scenario.axes.values())
        return [[each[:n] for each in settings].index(own[:n]) for n in range(1, len(own) + 1)]

    return sorted(scenarios, key=place)


def _mean_rank(strategy: str, scenarios: list[Scenario]) -> float:
    return fmean(scenario.ranks.get(strategy, len(scenario.rows) + 1) for scenario in scenarios)


def _in_bold(scenario: Scenario, marks: bool) -> set[str]:
    """Name the rows down to the last that is within noise of the best, or none if that is all."""
    names = [row.strategy for row in scenario.leaders]
    if marks and names and scenario.baseline:  # a star needs more, and bold must not outdo it
        contrasts, baseline = scenario.contrasts(scenario.metric), scenario.baseline.strategy
        unmarked = [name for name, contrast in contrasts.items() if not contrast.mark]
        names += unmarked if names[0] == baseline else [baseline] * (names[0] in unmarked)
    last = max((scenario.ranks.get(name, 0) for name in names), default=0)
    bold = {name for name, rank in scenario.ranks.items() if rank <= last}
    return bold if len(bold) < len(scenario.ranks) else set()


def _cell(scenario: Scenario, marks: bool, bold: set[str], row: Row) -> str:
    metric = scenario.metric
    if not (found := scenario.summarized(row, metric.key)):
        return NOTHING if row.runs else row.status
    text, seeds = metric.show(found), len(row.by_seed(metric.key))
    if marks and (contrast := scenario.contrasts(metric).get(row.strategy)):
        text += contrast.mark
    text += flaws(row)
    if seeds < len(scenario.seeds):
        text += f" ({seeds} of {len(scenario.seeds)})"
    return Bold(text) if row.strategy in bold else text


def flaws(row: Row) -> str:
    return LOST * bool(row.lost_share) + UNSCORED * row.leaves_clients_out


def marks_explained(scenarios: list[Scenario]) -> list[str]:
    rows, sentences = [row for each in scenarios for row in each.scored_rows], []
    if lost := max((row.lost_share for row in rows), default=0):
        sentences.append(f"{LOST} marks runs that lost updates, at most {100 * lost:.3g}% of them.")
    if any(row.leaves_clients_out for row in rows):
        sentences.append(f"{UNSCORED} marks scores that leave out some clients.")
    return sentences


def _caption(scenarios: list[Scenario], marks: bool) -> list[str]:
    metric, display = scenarios[0].metric, scenarios[0].display
    rows = [row for each in scenarios for row in each.scored_rows]
    seeds = sorted({len(scenario.seeds) for scenario in scenarios})
    first = (display.caption or "").strip() or f"{_subject(scenarios)}{_common_setting(rows)}"
    sentences = [first if first.endswith(tuple(".!?。")) else f"{first}."]
    sentences += departures(scenarios)
    if any(scenario.folds for scenario in scenarios):
        sentences.append("A seed's folds are pooled, so that it tests every example once.")
    if seeds[-1] > 1:
        count = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
        sentences.append(f"Mean ± {display.spread_words.removeprefix('the ')} over {count} seeds.")
    else:
        sentences.append("One seed.")
    if any(_in_bold(scenario, marks) for scenario in scenarios):
        sentences.append("Bold reaches from the best to the last that is within noise of it.")
    sentences += marks_explained(scenarios)
    on_global = dict.fromkeys(row.name for row in rows if row.scored == "global")
    if on_global and metric.is_as_scored:
        is_all = all(row.scored == "global" for row in rows)
        whose = "All scores" if is_all else f"The scores of {listed(on_global)}"
        sentences.append(f"{whose} are of a global model.")
    tested = max(
        sum(each.p_holm is not None for each in scenario.contrasts(scenario.metric).values())
        for scenario in scenarios
    )
    if marks and tested and (baseline := scenarios[0].baseline):
        corrected = ", with Holm's correction within each column" if tested > 1 else ""
        sentences.append(
            f"* marks a difference from {baseline.name} (paired, 5% level{corrected})."
        )
    if display.best_test_round:
        sentences.append("The best test round is chosen on test data, and so is optimistic.")
    asked = dict.fromkeys((metric.key, *(display.columns or ())))
    if totals := [scenarios[0].named(key).words for key in asked if key in OF_WHOLE_RUN]:
        sentences.append(f"Of the whole run: {', '.join(totals)}.")
    return sentences


def _subject(scenarios: list[Scenario]) -> str:
    metric = scenarios[0].metric
    rounds = " or ".join(dict.fromkeys(s.round_words for s in scenarios if s.scored_rows))
    is_of_round = rounds and not (metric.key.startswith("selected_") or metric.key in OF_WHOLE_RUN)
    titles = " or ".join(dict.fromkeys(each.metric.title for each in scenarios))
    return capitalized(titles) + (f" in {rounds}" if is_of_round else "")


def _common_setting(rows: list[Row]) -> str:
    settings = [row.first.settings.deciding() for row in rows]
    keys = ["clients", "rounds"]
    if not any(row.first.settings.client_models for row in rows):
        keys.insert(0, "model.name")
    if all(row.first.scheme for row in rows):
        scheme = ["partition.name", "partition.alpha", "partition.classes_per_client"]
        keys = ["dataset.name", *scheme, *keys]
    values = {key: {each.get(key) for each in settings} for key in keys}
    common = [
        setting_name(key.removesuffix(".name"), str(*found))
        for key, found in values.items()
        if len(found) == 1 and found.isdisjoint([None, *OWN_SOURCES])
    ]
    own = (row.first.settings.dataset for row in rows)
    files = {data.name in OWN_SOURCES and (data.repo or Path(data.path or "").name) for data in own}
    common = [str(file) for file in files if file and len(files) == 1] + common
    return f" ({', '.join(common)})" if common else ""
