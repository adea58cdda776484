"""The tables of a scenario of a comparison."""

from collections.abc import Callable
from dataclasses import replace

from fedweave.comparisons.reports.answer import answer
from fedweave.comparisons.reports.costs import cost_columns, total_columns
from fedweave.comparisons.reports.findings import NOTHING, Finding, Table, with_interval
from fedweave.comparisons.reports.metrics import ACCURACY, METRICS, TRAINED, Metric
from fedweave.comparisons.reports.notes import notes
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.overview import BEST_TEST, client_columns
from fedweave.comparisons.reports.results import Columns, Row, Scenario
from fedweave.comparisons.reports.sites import gain_table
from fedweave.comparisons.reports.statistics import Estimate, estimate


def describe(scenario: Scenario, display: Display) -> Finding:
    tables = (
        gain_table(scenario),
        accuracy_table(scenario),
        further_table(scenario, display),
        after_training_table(scenario),
        cost_table(scenario),
        whole_run_table(scenario),
        sharing_table(scenario),
        tuning_table(scenario),
    )
    shown = [table for table in tables if table.rows]
    finding = Finding(scenario.title, answer(scenario), shown, notes(scenario))
    if rows := scenario.scored_rows:
        finding.about, finding.settings = about(rows), settings_table(rows)
    return finding


def accuracy_table(scenario: Scenario) -> Table:
    def seeds(row: Row) -> str:
        done, planned = len(row.runs), len(row.seeds)
        return str(done) if done == planned else f"{done} of {planned}"

    def beat_local(row: Row) -> str:
        shares = map(scenario.better_than_alone, row.runs.values())
        return _percent(estimate([share for share in shares if share is not None]))

    columns: Columns = {
        "Scored": _scored,
        "Seeds": seeds,
        "Accuracy %": lambda row: (
            with_interval(row.estimate("accuracy")) if row.runs else row.status
        ),
        **_against_baseline(scenario, ACCURACY),
        "Client mean %": lambda row: _percent(row.estimate("client_mean")),
        **client_columns(scenario),
    }
    if scenario.alone and len(scenario.rows) > 1:
        columns["Beat local %"] = beat_local
    return _table("Accuracy", columns, scenario.rows)


def further_table(scenario: Scenario, display: Display) -> Table:
    """Tabulate the other metrics that any of the runs has."""

    def column(metric: Metric) -> Callable[[Row], str]:
        return lambda row: metric.show(row.estimate(metric.key))

    rows, columns = scenario.scored_rows, {}
    for metric in (each for each in METRICS.values() if each not in (ACCURACY, TRAINED)):
        is_new = (row.by_seed(metric.key) not in ({}, row.by_seed()) for row in rows)
        if any(is_new) or metric is scenario.metric:
            columns[metric.heading] = column(metric)
        if metric is scenario.metric:
            columns |= _against_baseline(scenario, metric)
    if display.best_test_round:
        columns["Best test round %"] = lambda row: with_interval(row.estimate(BEST_TEST))
    return _table("Other metrics", columns, rows if columns else [])


def after_training_table(scenario: Scenario) -> Table:
    """Tabulate `eval.after_training`, which scores all strategies at one point of the round."""
    columns: Columns = {
        "After local training %": lambda row: with_interval(row.estimate(TRAINED.key))
    }
    columns |= _against_baseline(scenario, TRAINED)
    rows = [row for row in scenario.rows if row.by_seed(TRAINED.key)]
    return _table("At the same point of the round", columns, rows)


def sharing_table(scenario: Scenario) -> Table:
    mixers = [row for row in scenario.rows if row.by_seed("peer_weight")]
    columns: Columns = {"Weight on peers %": lambda row: _percent(row.estimate("peer_weight"))}
    if any(row.by_seed("in_group_share") for row in mixers):
        columns["Of it, in the own group %"] = lambda row: _percent(row.estimate("in_group_share"))
    if any(row.by_seed("similarity_correlation") for row in mixers):
        columns["Correlation with the true similarity"] = _correlation
    return _table("Mixing", columns, mixers)


