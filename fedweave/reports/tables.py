"""What a section says, as plain text. `formats.py` escapes it for each kind of file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from fedweave.reports.entries import Entry
from fedweave.reports.results import Row, Section, client_mean, client_worst_tenth
from fedweave.reports.sharing import in_group_share, peer_weight
from fedweave.reports.statistics import Estimate, paired_difference

NOTHING = "–"
TRAINED = "trained_accuracy"
MOST_WARNINGS = 3


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 2  # the others hold numbers


def accuracy_table(section: Section) -> Table:
    columns: dict[str, Callable[[Row], str]] = {
        "Strategy": lambda row: row.strategy,
        "Scored": lambda row: row.scored or NOTHING,
        "Seeds": lambda row: _count(len(row.runs), len(row.entries)),
        "Accuracy %": lambda row: (
            with_interval(row.over_seeds(lambda run: run.summary["accuracy"]))
            if row.runs
            else row.entries[0].summary["status"]
        ),
    }
    columns |= _against_baseline(section, "accuracy")
    columns["Client mean %"] = lambda row: _percent(row.over_seeds(client_mean))
    columns["Worst tenth %"] = lambda row: _percent(row.over_seeds(client_worst_tenth))
    if section.alone and len(section.rows) > 1:
        columns["Beat local %"] = lambda row: _percent(row.over_seeds(section.better_than_alone))
    return _table(columns, section.rows)


def after_training_table(section: Section) -> Table:
    """For `eval.after_training`, which scores every strategy at the same point of the round."""
    columns: dict[str, Callable[[Row], str]] = {
        "Strategy": lambda row: row.strategy,
        "After local training %": lambda row: with_interval(
            row.over_seeds(lambda run: run.summary.get(TRAINED))
        ),
    }
    columns |= _against_baseline(section, TRAINED)
    return _table(columns, [row for row in section.rows if row.accuracies(TRAINED)], 1)


def sharing_table(section: Section) -> Table:
    mixers = [row for row in section.rows if row.over_seeds(peer_weight)]
    columns: dict[str, Callable[[Row], str]] = {
        "Strategy": lambda row: row.strategy,
        "Weight on peers %": lambda row: _percent(row.over_seeds(peer_weight)),
    }
    if any(row.over_seeds(in_group_share) for row in mixers):
        columns["Of it, in the own group %"] = lambda row: _percent(row.over_seeds(in_group_share))
    return _table(columns, mixers, 1)


def cost_table(section: Section) -> Table:
    def to_target(row: Row, key: str, unit: float) -> str:
        records = [record for record in map(section.at_target, row.runs.values()) if record]
        if not records:
            return "not reached" if row.runs else NOTHING
        mean = f"{fmean(record[key] for record in records) / unit:,.1f}"
        return (
            mean if len(records) == len(row.runs) else f"{mean} ({len(records)} of {len(row.runs)})"
        )

    def mean(figure: Estimate | None) -> str:
        return f"{figure.mean:,.1f}" if figure else NOTHING

    columns: dict[str, Callable[[Row], str]] = {
        "Strategy": lambda row: row.strategy,
        "Scored": lambda row: row.scored or NOTHING,
    }
    if section.target:
        columns[f"Rounds to {100 * section.target:g}%"] = lambda row: to_target(row, "round", 1)
        columns[f"MB to {100 * section.target:g}%"] = lambda row: to_target(row, "bytes", 1e6)
    columns["MB in all"] = lambda row: mean(
        row.over_seeds(lambda run: run.evaluations[-1]["bytes"] / 1e6)
    )
    columns["Seconds"] = lambda row: mean(row.over_seeds(lambda run: run.summary["seconds"]))
    return _table(columns, section.rows)


def tuning_table(section: Section) -> Table:
    lines = [
        [
            row.strategy,
            candidate,
            "failed" if score is None else f"{100 * score:.1f}",
            "yes" if candidate == row.entries[0].candidate else "",
        ]
        for row in section.rows
        if len(row.candidates) > 1
        for candidate, score in row.candidates.items()
    ]
    return Table(["Strategy", "Candidate", "Validation %", "Chosen"], lines)


def tables_of(section: Section) -> list[Table]:
    makers = (accuracy_table, after_training_table, cost_table, sharing_table, tuning_table)
    return [table for make in makers if (table := make(section)).rows]


def verdict(section: Section) -> str:
    """Which strategy is best, by how much, and whether that is more than noise."""
    ranked = sorted(
        (row for row in section.rows if row.runs), key=lambda row: -fmean(row.accuracies().values())
    )
    if len(ranked) < 2:
        return ""
    best, second = ranked[:2]
    lead = paired_difference(best.accuracies(), second.accuracies())
    opening = f"{best.label} has the highest accuracy"
    if lead is None:
        return f"{opening}, but shares no seed with {second.label}."
    gap = f"{opening}. It differs from {second.label} by {with_interval(lead, '+')} points"
    if lead.margin is None:
        return f"{gap}; one seed cannot tell that from noise."
    size = "more than" if lead.excludes_zero else "within"
    return f"{gap}, which is {size} the noise between seeds."


def notes(section: Section) -> list[str]:
    seeds = [len(row.runs) for row in section.rows]
    lines = ["Accuracy is the last round's, on all clients' test data."]
    if max(seeds) > 1:
        lines.append(
            "± is half the 95% t-interval over seeds. Differences are paired by seed; "
            "* marks an interval that excludes zero, uncorrected for the number of comparisons."
        )
    if 1 in seeds:
        lines.append("With one seed there is no interval.")
    if {"global", "personal"} <= {row.scored for row in section.rows}:
        lines.append(
            "A personal model gains from knowing its client's classes; a global one cannot."
        )
    runs = [run for row in section.rows for run in row.runs.values()]
    if len({run.folder.read_settings().train.native for run in runs}) > 1:
        lines.append("Only some runs have train.native, whose kernels round differently.")
    return lines + _troubles_of_all([entry for row in section.rows for entry in row.entries])


def _troubles_of_all(entries: list[Entry]) -> list[str]:
    """A warning about the data comes from every run, and is given once."""
    troubles = [list(_troubles(entry)) for entry in entries]
    first, *others = troubles
    common = [each for each in first if others and all(each in theirs for theirs in others)]
    return [f"Every run {trouble}" for trouble in common] + [
        f"{entry.strategy}, seed {entry.seed}, {trouble}"
        for entry, own in zip(entries, troubles, strict=True)
        for trouble in own
        if trouble not in common
    ]


def _troubles(entry: Entry) -> Iterator[str]:
    if not entry.finished:
        error = entry.summary.get("error")
        yield entry.summary["status"] + (f": {error}" if error else ".")
        return
    if unscored := entry.summary.get("unscored_clients"):
        yield f"leaves out clients {unscored}, which failed to be scored."
    if entry.folder.warnings.exists():
        warnings = entry.folder.warnings.read_text(encoding="utf-8").splitlines()
        yield from (f"warned: {warning}" for warning in warnings[:MOST_WARNINGS])
        if len(warnings) > MOST_WARNINGS:
            yield "has more in its warnings.log."


def _against_baseline(section: Section, key: str) -> dict[str, Callable[[Row], str]]:
    """The column of paired differences, if there is anything to compare."""
    if not section.baseline or len(section.rows) == 1:
        return {}
    heading = f"vs {section.baseline.strategy}"
    return {heading: lambda row: as_difference(section.difference(row, key))}


def _table(
    columns: dict[str, Callable[[Row], str]], rows: list[Row], text_columns: int = 2
) -> Table:
    cells = [[cell(row) for cell in columns.values()] for row in rows]
    return Table(list(columns), cells, text_columns)


def _count(done: int, planned: int) -> str:
    return str(done) if done == planned else f"{done} of {planned}"


def _percent(figure: Estimate | None) -> str:
    return f"{100 * figure.mean:.1f}" if figure else NOTHING


def with_interval(figure: Estimate | None, sign: str = "") -> str:
    if figure is None:
        return NOTHING
    interval = "" if figure.margin is None else f" ± {100 * figure.margin:.1f}"
    return f"{100 * figure.mean:{sign}.1f}{interval}"


def as_difference(figure: Estimate | None) -> str:
    return with_interval(figure, "+") + ("*" if figure and figure.excludes_zero else "")
