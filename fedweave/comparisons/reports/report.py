"""Writes the files of a report, for `compare`, `report` and the studies."""

import importlib.util
import logging
from pathlib import Path

from fedweave.comparisons.reports import formats
from fedweave.comparisons.reports.answer import answer
from fedweave.comparisons.reports.entries import Manifest
from fedweave.comparisons.reports.findings import Finding
from fedweave.comparisons.reports.latex import as_latex, overview_as_latex
from fedweave.comparisons.reports.overview import Overview, overview, overview_records
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.sites import site_records
from fedweave.comparisons.reports.tables import describe
from fedweave.core.files import write_text

PAGE = "report.html"
PLOTS = "figures"

log = logging.getLogger(__name__)


def write_report(scenarios: list[Scenario], manifest: Manifest, out: Path) -> None:
    display = manifest.display
    findings = [describe(scenario, display) for scenario in scenarios]
    write_text(out / "results.csv", formats.as_csv(formats.result_records(scenarios)))
    write_text(out / "results.md", formats.as_markdown(findings))
    write_text(out / "results.tex", as_latex(findings))
    costs = bool(manifest.target) or any(each.varies_communication for each in scenarios)
    whole = overview(scenarios, display, manifest.baseline is not None, costs)
    write_text(out / "table.csv", formats.as_csv(overview_records(scenarios, display)))
    write_text(
        out / "table.md", formats.as_markdown([Finding("", "", [whole.flat()], whole.caption)])
    )
    write_text(out / "table.tex", overview_as_latex(whole))
    (out / "sites.csv").unlink(missing_ok=True)
    if sites := site_records(scenarios):
        write_text(out / "sites.csv", formats.as_csv(sites))
    _draw(scenarios, findings, out / PLOTS)
    write_page([_opening(scenarios, whole), *findings] if len(scenarios) > 1 else findings, out)


def _opening(scenarios: list[Scenario], whole: Overview) -> Finding:
    """Sum up a report on several scenarios."""
    answers = ((scenario.title, answer(scenario).replace("\n", " ")) for scenario in scenarios)
    lines = (f"{title}: {text}" for title, text in answers if text)
    return Finding("All settings", "\n".join(lines), [whole.flat()], whole.caption)


def _draw(scenarios: list[Scenario], findings: list[Finding], folder: Path) -> None:
    for earlier in folder.glob("[0-9]*-*"):
        if earlier.suffix in (".png", ".pdf"):
            earlier.unlink()  # it may show other settings
    if can_plot("matplotlib"):
        from fedweave.comparisons.reports.drawing import save_plots
        from fedweave.comparisons.reports.plots import plots_of

        for number, (scenario, finding) in enumerate(zip(scenarios, findings, strict=True), 1):
            finding.plots = save_plots(plots_of(scenario), folder, prefix=f"{number}-")


def write_page(findings: list[Finding], out: Path, about: str = "") -> None:
    """Write the page, and print what it says."""
    write_text(out / PAGE, formats.as_html(findings, out.name, about))
    print(*filter(None, [about, formats.as_text(findings), f"Report: {out / PAGE}"]), sep="\n\n")


def can_plot(*packages: str, quietly: bool = False) -> bool:
    """Say whether these packages of the `plots` extra are installed, and warn if not."""
    missing = " and ".join(name for name in packages if not importlib.util.find_spec(name))
    if missing and not quietly:
        log.warning('The plots need %s. In the checkout, run: pip install ".[plots]"', missing)
    return not missing
