"""Formats findings and the overview as LaTeX, in which every name stays plain text."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby

from fedweave.comparisons.reports.findings import Bold, Finding
from fedweave.comparisons.reports.formats import render
from fedweave.comparisons.reports.latex_text import as_plain_latex
from fedweave.comparisons.reports.overview import Overview

LONGEST_CAPTION = 1300  # characters; LaTeX first sets it on one line, whose width has a limit
WIDEST_IN_COLUMN = 70  # characters, which shrink to about 7 points in a paper's column
PACKAGES = r"\usepackage{booktabs,graphicx}"
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
# Only a class defines \section, so without one the file is being compiled on its own.
OPENING = (
    rf"% Compile this file as it is, or \input it into a document that has {PACKAGES}.",
    rf"\ifdefined\section\else\documentclass{{article}}{PACKAGES}\begin{{document}}"
    r"\def\fedweaveEnd{\end{document}}\fi",
)
CLOSING = r"\csname fedweaveEnd\endcsname"


def escape(text: str) -> str:
    plain = as_plain_latex(text)
    return rf"\textbf{{{plain}}}" if isinstance(text, Bold) else plain


def as_latex(findings: list[Finding]) -> str:
    lines = [f"% Needs {PACKAGES}."]
    for finding in findings:
        caption, more = _caption(f"{finding.title}. " * bool(finding.title) + finding.notes)
        kind = _environment(*([table.header, *table.rows] for table in finding.tables))
        lines += [rf"\begin{{{kind}}}", r"\centering\small", caption]
        for table in finding.tables:
            # tabulate's own booktabs style would leave |, [ and * to be read as LaTeX.
            tabular = render(table, "latex_raw", escape)
            for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
                tabular = tabular.replace(r"\hline", rule, 1)
            if table.title:
                lines.append(escape(Bold(table.title)) + r"\par\smallskip")
            lines += [SHRINK_TO_FIT, tabular + r"}\par\medskip"]
        lines += [*more, rf"\end{{{kind}}}"]
    return "\n".join(lines) + "\n"


def overview_as_latex(overview: Overview) -> str:
    caption, more = _caption(overview.caption)
    header = ["Strategy", *(heading[-1] for heading in overview.headings)]
    kind = _environment([header, *overview.flat().rows])
    lines = [*OPENING, rf"\begin{{{kind}}}", r"\centering", caption]
    lines += [rf"\label{{{overview.label}}}", r"\smallskip", SHRINK_TO_FIT]
    lines += [rf"\begin{{tabular}}{{l{'c' * len(overview.headings)}}}", r"\toprule"]
    for level in range(1, len(overview.headings[0])):
        lines += _group_headings([heading[:level] for heading in overview.headings])
    lines.append(_row(header))
    for block in filter(None, overview.blocks):
        lines += [r"\midrule", *map(_row, block)]
    lines += [r"\bottomrule", r"\end{tabular}}", *more, rf"\end{{{kind}}}", CLOSING]
    return "\n".join(lines) + "\n"


def _environment(*tables: Sequence[Sequence[str]]) -> str:
    """Span both columns of a page, where one would shrink a table until it cannot be read."""

    def width(table: Sequence[Sequence[str]]) -> int:
        return sum(max(map(len, column)) + 2 for column in zip(*table, strict=True))

    return "table*" if max(map(width, tables), default=0) > WIDEST_IN_COLUMN else "table"


def _caption(text: str) -> tuple[str, list[str]]:
    """Return the caption, and the lines that go below the table if it is too long for one."""
    # A character that the font lacks prints as its code point.
    ends = list(accumulate(1 if each.isascii() else len("[U+1F642]") for each in text))
    if (cut := bisect_right(ends, LONGEST_CAPTION)) < len(text):
        cut = text.rfind(". ", 0, cut) + 1 or cut
    rest = [r"\par\smallskip", escape(text[cut:])] if text[cut:] else []
    return rf"\caption{{{escape(text[:cut])}}}", rest


def _group_headings(groups: list[tuple[str, ...]]) -> list[str]:
    """Write a row with a heading over each group of columns, and the rules below it."""
    cells, rules, first = [""], "", 2
    for group, columns in groupby(groups):
        width = len(list(columns))
        cells.append(rf"\multicolumn{{{width}}}{{c}}{{{escape(group[-1])}}}")
        rules += rf"\cmidrule(lr){{{first}-{first + width - 1}}}"
        first += width
    return [" & ".join(cells) + r" \\", rules]


def _row(cells: list[str]) -> str:
    return " & ".join(map(escape, cells)) + r" \\"
