"""A comparison: a grid of runs in one folder, and the report on them."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from fedweave.conf.compose import compose_settings
from fedweave.conf.overrides import separate_text
from fedweave.datasets.sources import listing_once
from fedweave.errors import RunError, UsageError
from fedweave.experiments.grid import Cell, expand_grid, parse_grid
from fedweave.experiments.placement import place_run, with_stored_reading
from fedweave.experiments.sweep import Job, run_side_by_side
from fedweave.files import locked
from fedweave.reports.entries import MANIFEST, Entry, Manifest
from fedweave.reports.formats import result_records
from fedweave.reports.report import write_report
from fedweave.reports.results import make_sections
from fedweave.run_folder import RunFolder
from fedweave.server_app.tracking import log_table
from fedweave.settings.run import Settings


@listing_once()
def compare(overrides: Sequence[str]) -> None:
    options, for_runs = parse_grid(overrides)
    # Named by the command, so that the same command finds its runs again.
    digest = hashlib.sha256(repr(sorted(for_runs)).encode()).hexdigest()[:8]
    for_runs = [f"out=runs/compare-{digest}", *for_runs]
    if given := separate_text(for_runs)[1]["out"]:
        for_runs = with_stored_reading(for_runs, given)
    cells = list(expand_grid(options, for_runs))
    composed = [compose_settings(cell.overrides) for cell in cells]
    out = Path(composed[0].out)
    if not (out / MANIFEST).exists():
        RunFolder(out).check_unused()
    sweep = [_place(cell, settings, out) for cell, settings in zip(cells, composed, strict=True)]
    entries = [
        Entry(job.settings.out, cell.strategy, cell.seed, cell.axes, cell.candidate, job.refusal)
        for cell, job in zip(cells, sweep, strict=True)
    ]
    manifest = Manifest(entries, options.baseline, options.target)

    RunFolder(out).make()
    if not (out / MANIFEST).exists():
        manifest.save(out)  # first, so that a kill cannot leave a folder that looks foreign
    with locked(out / ".lock", UsageError(f"{out} is in use by a comparison that is still going.")):
        manifest.save(out)
        failures = run_side_by_side(sweep, options.jobs)
        print()
        sections = make_sections(Manifest.load(out))
        log_table(sweep[0].settings.wandb, out, result_records(sections))
        write_report(sections, out)
    if failures:
        raise RunError(f"{failures} of {len(sweep)} runs failed.")


def _place(cell: Cell, settings: Settings, out: Path) -> Job:
    wandb = settings.wandb.model_copy(update={"group": settings.wandb.group or out.name})
    grouped = settings.model_copy(update={"wandb": wandb})
    return Job(str(cell), *place_run(grouped, out / "runs", cell.overrides, bool(cell.candidate)))
