"""Runs a comparison, which is a grid of runs in one folder, and reports on it."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedweave.comparisons.execution import Execution
from fedweave.comparisons.folder import check_own, holding, in_first_free
from fedweave.comparisons.grid import Cell, expand_grid, expand_trials, parse_grid
from fedweave.comparisons.growth import carry_on
from fedweave.comparisons.options import KEPT, GridOptions
from fedweave.comparisons.placement import Place, Placer
from fedweave.comparisons.reports.arrangement import arrange
from fedweave.comparisons.reports.asked import check_before_runs, check_logged, check_spelling
from fedweave.comparisons.reports.entries import MANIFEST, Entry, Manifest
from fedweave.comparisons.reports.names import strategy_of, title_of
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.records import result_records
from fedweave.comparisons.reports.report import write_report
from fedweave.comparisons.reports.results import make_scenarios
from fedweave.comparisons.reports.tuning import chosen_entries
from fedweave.comparisons.request import Request
from fedweave.comparisons.sweep import Job, run_side_by_side
from fedweave.conf.compose import compose_settings
from fedweave.conf.default_out import RUNS, numbered
from fedweave.conf.overrides import separate_text
from fedweave.core.metrics import TASKS
from fedweave.core.settings.run import Settings
from fedweave.datasets.description import describe, show
from fedweave.datasets.loading import listing_once, load_dataset
from fedweave.errors import DamagedFileError, RunError, UsageError
from fedweave.server_app.tracking import log_table
from fedweave.store.run_folder import RunFolder


class PlacedCell(NamedTuple):
    cell: Cell
    place: Place

    @property
    def entry(self) -> Entry:
        cell, out = self.cell, self.place.settings.out
        return Entry(
            out, cell.strategy, cell.seed, cell.axes, cell.candidate, self.place.refusal, cell.fold
        )


@listing_once()
def compare(overrides: Sequence[str]) -> Path:
    """Run the comparison that the overrides describe, and return its folder."""
    options, for_runs = parse_grid(overrides)
    execution, for_runs = Execution.take_from(for_runs)
    if execution.launcher and options.jobs:
        raise UsageError(f"jobs is for runs on this machine, and these go to {execution.launcher}.")
    if given := separate_text(for_runs)[1].get("out"):
        return _compare(options, execution, for_runs, [], given)
    # The same command with other rounds, or with its data elsewhere, has another folder.
    others = sorted(runs.parent for runs in Path(RUNS).absolute().glob("compare-*/runs"))
    work = partial(_compare, options, execution, for_runs, others)
    return in_first_free(_default_folders(options, for_runs), work)


def _default_folders(options: GridOptions, for_runs: list[str]) -> Iterator[Path]:
    """Name the folder by the command, so that the same command finds its runs again.

    Comparisons that differ only in their options share a folder, unless they run at the same time.
    """
    shared = Path(RUNS, f"compare-{_digest(sorted(for_runs))}").absolute()
    own = shared.with_name(f"{shared.name}-{_digest([options.strategies, options.seeds])}")
    if not own.exists():
        yield shared
    yield from numbered(own)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _compare(
    options: GridOptions,
    execution: Execution,
    for_runs: list[str],
    others: list[Path],
    folder: str | Path,
) -> Path:
    """Run the comparison in `folder`. `others` are further ones, whose runs may be copied."""
    for_runs, asked = [*for_runs, f"out={folder}"], options
    options, defaults = asked.keeping(_stored_defaults(RunFolder(folder).path))
    tried = expand_trials(options, for_runs)
    cells = [*tried, *expand_grid(options, for_runs)]
    composed = [compose_settings(cell.overrides) for cell in cells]
    _check_tuning(cells, composed)
    out = Path(composed[0].out)
    check_own(out, MANIFEST)
    placer = Placer(out, others, trains_here=not execution.launcher)
    requests = placer.defaults.apply(
        [
            Request.of(_grouped(each, out), cell.overrides)
            for cell, each in zip(cells, composed, strict=True)
        ]
    )
    places = [
        placer.place(request, validated_for=_use_of_validation(cell, options))
        for cell, request in zip(cells, requests, strict=True)
    ]
    for dataset in {repr(each.settings.dataset): each.settings.dataset for each in places}.values():
        show(describe(load_dataset(dataset), dataset))
    show([*_kept_options(asked, options), *placer.defaults.remarks()])
    runs = [PlacedCell(*pair) for pair in zip(cells, places, strict=True)]
    trials, in_full = runs[: len(tried)], runs[len(tried) :]
    manifest = Manifest(
        [run.entry for run in in_full],
        options.baseline,
        options.target,
        _display(options, runs),
        options.metric,
        [run.entry for run in trials],
        options.round,
        defaults,
    )
    arrange(manifest)  # which refuses a wrong baseline or rows
    task, *more = {TASKS.get(each.task or "") for each in composed}
    check_before_runs(options, options.target, manifest.entries, None if more else task)
    halves = (half for each in composed for half in (each.strategy.server, each.strategy.client))
    if all(half.startswith("fedweave.") for half in halves):  # a user's own may log any name
        check_spelling(options, manifest.entries)
    show(_refusals(runs))
    with holding(out, "comparison"):
        manifest.save(out)
        placer.catalogue.save()
        failures, count = _run_all(trials, in_full, out, options.jobs, execution)
        _with_errors(manifest, failures).save(out)
        print()
        scenarios = make_scenarios(manifest := Manifest.load(out))
        log_table(places[0].settings.wandb, out, result_records(scenarios))
        write_report(scenarios, manifest, out)
    if failures:
        raise RunError(f"{len(failures)} of {count} runs failed.")
    check_logged(options, scenarios)  # only now is it known what they log
    return out


def _display(options: GridOptions, runs: list[PlacedCell]) -> Display:
    """Add today's titles to the names, since a reused run has the one that it began with."""
    titles = {strategy_of(cell.strategy): title_of(place.settings.strategy) for cell, place in runs}
    names = {name: title for name, title in titles.items() if title} | (options.names or {})
    return Display.model_validate(options.display | {"names": names or None})


