"""The same tables for a terminal, Markdown, LaTeX and CSV. In each, a name stays plain text."""

import csv
import io
import re
from typing import Any

from fedweave.reports.entries import Entry
from fedweave.reports.results import Section, client_mean, client_worst_tenth, has_result
from fedweave.reports.sharing import in_group_share, peer_weight
from fedweave.reports.tables import Table, notes, tables_of, verdict

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "±": r"$\pm$", "–": "--", "×": r"$\times$", "\n": " "}
)
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def as_text(sections: list[Section]) -> str:
    blocks = []
    for section in sections:
        tables = map(aligned, tables_of(section))
        blocks += [section.title, *tables, "\n".join([verdict(section), *notes(section)]).strip()]
    return "\n\n".join(filter(None, blocks))


def aligned(table: Table) -> str:
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.ljust if at < table.text_columns else str.rjust for at in range(len(widths))]
    return "\n".join(
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
        for line in lines
    )


def as_markdown(sections: list[Section]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|#&$~!])", r"\\\1", text).replace("\n", " ")

    def render(table: Table) -> str:
        rule = ["---" if at < table.text_columns else "--:" for at in range(len(table.header))]
        lines = [
            list(map(escape, table.header)),
            rule,
            *(list(map(escape, row)) for row in table.rows),
        ]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    blocks = []
    for section in sections:
        blocks += [section.title and f"## {escape(section.title)}", escape(verdict(section))]
        blocks += [*map(render, tables_of(section)), *map(escape, notes(section))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(sections: list[Section]) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(LATEX_ESCAPES) for cell in cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for section in sections:
        caption = " ".join(filter(None, [section.title and f"{section.title}.", *notes(section)]))
        lines += [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{caption.translate(LATEX_ESCAPES)}}}",
        ]
        for table in tables_of(section):
            columns = ("l" * table.text_columns).ljust(len(table.header), "r")
            lines += [
                SHRINK_TO_FIT,
                rf"\begin{{tabular}}{{{columns}}}",
                r"\toprule",
                line(table.header),
                r"\midrule",
            ]
            lines += [*map(line, table.rows), r"\bottomrule", r"\end{tabular}}\par\medskip"]
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"


def result_records(sections: list[Section]) -> list[dict[str, Any]]:
    """One for each reported run. Candidates that were not chosen have none."""
    return [
        _record(section, entry)
        for section in sections
        for row in section.rows
        for entry in row.entries
    ]


def _record(section: Section, entry: Entry) -> dict[str, Any]:
    done = has_result(entry)
    summary = entry.summary if done else {}
    reached = (section.at_target(entry) if done else None) or {}
    return {
        "strategy": entry.strategy,
        "seed": entry.seed,
        "accuracy": summary.get("accuracy"),
        "scored": summary.get("scored"),
        "status": entry.summary["status"],
        **entry.axes,
        "tuned": entry.candidate,
        **{
            key: summary.get(key)
            for key in ("validation_accuracy", "selected_round", "selected_accuracy")
        },
        "trained_accuracy": summary.get("trained_accuracy"),
        "peer_weight": peer_weight(entry) if done else None,
        "in_group_share": in_group_share(entry) if done else None,
        "client_mean": client_mean(entry) if done else None,
        "worst_tenth": client_worst_tenth(entry) if done else None,
        "beat_local": section.better_than_alone(entry) if done else None,
        "target": section.target,
        "rounds_to_target": reached.get("round"),
        "bytes_to_target": reached.get("bytes"),
        "bytes": entry.evaluations[-1]["bytes"] if done else None,
        "seconds": summary.get("seconds"),
        "error": entry.summary.get("error"),
        "folder": entry.path,
    }


def as_csv(sections: list[Section]) -> str:
    return records_as_csv(result_records(sections))


def records_as_csv(records: list[dict[str, Any]]) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run such text as a formula."""
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows(map(inert, line) for line in [records[0], *map(dict.values, records)])
    return output.getvalue()
