"""Formats findings and the overview as LaTeX, in which every name stays plain text."""

from itertools import groupby

from fedweave.comparisons.reports.findings import Bold, Finding
from fedweave.comparisons.reports.formats import one_line, render
from fedweave.comparisons.reports.overview import Overview

ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "±": r"$\pm$", "–": "--", "×": r"$\times$", "α": r"$\alpha$"}
    | {"ε": r"$\varepsilon$", "δ": r"$\delta$"}
)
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
    plain = one_line(text).translate(ESCAPES)
    return rf"\textbf{{{plain}}}" if isinstance(text, Bold) else plain


def as_latex(findings: list[Finding]) -> str:
    lines = [f"% Needs {PACKAGES}."]
    for finding in findings:
        caption = f"{finding.title}. {finding.notes}" if finding.title else finding.notes
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{escape(caption)}}}"]
        for table in finding.tables:
            # tabulate's own booktabs style would leave |, [ and * to be read as LaTeX.
            tabular = render(table, "latex_raw", escape)
            for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
                tabular = tabular.replace(r"\hline", rule, 1)
            if table.title:
                lines.append(escape(Bold(table.title)) + r"\par\smallskip")
            lines += [SHRINK_TO_FIT, tabular + r"}\par\medskip"]
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"


def overview_as_latex(overview: Overview) -> str:
    lines = [*OPENING, r"\begin{table}", r"\centering", rf"\caption{{{escape(overview.caption)}}}"]
    lines += [rf"\label{{{overview.label}}}", r"\smallskip", SHRINK_TO_FIT]
    lines += [rf"\begin{{tabular}}{{l{'c' * len(overview.headings)}}}", r"\toprule"]
    for level in range(1, len(overview.headings[0])):
        lines += _group_headings([heading[:level] for heading in overview.headings])
    lines.append(_row(["Strategy", *(heading[-1] for heading in overview.headings)]))
    for block in filter(None, [overview.rows, overview.references]):
        lines += [r"\midrule", *map(_row, block)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", CLOSING]) + "\n"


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
