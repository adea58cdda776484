"""Finds existing runs, and works out which of them belong in one table."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedweave.errors import UsageError
from fedweave.reports.entries import MANIFEST, Entry, Manifest
from fedweave.reports.tuning import chosen_entries
from fedweave.run_folder import RunFolder
from fedweave.settings.inputs import OWN_SOURCES
from fedweave.settings.run import LATER_DEFAULTS

KERNELS, READING = "train.native", "dataset.reading"

log = logging.getLogger(__name__)


def gather(folders: Sequence[Path]) -> Manifest:
    """One comparison as it stands, or else all the runs in and below `folders`."""
    if len(folders) == 1 and (folders[0] / MANIFEST).is_file():
        return Manifest.load(folders[0].absolute())
    found: dict[Path, None] = {}
    for folder in folders:
        if not (below := list(_runs_below(folder.resolve()))):
            raise UsageError(f"{folder} is not a run folder, and holds none.")
        found |= dict.fromkeys(below)
    return Manifest(_arrange([RunFolder.open(path) for path in found]))


def _runs_below(folder: Path) -> Iterator[Path]:
    if (folder / MANIFEST).is_file():
        paths = (Path(entry.path) for entry in chosen_entries(Manifest.load(folder).entries))
        yield from filter(Path.exists, paths)
    elif (folder / "config.yaml").is_file() and (folder / "summary.json").is_file():
        yield folder
    elif folder.is_dir():
        for child in sorted(folder.iterdir()):
            if not child.is_symlink():
                yield from _runs_below(child)


def _arrange(folders: list[RunFolder]) -> list[Entry]:
    """Runs share a table only if they differ in nothing but the strategy and the seed."""
    settings = [LATER_DEFAULTS | folder.read_settings().deciding() for folder in folders]

    def differing(among: list[dict[str, Any]]) -> list[str]:
        keys = dict.fromkeys(key for values in among for key in values)
        return [key for key in keys if len({str(values.get(key)) for values in among}) > 1]

    axes = [key for key in differing(settings) if key != "seed" and not key.startswith("strategy.")]
    # The kernels change only the last bits, so they set runs apart only where nothing else does.
    if KERNELS in axes and _count_distinct(settings, but=KERNELS) == _count_distinct(settings):
        axes.remove(KERNELS)
    if READING in axes and _count_distinct(settings, but=READING) == _count_distinct(settings):
        axes.remove(READING)  # most data is the same by either
        if any(map(_reading_matters, settings)):
            log.warning("These runs differ in %s, so their data may differ too.", READING)
    entries: dict[str, Entry] = {}
    for folder, values in zip(folders, settings, strict=True):
        name = values["strategy.name"]
        namesakes = [other for other in settings if other["strategy.name"] == name]
        own = [key for key in differing(namesakes) if key.startswith("strategy.")]
        label = " ".join([name, *(f"{key.partition('.')[2]}={values.get(key)}" for key in own)])
        place = {key.removesuffix(".name"): str(values.get(key)) for key in axes}
        entry = Entry(str(folder.path), label, values["seed"], place)
        twin = entries.setdefault(json.dumps(values, sort_keys=True), entry)
        if twin is not entry:
            if entry.finished and not twin.finished:
                entries[json.dumps(values, sort_keys=True)] = entry
            log.warning("%s and %s have the same settings and count once.", twin.path, entry.path)
    return list(entries.values())


def _reading_matters(values: dict[str, Any]) -> bool:
    return values["dataset.name"] in OWN_SOURCES or values["partition.name"] == "flwr_datasets"


def _count_distinct(settings: list[dict[str, Any]], but: str = "") -> int:
    return len({json.dumps(values | {but: None}, sort_keys=True) for values in settings})
