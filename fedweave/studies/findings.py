"""What a study found, and how that is written out: CSV files, pictures and a page."""

import importlib.util
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from fedweave.files import write_text
from fedweave.reports.formats import aligned, records_as_csv
from fedweave.reports.page import html_figure, html_page, html_table
from fedweave.reports.report import PAGE
from fedweave.reports.tables import NOTHING, Table
from fedweave.studies.records import Records

if TYPE_CHECKING:
    from fedweave.reports.plots import Picture

INTERVALS = "± gives the 95% interval over seeds, and * marks a paired difference that excludes 0."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    table: Table
    note: str = ""


def number(value: float, form: str) -> str:
    return NOTHING if math.isnan(value) else format(value, form)


def write_records(out: Path, **files: Records) -> None:
    for name, records in files.items():
        if records:
            write_text(out / f"{name}.csv", records_as_csv(records))


def as_text(finding: Finding) -> str:
    parts = [finding.question, finding.answer, "", aligned(finding.table), finding.note]
    return "\n".join(parts).strip()


def write_findings(
    out: Path, about: str, findings: list[Finding], draw: Callable[[], Iterator["Picture"]]
) -> None:
    """`draw` is only called if matplotlib is there."""
    body = [f"<p>{escape(about)}</p>"]
    for finding in findings:
        body += [
            f"<h2>{escape(finding.question)}</h2>",
            f'<p class="verdict">{escape(finding.answer)}</p>',
            html_table(finding.table),
            f'<p class="note">{escape(finding.note)}</p>',
        ]
    body += (html_figure(*picture) for picture in _save_pictures(draw, out / "figures"))
    write_text(out / PAGE, html_page(out.name, body))
    print(f"\n{about}", *map(as_text, findings), f"Report: {out / PAGE}", sep="\n\n")


def _save_pictures(
    draw: Callable[[], Iterator["Picture"]], folder: Path
) -> Iterator[tuple[str, bytes]]:
    if not importlib.util.find_spec("matplotlib"):
        log.warning('The pictures need matplotlib. In the checkout, run: pip install ".[plots]"')
        return
    from matplotlib import style

    from fedweave.reports.plots import STYLE

    folder.mkdir(exist_ok=True)
    with style.context(["default", STYLE, {"font.size": 9}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for picture in draw():
            yield picture.caption, picture.save(folder / f"{picture.name}.png")
