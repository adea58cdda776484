"""The tables of a scenario of a comparison."""

from fedweave.comparisons.reports.answer import answer
from fedweave.comparisons.reports.costs import cost_columns, total_columns
from fedweave.comparisons.reports.findings import NOTHING, Finding, Table
from fedweave.comparisons.reports.metrics import scores_of
from fedweave.comparisons.reports.notes import notes
from fedweave.comparisons.reports.overview import (
    asked_columns,
    epsilon_column,
    flaws,
    marks_explained,
)
from fedweave.comparisons.reports.records import MIXING
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.rows import Columns, Row
from fedweave.comparisons.reports.sites import gain_table
from fedweave.comparisons.reports.statistics import Estimate, estimate


def describe(scenario: Scenario) -> Finding:
    tables = (
        gain_table(scenario),
        main_table(scenario),
        further_table(scenario),
        after_training_table(scenario),
        cost_table(scenario),
        whole_run_table(scenario),
        sharing_table(scenario),
        tuning_table(scenario),
    )
    shown = [table for table in tables if table.rows]
    below = "\n".join([*marks_explained([scenario]), notes(scenario)])
    finding = Finding(scenario.title, answer(scenario), shown, below)
    if rows := scenario.scored_rows:
        finding.about, finding.settings = about(rows), settings_table(rows)
    return finding


def main_table(scenario: Scenario) -> Table:
    main = scenario.main

    def seeds(row: Row) -> str:
        done, planned = len(row.runs), len(row.seeds)
        return str(done) if done == planned else f"{done} of {planned}"

    def score(row: Row) -> str:
        return (
            main.show(scenario.summarized(row, main.key)) + flaws(row) if row.runs else row.status
        )

    def beat_local(row: Row) -> str:
        shares = map(scenario.better_than_alone, row.runs.values())
        found = estimate([share for share in shares if share is not None])
        return f"{100 * found.mean:.1f}" if found else NOTHING

    columns: Columns = {
        "Scored": _scored,
        "Seeds": seeds,
        main.heading: score,
        **scenario.against_baseline(main),
        **scenario.column("client_mean", spread=False),
        **scenario.column("worst_tenth", spread=False),
        **epsilon_column(scenario),
    }
    if scenario.alone and len(scenario.rows) > 1:
        columns["Beat local %"] = beat_local
    return _table(main.title, columns, scenario.rows)


def further_table(scenario: Scenario) -> Table:
    """Tabulate the other scores that any of the runs has, and the numbers that were asked for."""
    rows, main = scenario.scored_rows, scenario.main.key
    columns: Columns = {}
    keys = dict.fromkeys([*scores_of(scenario.task), "attack_success", scenario.metric.key])
    for key in (key for key in keys if key not in (main, f"trained_{main}")):
        is_new = any(row.by_seed(key) not in ({}, row.by_seed(main)) for row in rows)
        if key == scenario.metric.key:
            columns |= scenario.column(key) | scenario.against_baseline(scenario.metric)
        elif is_new:
            columns |= scenario.column(key)
    columns |= asked_columns(scenario)
    return _table("Other metrics", columns, rows if columns else [])


def after_training_table(scenario: Scenario) -> Table:
    """Tabulate `eval.after_training`, which scores all strategies at one point of the round."""
    key = f"trained_{scenario.main.key}"
    columns = scenario.column(key) | scenario.against_baseline(scenario.named(key))
    rows = [row for row in scenario.rows if row.by_seed(key)]
    return _table("At the same point of the round", columns, rows)


def sharing_table(scenario: Scenario) -> Table:
    columns: Columns = {}
    for key in filter(scenario.numbers.__contains__, MIXING):
        columns |= scenario.column(key, spread=False)
    return _table("Mixing", columns, [row for row in scenario.rows if row.by_seed("peer_weight")])


def cost_table(scenario: Scenario) -> Table:
    title = "Cost of the whole run"
    if scenario.target:
        title = f"Cost to the target of {scenario.target} (the last two columns: of the whole run)"
    return _table(title, cost_columns(scenario), scenario.rows)


def whole_run_table(scenario: Scenario) -> Table:
    columns = total_columns(scenario, wire=True)
    return _table("Time and bytes of the whole run", columns, scenario.scored_rows)


def tuning_table(scenario: Scenario) -> Table:
    def chosen(row: Row, candidate: str) -> str:
        times = row.chosen.count(candidate)
        return (
            f"in {times} of {len(row.chosen)} folds" if scenario.folds and times else "yes" * times
        )

    metric = scenario.tuned_by
    heading = f"{metric.heading} on validation"
    lines = [
        [
            row.name,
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


def _scored(row: Row) -> str:
    return (row.scored or NOTHING) if row.is_federated else "not federated"


def _table(title: str, columns: Columns, rows: list[Row]) -> Table:
    cells = [[row.name, *(cell(row) for cell in columns.values())] for row in rows]
    return Table(["Strategy", *columns], cells, 2 if "Scored" in columns else 1, title)
