"""Writes all the files of a report."""

import importlib.util
import logging
import warnings
from pathlib import Path

from fedweave.files import write_text
from fedweave.reports import formats
from fedweave.reports.page import render_page
from fedweave.reports.results import Section

PAGE = "report.html"

log = logging.getLogger(__name__)


def write_report(sections: list[Section], out: Path) -> None:
    write_text(out / "results.csv", formats.as_csv(sections))
    write_text(out / "results.md", formats.as_markdown(sections))
    write_text(out / "results.tex", formats.as_latex(sections))
    write_text(out / PAGE, render_page(out.name, sections, _draw(sections, out / "figures")))
    print(f"{formats.as_text(sections)}\n\nReport: {out / PAGE}")


def _draw(sections: list[Section], folder: Path) -> list[list[tuple[str, bytes]]]:
    """Save each section's pictures as PDF and PNG, and return their captions and the PNG files."""
    for earlier in (*folder.glob("[0-9]*-*.png"), *folder.glob("[0-9]*-*.pdf")):
        earlier.unlink()  # it may show other settings
    drawn: list[list[tuple[str, bytes]]] = [[] for _ in sections]
    if not importlib.util.find_spec("matplotlib"):
        log.warning('The pictures need matplotlib. In the checkout, run: pip install ".[plots]"')
        return drawn
    from matplotlib import style

    from fedweave.reports.plots import STYLE, pictures_of

    folder.mkdir(exist_ok=True)
    with style.context(["default", STYLE]), warnings.catch_warnings():
        # A name may be in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for number, section in enumerate(sections):
            for picture in pictures_of(section):
                png = folder / f"{number + 1}-{picture.name}.png"
                drawn[number].append((picture.caption, picture.save(png)))
    return drawn