def _correlation(row: Row) -> str:
    found = row.estimate("similarity_correlation")
    return f"{found.mean:.2f}" if found else NOTHING


def cost_table(scenario: Scenario) -> Table:
    title = "Cost of the whole run"
    if scenario.target:
        title = f"Cost to the target of {scenario.target} (the last two columns: of the whole run)"
    return replace(_table(title, cost_columns(scenario), scenario.rows), needs_title=True)


def whole_run_table(scenario: Scenario) -> Table:
    table = _table(
        "Time and bytes of the whole run", total_columns(scenario, wire=True), scenario.scored_rows
    )
    return replace(table, is_detail=True)


def tuning_table(scenario: Scenario) -> Table:
    def chosen(row: Row, candidate: str) -> str:
        times = row.chosen.count(candidate)
        return (
            f"in {times} of {len(row.chosen)} folds" if scenario.folds and times else "yes" * times
        )

    metric = scenario.tuned_by
    heading = "Validation %" if metric is ACCURACY else f"{metric.heading} on validation"
    lines = [
        [
            row.strategy,
            candidate,
            "failed" if score is None else metric.show(Estimate(score, None)),
            chosen(row, candidate),
        ]
        for row in scenario.rows
        if len(row.candidates) > 1
        for candidate, score in row.candidates.items()
    ]
    return Table(["Strategy", "Candidate", heading, "Chosen"], lines, title="Tuning")


def settings_table(rows: list[Row]) -> Table:
    """List the settings in common, each strategy's own, and then the versions and the hardware."""
    used = {row.strategy: row.first.settings.deciding() for row in rows}
    first, summary = used[rows[0].strategy], rows[0].first.summary
    common = [key for key in first if all(own.get(key) == first[key] for own in used.values())]
    lines = [[key, str(first[key])] for key in common if key not in ("seed", "fold")]
    lines.append(["seeds", str(sorted({seed for row in rows for seed in row.runs}))])
    hidden = {*common, "seed", "strategy.name", "strategy.server", "strategy.client"}
    for name, own in used.items():
        lines.append([name, " ".join(f"{key}={own[key]}" for key in own if key not in hidden)])
    machine = summary["versions"] | summary["hardware"]
    return Table(["Setting", "Value"], lines + [[key, str(machine[key])] for key in machine])


def about(rows: list[Row]) -> str:
    used, lengths = rows[0].first.settings, sorted({row.first.settings.rounds for row in rows})
    rounds = " or ".join(map(str, lengths))
    if not (scheme := rows[0].first.scheme):
        return f"{used.model.name} on {used.clients} devices, {rounds} rounds."
    chosen = scheme.model_dump(exclude={"name"}, exclude_defaults=True)
    split = ", ".join(f"{key} {value}" for key, value in chosen.items())
    return (
        f"{used.model.name} on {used.dataset.name}, {used.clients} clients, "
        f"{rounds} rounds, {scheme.name} partition{split and f' ({split})'}."
    )


def _against_baseline(scenario: Scenario, metric: Metric) -> Columns:
    """Make the column of paired differences, if there is anything to compare."""
    if not scenario.baseline or len(scenario.rows) == 1:
        return {}
    contrasts = scenario.contrasts(metric)

    def difference(row: Row) -> str:
        contrast = contrasts.get(row.strategy)
        return metric.show(contrast.difference, "+") + contrast.mark if contrast else NOTHING

    return {f"vs {scenario.baseline.strategy}": difference}


def _scored(row: Row) -> str:
    return (row.scored or NOTHING) if row.is_federated else "not federated"


def _table(title: str, columns: Columns, rows: list[Row]) -> Table:
    cells = [[row.strategy, *(cell(row) for cell in columns.values())] for row in rows]
    return Table(["Strategy", *columns], cells, 2 if "Scored" in columns else 1, title)


def _percent(share: Estimate | None) -> str:
    return f"{100 * share.mean:.1f}" if share else NOTHING
