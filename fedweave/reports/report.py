"""Writes the files of a report, for `compare`, `report` and the studies."""

import importlib.util
import logging
from pathlib import Path

from fedweave.files import write_text
from fedweave.reports import formats
from fedweave.reports.findings import Finding
from fedweave.reports.results import Section
from fedweave.reports.tables import describe

PAGE = "report.html"
PLOTS = "figures"

log = logging.getLogger(__name__)


def write_report(sections: list[Section], out: Path) -> None:
    findings = list(map(describe, sections))
    write_text(out / "results.csv", formats.as_csv(formats.result_records(sections)))
    write_text(out / "results.md", formats.as_markdown(findings))
    write_text(out / "results.tex", formats.as_latex(findings))
    for earlier in (out / PLOTS).glob("[0-9]*-*"):
        if earlier.suffix in (".png", ".pdf"):
            earlier.unlink()  # it may show other settings
    if can_plot("matplotlib"):
        from fedweave.reports.drawing import save_plots
        from fedweave.reports.plots import plots_of

        for number, (section, finding) in enumerate(zip(sections, findings, strict=True), 1):
            finding.plots = save_plots(plots_of(section), out / PLOTS, prefix=f"{number}-")
    write_page(findings, out)


def write_page(findings: list[Finding], out: Path, about: str = "") -> None:
    """Write the page, and print what it says."""
    write_text(out / PAGE, formats.as_html(findings, out.name, about))
    print(*filter(None, [about, formats.as_text(findings), f"Report: {out / PAGE}"]), sep="\n\n")


def can_plot(*packages: str) -> bool:
    """Whether these packages of the `plots` extra are installed. Warns if they are not."""
    if missing := " and ".join(name for name in packages if not importlib.util.find_spec(name)):
        log.warning('The plots need %s. In the checkout, run: pip install ".[plots]"', missing)
    return not missing
