"""`fedweave report`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from fedweave.conf.compose import unused_run_folder
from fedweave.conf.overrides import key_of, separate_text
from fedweave.errors import UsageError
from fedweave.experiments.options import GridOptions
from fedweave.reports.entries import MANIFEST
from fedweave.reports.gathering import gather
from fedweave.reports.report import PAGE, write_report
from fedweave.reports.results import make_sections
from fedweave.run_folder import RunFolder

KEYS = ("baseline", "target", "out")


def main(arguments: Namespace) -> None:
    overrides = [each for each in arguments.overrides if "=" in each and key_of(each) in KEYS]
    folders = [RunFolder(each).path for each in arguments.overrides if each not in overrides]
    if not folders:
        raise UsageError("Name at least one run folder, or a folder of runs.")
    options, rest = GridOptions.take_from(overrides)
    found = gather(folders)
    manifest = replace(
        found, baseline=options.baseline or found.baseline, target=options.target or found.target
    )
    sections = make_sections(manifest)
    out = RunFolder(separate_text(rest)[1].get("out") or _default_out(folders))
    if not any((out.path / name).exists() for name in (PAGE, MANIFEST, "summary.json")):
        out.check_unused()
    out.make()
    write_report(sections, out.path)


def _default_out(folders: list[Path]) -> str:
    """A run or a comparison keeps its own report."""
    if len(folders) == 1 and any(
        (folders[0] / name).exists() for name in (MANIFEST, "summary.json")
    ):
        return str(folders[0])
    return unused_run_folder("report")
