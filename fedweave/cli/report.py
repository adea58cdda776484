"""`fedweave report` writes the tables and plots of stored runs."""

import os
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from fedweave.comparisons.options import GridOptions
from fedweave.comparisons.reports.asked import check_before_runs, check_logged
from fedweave.comparisons.reports.entries import MANIFEST
from fedweave.comparisons.reports.gathering import gather
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.report import PAGE, write_report
from fedweave.comparisons.reports.results import make_scenarios
from fedweave.conf.default_out import claiming_out
from fedweave.conf.overrides import key_of, separate_text
from fedweave.core.settings.values import suggest
from fedweave.errors import UsageError
from fedweave.store.run_folder import RunFolder

KEYS = ("baseline", "target", "out", *Display.model_fields)


def main(arguments: Namespace) -> None:
    overrides = [each for each in arguments.overrides if "=" in each and key_of(each) in KEYS]
    folders = [_folder(each) for each in arguments.overrides if each not in overrides]
    if not folders:
        raise UsageError("Name at least one run folder, or a folder of runs.")
    options, rest = GridOptions.take_from(overrides)
    found = gather(folders)
    # A direction is that of one metric, so it does not outlast it.
    changes = ({"better": None} if options.metric else {}) | options.display
    manifest = replace(
        found,
        baseline=options.baseline or found.baseline,
        target=options.target or found.target,
        display=found.display.model_copy(update=changes),
    )
    scenarios = make_scenarios(manifest)
    check_logged(options, scenarios)
    check_before_runs(options, options.target, manifest.entries, scenarios[0].task)
    given = separate_text(rest)[1].get("out") or _own_folder(folders)
    with claiming_out(given, "report") as out:
        if not any(os.path.exists(out / name) for name in (PAGE, MANIFEST, "summary.json")):  # noqa: PTH110 (Path raises on a long name)
            RunFolder(out).check_unused()
        RunFolder(out).make()
        write_report(scenarios, manifest, out)


def _folder(word: str) -> Path:
    path = RunFolder(word).path
    if re.match(r"[\w.]+=", word) and not os.path.exists(path):  # noqa: PTH110
        raise UsageError(
            f"{key_of(word)} is no key of a report.{suggest(key_of(word), KEYS)} "
            f"It takes run folders, and: {', '.join(KEYS)}."
        )
    return path


def _own_folder(folders: list[Path]) -> str | None:
    """Return the folder of a single run or comparison, which keeps its own report if it can."""
    first, *others = folders
    is_own = not others and any((first / name).exists() for name in (MANIFEST, "summary.json"))
    return str(first) if is_own and os.access(first, os.W_OK) else None
