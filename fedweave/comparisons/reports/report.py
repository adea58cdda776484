"""Writes the files of a report, for `compare`, `report` and the studies."""

import csv
import importlib.util
import logging
from pathlib import Path

from fedweave.comparisons.reports import formats
from fedweave.comparisons.reports.answer import answers
from fedweave.comparisons.reports.entries import Manifest
from fedweave.comparisons.reports.findings import Finding
from fedweave.comparisons.reports.latex import as_latex, overview_as_latex
from fedweave.comparisons.reports.overview import overview
from fedweave.comparisons.reports.records import overview_records, result_records
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.sites import site_records
from fedweave.comparisons.reports.tables import describe
from fedweave.comparisons.reports.terminal import as_printed
from fedweave.core.files import write_text
from fedweave.store.comparisons import UNLISTED_FIGURE

PAGE = "report.html"
PLOTS = "figures"
CAPTIONS = "captions.csv"

log = logging.getLogger(__name__)


def write_report(scenarios: list[Scenario], manifest: Manifest, out: Path) -> None:
    findings = list(map(describe, scenarios))
    write_text(out / "results.csv", formats.as_csv(result_records(scenarios)))
    write_text(out / "results.md", formats.as_markdown(findings))
    write_text(out / "results.tex", as_latex(findings))
    whole, answer = overview(scenarios, marks=manifest.baseline is not None), answers(scenarios)
    write_text(out / "table.csv", formats.as_csv(overview_records(scenarios)))
    summary = Finding("", "", [whole.flat()], whole.caption)
    write_text(out / "table.md", formats.as_markdown([summary]))
    write_text(out / "table.tex", overview_as_latex(whole))
    (out / "sites.csv").unlink(missing_ok=True)
    if sites := site_records(scenarios):
        write_text(out / "sites.csv", formats.as_csv(sites))

    if len(findings) == 1:
        findings[0].answer, findings[0].title = "", "Details"
    plots = list(_draw(scenarios, out / PLOTS).items())
    summary.answer, summary.main_plots, summary.plots = answer, dict(plots[:1]), dict(plots[1:])
    write_text(out / PAGE, formats.as_html([summary, *findings], out.name, ""))
    print(as_printed(scenarios, whole, answer), f"Report: {out / PAGE}", sep="\n\n")


def _draw(scenarios: list[Scenario], folder: Path) -> dict[Path, str]:
    _remove_earlier(folder)
    if not can_plot("matplotlib"):
        return {}
    from fedweave.comparisons.reports.drawing import IN_PRINT, save_plots
    from fedweave.comparisons.reports.plots import plots_of

    plots = save_plots(plots_of(scenarios), folder, font_size=IN_PRINT)
    if plots:
        lines = [{"figure": png.stem, "caption": caption} for png, caption in plots.items()]
        write_text(folder / CAPTIONS, formats.as_csv(lines))
    return plots


def _remove_earlier(folder: Path) -> None:
    """Delete the figures of an earlier report, which may show other runs, and no other file."""
    own: set[str] = set()
    if (listing := folder / CAPTIONS).exists():
        lines = csv.DictReader(listing.read_text("utf-8-sig", "replace").splitlines())
        names = (line["figure"] for line in lines if lines.fieldnames == ["figure", "caption"])
        own = {name + suffix for name in names for suffix in (".png", ".pdf", ".csv")}
    for file in folder.glob("*"):
        if file.name in own or UNLISTED_FIGURE.fullmatch(file.name):
            file.unlink()
    if own:
        listing.unlink()


def write_page(findings: list[Finding], out: Path, about: str = "") -> None:
    """Write the page, and print what it says."""
    write_text(out / PAGE, formats.as_html(findings, out.name, about))
    print(*filter(None, [about, formats.as_text(findings), f"Report: {out / PAGE}"]), sep="\n\n")


def can_plot(*packages: str, quietly: bool = False) -> bool:
    """Say whether these packages of the `plots` extra are installed, and warn if not."""
    for library in ("matplotlib", "fontTools"):  # which tell of their caches, from the import on
        logging.getLogger(library).setLevel(logging.ERROR)
    missing = " and ".join(name for name in packages if not importlib.util.find_spec(name))
    if missing and not quietly:
        log.warning('The plots need %s. In the checkout, run: pip install ".[plots]"', missing)
    return not missing
