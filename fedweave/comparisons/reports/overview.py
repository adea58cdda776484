"""One table for a whole comparison: a row for each strategy, and a column for each setting."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from fedweave.comparisons.reports.costs import (
    cost_notes,
    cost_record,
    target_columns,
    total_columns,
)
from fedweave.comparisons.reports.findings import NOTHING, Bold, Table
from fedweave.comparisons.reports.metrics import ACCURACY, BASELINE, METRICS, Metric
from fedweave.comparisons.reports.names import setting_name, strategy_name
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.results import Columns, Row, Scenario
from fedweave.comparisons.reports.statistics import Estimate, deviation, never_zero
from fedweave.core.settings.inputs import OWN_SOURCES

BEST_TEST = "best_test_accuracy"


@dataclass(frozen=True)
class Overview:
    headings: list[tuple[str, ...]]  # of each column, from its outermost group inwards
    rows: list[list[str]]  # each a name and then the cells
    references: list[list[str]]  # likewise, of what is not federated
    caption: str
    label: str

    def flat(self) -> Table:
        header = ["Strategy", *(", ".join(heading) for heading in self.headings)]
        return Table(header, self.rows + self.references, text_columns=1)


def overview(scenarios: list[Scenario], display: Display, marks: bool, costs: bool) -> Overview:
    """Build the table. `marks` stars significant differences, and `costs` adds time and bytes."""
    metric, scenarios = scenarios[0].metric, _grouped(scenarios)
    rows = {row.strategy: row for scenario in scenarios for row in scenario.rows}
    order = list(rows)
    if display.metric:
        order.sort(key=lambda name: _mean_rank(name, scenarios))
    headings, columns = [], []
    for scenario in scenarios:
        setting = tuple(setting_name(*axis) for axis in scenario.axes.items())
        is_alone = setting and not (display.best_test_round or costs)
        headings.append(setting if is_alone else (*setting, metric.heading))
        columns.append(
            {row.strategy: _cell(row, scenario, display, marks) for row in scenario.rows}
        )
        if display.best_test_round:
            headings.append((*setting, "Best test round %"))
            best = {row.strategy: _summarized(row, BEST_TEST, display) for row in scenario.rows}
            columns.append({name: ACCURACY.show(found) for name, found in best.items()})
        if costs:
            further = target_columns(scenario) or total_columns(scenario)
            for heading, cell in (client_columns(scenario) | further).items():
                headings.append((*setting, heading))
                columns.append({row.strategy: cell(row) for row in scenario.rows})

    def line(name: str, remark: str = "") -> list[str]:
        return [strategy_name(name) + remark, *(column.get(name, NOTHING) for column in columns)]

    apart = {row.strategy for each in scenarios for row in each.rows if not row.is_federated}
    legend = dict.fromkeys(note for each in scenarios if costs for note in cost_notes(each))
    return Overview(
        headings,
        [line(name) for name in order if name not in apart],
        [line(name, " (not federated)") for name in order if name in apart],
        " ".join([_caption(scenarios, display, marks), *legend]),
        display.label,
    )


def client_columns(scenario: Scenario) -> Columns:
    """Make the columns of what the clients get: the worst tenth's accuracy, and any privacy."""

    def worst(row: Row) -> str:
        found = row.estimate("worst_tenth")
        return f"{100 * found.mean:.1f}" if found else NOTHING

    def epsilon(row: Row) -> str:
        if row.epsilon is None:
            return NOTHING
        unit = next(entry.settings.privacy.unit for entry in row.entries if entry.finished)
        return f"{never_zero(row.epsilon, 2)} ({unit})"

    is_private = any(row.epsilon is not None for row in scenario.rows)
    return {"Worst tenth %": worst} | ({"ε": epsilon} if is_private else {})


def overview_records(scenarios: list[Scenario], display: Display) -> list[dict[str, Any]]:
    """List every metric, with a line for each strategy in each scenario."""
    keys = [*METRICS, "worst_tenth", *([BEST_TEST] if display.best_test_round else [])]

    def spreads(row: Row, key: str) -> dict[str, float | None]:
        found = row.estimate(key)
        return {
            key: found.mean if found else None,
            f"{key}_std": deviation(list(row.by_seed(key).values())),
            f"{key}_margin": found.margin if found else None,
        }

    def record(row: Row, scenario: Scenario) -> dict[str, Any]:
        contrast = scenario.contrasts(scenario.metric).get(row.strategy)
        return {
            "strategy": row.entries[0].strategy,
            "name": strategy_name(row.strategy),
            **row.entries[0].axes,
            "seeds": len(row.runs),
            "scored": row.scored,
            "federated": row.is_federated,
            "tuned": "; ".join(dict.fromkeys(row.chosen)),
            "round": display.round,
            **{name: value for key in keys for name, value in spreads(row, key).items()},
            "baseline_accuracy": spreads(row, BASELINE)[BASELINE],
            "metric": scenario.metric.key,
            "rank": scenario.ranks.get(row.strategy),
            "picked": row is scenario.picked,
            "baseline": scenario.baseline and scenario.baseline.strategy,
            "difference": contrast and contrast.difference.mean,
            "difference_margin": contrast and contrast.difference.margin,
            "p": contrast and contrast.difference.p,
            "p_holm": contrast and contrast.p_holm,
            "epsilon": row.epsilon,
            **cost_record(scenario, row),
        }

    return [record(row, scenario) for scenario in scenarios for row in scenario.rows]


