"""Trains the runs of a `--multirun`. After a stop, the same command carries on."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedweave.comparisons.catalogue import Catalogue
from fedweave.comparisons.execution import Execution
from fedweave.comparisons.kept_defaults import KeptDefaults
from fedweave.comparisons.marker import Marker
from fedweave.comparisons.request import Request
from fedweave.comparisons.sweep import announce, is_finished, telling_of_ends
from fedweave.core.settings.run import Settings
from fedweave.datasets.description import show
from fedweave.engines.launch import check_new, execute, prepare_new, prepare_resume
from fedweave.errors import FedweaveError, RunError, UsageError
from fedweave.server_app.plan import Plan, make_plan, validate_new_run
from fedweave.server_app.progress import describe_accuracy
from fedweave.store.digests import code_digests, first_change
from fedweave.store.locations import INPUT_KEYS
from fedweave.store.pruning import is_pruned
from fedweave.store.run_folder import RunFolder

MAY_CHANGE = ("engine", "device", "cuda", "wandb")  # when a multirun is carried on


def run_all(runs: Sequence[tuple[list[str], Settings]], out: Path, execution: Execution) -> None:
    """Train the runs in turn where their progress shows, or in jobs, and print a table.

    Each run comes as its overrides and the settings that they compose.
    """
    marker = Marker(out, "multirun", f"{len(runs)} runs", {})
    marker.check()
    catalogue = Catalogue(RunFolder(out).path)
    requests = [Request.of(settings, overrides) for overrides, settings in runs]
    _check_same_runs(requests, catalogue, marker)
    requests = (defaults := KeptDefaults(catalogue.stored.values())).apply(requests)
    for request in requests:
        execution.check(request.settings)
        if not RunFolder(request.settings.out).config.exists():
            # A login node has no GPU, so the engine is for a job to check.
            (validate_new_run if execution.launcher else check_new)(request.settings)
        catalogue.claim(request, code_digests(request.values))  # a resume checks the data
    show(defaults.remarks())
    common = set(runs[0][0]).intersection(*(overrides for overrides, _ in runs))
    labels = [" ".join(each for each in overrides if each not in common) for overrides, _ in runs]
    with marker.claiming():
        catalogue.save()
        outcomes = _outcomes([request.settings for request in requests], labels, execution)
    for label, outcome in zip(labels, outcomes, strict=True):
        print(f"{label:{max(map(len, labels))}}  {outcome}")
    if failures := outcomes.count("failed"):
        raise RunError(f"{failures} of {len(runs)} runs failed.")


def _check_same_runs(requests: list[Request], catalogue: Catalogue, marker: Marker) -> None:
    """Refuse if a run that has begun was asked for with other settings, or had other code."""
    for request in requests:
        if not (run := catalogue.stored.get(RunFolder(request.settings.out).path)):
            continue
        if conflicts := run.conflicts(request):
            raise marker.refusal(f": its run {run.folder.path.name} differs in {min(conflicts)}")
        if changed := first_change(run.digests, code_digests(run.values)):
            raise _changed(changed, run.folder)


def _changed(name: str, folder: RunFolder) -> UsageError:
    return UsageError(f"{name} has changed since {folder.path} began. Choose another folder.")


def _outcomes(runs: list[Settings], labels: list[str], execution: Execution) -> list[str]:
    work = {run.out: partial(_error_of, run, execution) for run in runs}
    errors: dict[str, str] = {}
    if execution.launcher and (to_do := [run.out for run in runs if not is_finished(run)]):
        announce(len(runs), len(to_do))
        named = {run.out: label for run, label in zip(runs, labels, strict=True)}
        tell = telling_of_ends({out: named[out] for out in to_do})
        errors = execution.launcher.run({out: work.pop(out) for out in to_do}, tell)
        print()
    for out, train in work.items():
        if error := train():
            print(f"Error: {error}", file=sys.stderr)
            errors[out] = error
        print()
    return ["failed" if r.out in errors else describe_accuracy(RunFolder(r.out)) for r in runs]


def _error_of(settings: Settings, execution: Execution) -> str:
    try:
        if plan := _plan_to_train(settings):
            execute(plan)
            execution.tidy(settings)
    except FedweaveError as error:
        return str(error)
    return ""


def _plan_to_train(settings: Settings) -> Plan | None:
    """Create or reopen a run. A finished one has no plan, and is refused if its data changed."""
    folder = RunFolder(settings.out)
    if not folder.config.exists():
        return prepare_new(settings)
    if faults := folder.known_faults():
        raise UsageError(
            f"{folder.path} has a wrong result: {faults[0]}. Delete it to run it again."
        )
    now, stored = settings.as_dict(), folder.read_settings().as_dict()
    moved = _moved_files(stored, now)
    if not folder.is_finished():
        return prepare_resume(folder.path, moved | {key: now[key] for key in MAY_CHANGE})
    if not is_pruned(folder):
        prepare_resume(folder.path, moved, trains=False)
    elif changed := first_change(folder.read_digests(), make_plan(settings).inputs):
        raise _changed(changed, folder)
    print(f"{folder.path} is finished already, and is not run again.")
    return None


def _moved_files(stored: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return the stored settings that name a file which now lies elsewhere, with its new path."""
    moved = {}
    for key in INPUT_KEYS:
        section, _, name = key.partition(".")
        if not name and stored[key] != now[key]:
            moved[key] = now[key]
        elif name and stored[section].get(name) != now[section].get(name):
            moved[section] = moved.get(section, stored[section]) | {name: now[section][name]}
    return moved
