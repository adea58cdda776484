"""Findings for a terminal, a page, Markdown, LaTeX and CSV. In each, a name stays plain text."""

import csv
import io
import re
from base64 import b64encode
from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from tabulate import tabulate

from fedweave import __version__
from fedweave.reports.findings import Finding, Table
from fedweave.reports.results import Section

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "±": r"$\pm$", "–": "--", "×": r"$\times$"}
)
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
FURTHER_METRICS = (
    *("validation_accuracy", "selected_round", "selected_accuracy", "trained_accuracy"),
    *("peer_weight", "in_group_share", "client_mean", "worst_tenth"),
)


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f]", " ", text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&$~!])", r"\\\1", _one_line(text))


def _escape_latex(text: str) -> str:
    return _one_line(text).translate(LATEX_ESCAPES)


def render(table: Table, style: str = "plain", escape: Callable[[str], str] = _one_line) -> str:
    """In one of tabulate's styles. Cells are never read as numbers, so `1e3` and `007` stay."""
    lines = [list(map(escape, line)) for line in (table.header, *table.rows)]
    aligns = ["left" if at < table.text_columns else "right" for at in range(len(table.header))]
    # tabulate widens every header by two characters, which a terminal cannot spare.
    header = [] if style == "plain" else lines.pop(0)
    return tabulate(lines, header, style, colalign=aligns if lines else None, disable_numparse=True)


def as_text(findings: list[Finding]) -> str:
    blocks = []
    for finding in findings:
        remarks = f"{finding.answer}\n{finding.notes}".strip()
        blocks += [finding.title, *map(render, finding.tables), remarks]
    return "\n\n".join(filter(None, blocks))


def as_html(findings: list[Finding], title: str, about: str) -> str:
    # Loaded only here: a Flower bundle holds this module, but not the template.
    jinja = Environment(
        loader=PackageLoader("fedweave.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters["html"] = lambda table: Markup(render(table, "html"))  # tabulate escapes cells
    jinja.filters["base64"] = lambda file: b64encode(file.read_bytes()).decode()
    page = jinja.get_template("report.html.jinja")
    return page.render(findings=findings, title=title, about=about, version=__version__)


def as_markdown(findings: list[Finding]) -> str:
    blocks = []
    for finding in findings:
        blocks.append(finding.title and f"## {_escape_markdown(finding.title)}")
        blocks.append(_escape_markdown(finding.answer))
        blocks += (render(table, "pipe", _escape_markdown) for table in finding.tables)
        blocks += map(_escape_markdown, finding.notes.splitlines())
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(findings: list[Finding]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for finding in findings:
        caption = f"{finding.title}. {finding.notes}" if finding.title else finding.notes
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{_escape_latex(caption)}}}"]
        for table in finding.tables:
            # tabulate's own booktabs style would leave |, [ and * to be read as LaTeX.
            tabular = render(table, "latex_raw", _escape_latex)
            for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
                tabular = tabular.replace(r"\hline", rule, 1)
            lines += [SHRINK_TO_FIT, tabular + r"}\par\medskip"]
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"


def as_csv(records: list[dict[str, Any]]) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run such text as a formula."""
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows(map(inert, line) for line in [records[0], *map(dict.values, records)])
    return output.getvalue()


def result_records(sections: list[Section]) -> list[dict[str, Any]]:
    """The lines of `results.csv`. Candidates that were not chosen have none."""
    return [
        {
            "strategy": entry.strategy,
            "seed": entry.seed,
            "accuracy": entry.metrics.get("accuracy"),
            "scored": entry.metrics.get("scored"),
            "status": entry.summary["status"],
            **entry.axes,
            "tuned": entry.candidate,
            **{metric: entry.metrics.get(metric) for metric in FURTHER_METRICS},
            "beat_local": section.better_than_alone(entry),
            "target": section.target,
            "rounds_to_target": section.at_target(entry).get("round"),
            "bytes_to_target": section.at_target(entry).get("bytes"),
            "bytes": entry.metrics.get("bytes"),
            "seconds": entry.metrics.get("seconds"),
            "error": entry.summary.get("error"),
            "folder": entry.path,
        }
        for section in sections
        for entry in section.entries
    ]
