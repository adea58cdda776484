"""A comparison: a grid of runs in one folder, and the report on them."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from fedweave.conf.compose import compose_settings
from fedweave.conf.default_out import RUNS, numbered
from fedweave.conf.overrides import separate_text
from fedweave.datasets.description import describe, show
from fedweave.datasets.sources import listing_once, load_dataset
from fedweave.errors import RunError
from fedweave.experiments.folder import check_own, holding, in_first_free
from fedweave.experiments.grid import Cell, expand_grid, parse_grid
from fedweave.experiments.options import GridOptions
from fedweave.experiments.placement import place_run, with_stored_reading
from fedweave.experiments.sweep import Job, run_side_by_side
from fedweave.reports.entries import MANIFEST, Entry, Manifest
from fedweave.reports.formats import result_records
from fedweave.reports.report import write_report
from fedweave.reports.results import make_sections
from fedweave.server_app.tracking import log_table
from fedweave.settings.run import Settings


@listing_once()
def compare(overrides: Sequence[str]) -> None:
    options, for_runs = parse_grid(overrides)
    if given := separate_text(for_runs)[1].get("out"):
        _compare(options, for_runs, given)
    else:
        in_first_free(_default_folders(options, for_runs), partial(_compare, options, for_runs))


def _default_folders(options: GridOptions, for_runs: list[str]) -> Iterator[Path]:
    """Named by the command, so that the same command finds its runs again.

    Comparisons that differ only in their options share a folder, unless they run at the same time.
    """
    shared = Path(RUNS, f"compare-{_digest(sorted(for_runs))}").absolute()
    own = shared.with_name(f"{shared.name}-{_digest([options.strategies, options.seeds])}")
    if not own.exists():
        yield shared
    yield from numbered(own)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _compare(options: GridOptions, for_runs: list[str], folder: str | Path) -> None:
    for_runs = with_stored_reading([*for_runs, f"out={folder}"], folder)
    cells = list(expand_grid(options, for_runs))
    composed = [compose_settings(cell.overrides) for cell in cells]
    out = Path(composed[0].out)
    check_own(out, MANIFEST)
    sweep = [_place(cell, settings, out) for cell, settings in zip(cells, composed, strict=True)]
    for dataset in {repr(settings.dataset): settings.dataset for settings in composed}.values():
        show(describe(load_dataset(dataset), dataset))
    entries = [
        Entry(job.settings.out, cell.strategy, cell.seed, cell.axes, cell.candidate, job.refusal)
        for cell, job in zip(cells, sweep, strict=True)
    ]
    manifest = Manifest(entries, options.baseline, options.target)
    with holding(out, "comparison"):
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
