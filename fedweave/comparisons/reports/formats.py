"""Formats findings for a terminal, a page, Markdown and CSV, with every name as plain text."""

import html
import io
import re
from base64 import b64encode
from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from tabulate import tabulate

from fedweave import __version__
from fedweave.comparisons.reports.findings import Bold, Finding, Table
from fedweave.core.spreadsheets import write_rows


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f]", " ", text)


def _escape_markdown(text: str) -> str:
    plain = re.sub(r"([\\`*_\[\]<>|#&$~!])", r"\\\1", one_line(text))
    return f"**{plain}**" if isinstance(text, Bold) else plain


def _escape_html(text: str) -> str:
    plain = html.escape(one_line(text))
    return f"<strong>{plain}</strong>" if isinstance(text, Bold) else plain


def render(table: Table, style: str = "plain", escape: Callable[[str], str] = one_line) -> str:
    """Lay a table out in one of tabulate's styles. Cells stay text, as `1e3` and `007` must."""
    lines = [list(map(escape, line)) for line in (table.header, *table.rows)]
    aligns = ["left" if at < table.text_columns else "right" for at in range(len(table.header))]
    # tabulate widens every header by two characters, which a terminal cannot spare.
    header = [] if style == "plain" else lines.pop(0)
    return tabulate(lines, header, style, colalign=aligns if lines else None, disable_numparse=True)


def as_text(findings: list[Finding]) -> str:
    blocks = []
    for finding in findings:
        tables = map(render, finding.tables)
        blocks += [finding.title, *tables, finding.notes, finding.answer]  # the end stays in view
    return "\n\n".join(filter(None, blocks))


def as_html(findings: list[Finding], title: str, about: str) -> str:
    # Loaded only here: a Flower bundle holds this module, but not the template.
    jinja = Environment(
        loader=PackageLoader("fedweave.comparisons.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters["html"] = lambda table: Markup(render(table, "unsafehtml", _escape_html))
    jinja.filters["base64"] = lambda file: b64encode(file.read_bytes()).decode()
    page = jinja.get_template("report.html.jinja")
    return page.render(findings=findings, title=title, about=about, version=__version__)


def as_markdown(findings: list[Finding]) -> str:
    blocks = []
    for finding in findings:
        blocks.append(finding.title and f"## {_escape_markdown(finding.title)}")
        blocks += map(_escape_markdown, finding.answer.splitlines())
        for table in finding.tables:
            blocks.append(table.title and _escape_markdown(Bold(table.title)))
            blocks.append(render(table, "pipe", _escape_markdown))
        blocks += map(_escape_markdown, finding.notes.splitlines())
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_csv(records: list[dict[str, Any]]) -> str:
    output = io.StringIO()
    keys = list(dict.fromkeys(key for record in records for key in record))
    lines = [keys, *(map(record.get, keys) for record in records)]
    write_rows(output, lines)
    return output.getvalue()