def _use_of_validation(cell: Cell, options: GridOptions) -> str:
    if cell.candidate:
        return f"Tuning {cell.strategy}"
    return "target=baseline" if options.target == "baseline" else ""


def _refusals(runs: list[PlacedCell]) -> list[str]:
    """Say which rows are refused, once for all their seeds and folds."""
    lines = (f"{cell.name} will not run: {place.refusal}" for cell, place in runs if place.refusal)
    return list(dict.fromkeys(lines))


def _check_tuning(cells: Sequence[Cell], composed: Sequence[Settings]) -> None:
    for cell, settings in zip(cells, composed, strict=True):
        if cell.candidate and settings.privacy.is_on:
            raise UsageError(
                f"Tuning would choose {cell.candidate} for {cell.strategy} by exact validation "
                f"counts, which {settings.privacy.key} does not cover. Tune on public data, or "
                "sweep the key for all strategies, which chooses nothing."
            )


def _stored_defaults(out: Path) -> dict[str, Any]:
    with suppress(DamagedFileError):  # this command writes it anew
        return Manifest.load(out).defaults if os.path.isfile(out / MANIFEST) else {}  # noqa: PTH113 (Path raises on a long name)
    return {}


def _kept_options(asked: GridOptions, options: GridOptions) -> list[str]:
    kept = [key for key in KEPT if getattr(asked, key) != getattr(options, key)]
    typed = [re.sub(r"[' ]", "", f"{key}={getattr(options, key)}") for key in kept]
    return [f"This comparison keeps {' '.join(typed)}, as it began."] if kept else []


def _grouped(settings: Settings, out: Path) -> Settings:
    """Put a run in the comparison's wandb group, whose name does not give the folder's away."""
    group = settings.wandb.group or f"comparison-{_digest(str(out.absolute()))}"
    wandb = settings.wandb.model_copy(update={"group": group})
    return settings.model_copy(update={"wandb": wandb})


def _with_errors(manifest: Manifest, failures: dict[str, str]) -> Manifest:
    """Record the errors of the runs that failed before they had a folder to record them in."""

    def noted(entry: Entry) -> Entry:
        is_unrecorded = entry.path in failures and not entry.folder.summary.exists()
        return replace(entry, refusal=failures[entry.path]) if is_unrecorded else entry

    entries, trials = (list(map(noted, each)) for each in (manifest.entries, manifest.trials))
    return replace(manifest, entries=entries, trials=trials)


def _run_all(
    trials: list[PlacedCell],
    runs: list[PlacedCell],
    out: Path,
    jobs: int | None,
    execution: Execution,
) -> tuple[dict[str, str], int]:
    """Run the trials and then the choices. Return the errors by folder, and the number of runs."""
    failures = {}
    if trials:
        # Until the trials have ended, some candidate stands in for each choice.
        later = [run.place.settings for run in _chosen(runs, out)]
        failures = run_side_by_side(_start(trials), jobs, "trials", later, execution)
        runs = _chosen(runs, out)
    failures |= run_side_by_side(_start(runs), jobs, "runs", (), execution)
    return failures, len(trials) + len(runs)


def _chosen(runs: list[PlacedCell], out: Path) -> list[PlacedCell]:
    choices = {entry.contest: entry.candidate for entry in chosen_entries(Manifest.load(out))}
    return [run for run in runs if run.cell.candidate == choices[run.entry.contest]]


def _start(runs: list[PlacedCell]) -> list[Job]:
    """Let new runs begin where stored ones ended, and say which do not."""
    remarks: Counter[str] = Counter()
    for place in (run.place for run in runs):
        folder = RunFolder(place.settings.out)
        if place.refusal or folder.path.exists():
            continue
        if reason := carry_on(place.beginnings, place.settings):
            remarks[f"will start again from round 1, since {reason}"] += 1
        elif folder.is_finished():
            remarks["will be copied from another comparison."] += 1
        elif folder.path.exists():
            remarks["will carry on from runs with fewer rounds."] += 1
        elif place.not_reused:
            remarks[f"will be run again, since {place.not_reused}."] += 1
    show([f"{count} of the runs {remark}" for remark, count in remarks.items()])
    return [
        Job(str(cell), place.settings, place.digests, place.refusal, place.split_of)
        for cell, place in runs
    ]
