"""`fedweave compare`."""

import hashlib
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedweave.conf.compose import compose_settings
from fedweave.conf.grid import Cell, GridOptions, expand_grid
from fedweave.errors import RunError, UsageError
from fedweave.experiments.sweep import is_finished, place_run, run_side_by_side
from fedweave.reports.entries import MANIFEST, Entry, Manifest
from fedweave.reports.formats import result_records
from fedweave.reports.report import write_report
from fedweave.reports.results import make_sections
from fedweave.run_folder import RunFolder
from fedweave.server_app.tracking import log_table
from fedweave.settings.run import Settings


def main(arguments: Namespace) -> None:
    options, words = GridOptions.take_from(arguments.overrides)
    # Named by the command, so that the same command finds its runs again.
    default_out = "runs/compare-" + hashlib.sha256(repr(sorted(words)).encode()).hexdigest()[:8]
    cells = list(expand_grid(options, [f"out={default_out}", *words]))
    composed = [compose_settings(cell.overrides) for cell in cells]
    out = Path(composed[0].out)
    if not (out / MANIFEST).exists():
        RunFolder(out).check_unused()
    entries, runs = _place(cells, composed, out)
    manifest = Manifest(entries, options.baseline, options.target)
    with _claiming(out, manifest):
        failures = _run_unfinished(entries, runs, options.jobs)
        sections = make_sections(Manifest.load(out))
        log_table(runs[0].wandb, out, result_records(sections))
        write_report(sections, out)
    if failures:
        raise RunError(f"{failures} of {len(entries)} runs failed.")


def _place(
    cells: list[Cell], composed: list[Settings], out: Path
) -> tuple[list[Entry], list[Settings]]:
    entries, runs = [], []
    for cell, settings in zip(cells, composed, strict=True):
        grouped = settings.wandb.model_copy(update={"group": settings.wandb.group or out.name})
        placed, refusal = place_run(
            settings.model_copy(update={"wandb": grouped}),
            out / "runs",
            tuned=bool(cell.candidate),
            words=cell.overrides,
        )
        entries.append(
            Entry(placed.out, cell.strategy, cell.seed, cell.axes, cell.candidate, refusal)
        )
        runs.append(placed)
    return entries, runs


@contextmanager
def _claiming(out: Path, manifest: Manifest) -> Iterator[None]:
    RunFolder(out).make()
    if not (out / MANIFEST).exists():
        manifest.save(out)  # first, so that a kill cannot leave a folder that looks foreign
    try:
        with FileLock(out / ".lock", timeout=0):
            manifest.save(out)
            yield
    except Timeout:
        raise UsageError(f"{out} is in use by a comparison that is still going.") from None
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command carries on from here.") from None


def _run_unfinished(entries: list[Entry], runs: list[Settings], jobs: int | None) -> int:
    """Return the number of failures. Shows no test accuracy, since some runs are candidates."""
    refused = sum(bool(entry.refusal) for entry in entries)
    to_do = {
        settings.out: (entry, settings)
        for entry, settings in zip(entries, runs, strict=True)
        if not entry.refusal and not is_finished(settings)
    }
    print(f"{len(entries)} runs, of which {len(to_do)} are to do.", flush=True)
    failures = 0
    with closing(run_side_by_side([settings for _, settings in to_do.values()], jobs)) as ended:
        for number, (settings, error) in enumerate(ended, start=1):
            entry = to_do[settings.out][0]
            axes = (f"{key}={value}" for key, value in entry.axes.items())
            label = " ".join(
                filter(None, [entry.strategy, entry.candidate, *axes, f"seed={entry.seed}"])
            )
            print(
                f"[{number}/{len(to_do)}] {label}: {f'failed: {error}' if error else 'done'}",
                flush=True,
            )
            failures += bool(error)
    print()
    return refused + failures
