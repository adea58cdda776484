"""Words what a comparison prints: one table, what went wrong, and the answer."""

from fedweave.comparisons.reports.findings import NOTHING, Table
from fedweave.comparisons.reports.formats import one_line, render
from fedweave.comparisons.reports.notes import troubles
from fedweave.comparisons.reports.overview import Overview, marks_explained
from fedweave.comparisons.reports.results import Scenario

WIDTH = 100
MOST_TROUBLES = 6


def as_printed(scenarios: list[Scenario], whole: Overview, answer: str) -> str:
    """End with the answer, so that it stays in view."""
    table, metric = _table(scenarios, whole), scenarios[0].metric
    cells = " ".join(cell for line in table.rows for cell in line[1:])
    legend = [f"{metric.title}."] if len(scenarios) > 1 and table.text_columns == 1 else []
    if "±" in cells:
        legend.append(f"± is {scenarios[0].display.spread_words} over the seeds.")
    if " to " in cells:
        legend.append("Brackets hold a 95% interval.")
    if "*" in cells:
        legend.append("* marks a significant difference.")
    wrong = troubles(scenarios)
    if len(wrong) > MOST_TROUBLES:
        wrong[MOST_TROUBLES - 1 :] = [f"The report has {len(wrong) - MOST_TROUBLES + 1} more."]
    blocks = (
        [render(table), " ".join([*legend, *marks_explained(scenarios)])],
        list(map(one_line, wrong)),
        list(map(one_line, answer.splitlines())),
    )
    return "\n\n".join(filter(None, ("\n".join(filter(None, lines)) for lines in blocks)))


def _table(scenarios: list[Scenario], whole: Overview) -> Table:
    """Return the paper's table if it fits, or else one with a line for each row of each setting."""
    flat, (first, *others) = whole.flat(), scenarios
    if not others:
        if len(flat.header) > 2 or not (against := first.against_baseline(first.metric)):
            return flat
        ((heading, cell),) = against.items()
        gaps = {row.name: cell(row) for row in first.rows}
        lines = [
            [name, score.replace("*", ""), gaps.get(name.removesuffix(" (not federated)"), NOTHING)]
            for name, score in flat.rows
        ]
        return Table([*flat.header, heading], lines, text_columns=1)
    if len(render(flat).partition("\n")[0]) <= WIDTH:
        return flat
    return whole.long()