def _grouped(scenarios: list[Scenario]) -> list[Scenario]:
    """Put scenarios that share their outer axes together, in the order in which they came."""
    settings = [tuple(scenario.axes.values()) for scenario in scenarios]

    def place(scenario: Scenario) -> list[int]:
        own = tuple(scenario.axes.values())
        return [[each[:n] for each in settings].index(own[:n]) for n in range(1, len(own) + 1)]

    return sorted(scenarios, key=place)


def _mean_rank(strategy: str, scenarios: list[Scenario]) -> float:
    return fmean(scenario.ranks.get(strategy, len(scenario.rows) + 1) for scenario in scenarios)


def _summarized(row: Row, key: str, display: Display) -> Estimate | None:
    if (found := row.estimate(key)) and display.spread == "std":
        return replace(found, margin=deviation(list(row.by_seed(key).values())))
    return found


def _cell(row: Row, scenario: Scenario, display: Display, marks: bool) -> str:
    metric = scenario.metric
    if not (found := _summarized(row, metric.key, display)):
        return NOTHING if row.runs else row.status
    text, seeds = metric.show(found), len(row.by_seed(metric.key))
    if marks and (contrast := scenario.contrasts(metric).get(row.strategy)):
        text += contrast.mark
    if seeds < len(scenario.seeds):
        text += f" ({seeds} of {len(scenario.seeds)})"
    leaders = (each for each in scenario.rows if scenario.ranks.get(each.strategy) == 1)
    # What cannot be told from the best in print is not shown as worse.
    is_best = any(_printed_mean(each, metric) == _printed_mean(row, metric) for each in leaders)
    return Bold(text) if is_best and row.is_federated and len(scenario.ranks) > 1 else text


def _printed_mean(row: Row, metric: Metric) -> str:
    return metric.show(Estimate(fmean(row.by_seed(metric.key).values()), None))


def _caption(scenarios: list[Scenario], display: Display, marks: bool) -> str:
    metric, rows = scenarios[0].metric, [row for each in scenarios for row in each.scored_rows]
    seeds = sorted({len(scenario.seeds) for scenario in scenarios})
    rounds = " or ".join(dict.fromkeys(s.round_words for s in scenarios if s.scored_rows))
    of_round = f" in {rounds}" if rounds and metric.key != "selected_accuracy" else ""
    subject = f"Test {metric.words}{' (%)' if metric.is_share else ''}{of_round}"
    sentences = [display.caption or f"{subject}{_common_setting(rows)}."]
    if any(scenario.folds for scenario in scenarios):
        sentences.append("A seed's folds are pooled, so that it tests every example once.")
    if seeds[-1] > 1:
        spread = "standard deviation" if display.spread == "std" else "half the 95% t-interval"
        count = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
        sentences.append(f"Mean ± {spread} over {count} seeds.")
    else:
        sentences.append("One seed.")
    if any(len(scenario.ranks) > 1 for scenario in scenarios):
        sentences.append("The best is in bold.")
    on_global = dict.fromkeys(strategy_name(row.strategy) for row in rows if row.scored == "global")
    if on_global and metric.is_as_scored:
        sentences.append(f"Scored with one global model: {', '.join(on_global)}.")
    tested = max(
        sum(each.p_holm is not None for each in scenario.contrasts(metric).values())
        for scenario in scenarios
    )
    if marks and tested and (baseline := scenarios[0].baseline):
        name = strategy_name(baseline.strategy)
        corrected = ", with Holm's correction within each column" if tested > 1 else ""
        sentences.append(f"* marks a difference from {name} (paired, 5% level{corrected}).")
    if display.best_test_round:
        sentences.append("The best test round is chosen on test data, and so is optimistic.")
    return " ".join(sentences)


def _common_setting(rows: list[Row]) -> str:
    settings = [row.first.settings.deciding() for row in rows]
    keys = ["model.name", "clients", "rounds"]
    if all(row.first.scheme for row in rows):
        keys = ["dataset.name", "partition.name", "partition.alpha", *keys]
    values = {key: {each.get(key) for each in settings} for key in keys}
    common = [
        setting_name(key.removesuffix(".name"), str(*found))
        for key, found in values.items()
        if len(found) == 1 and found.isdisjoint([None, *OWN_SOURCES])
    ]
    return f" ({', '.join(common)})" if common else ""
