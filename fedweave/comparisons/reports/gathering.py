"""Finds existing runs, and works out which of them belong in one table."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedweave.comparisons.reports.contents import Values, values_by_content
from fedweave.comparisons.reports.entries import MANIFEST, Entry, Manifest
from fedweave.comparisons.reports.tuning import chosen_entries
from fedweave.comparisons.reports.variants import ROW_KEYS, is_among
from fedweave.errors import UsageError
from fedweave.store.run_folder import RunFolder

KERNELS = "train.native"

log = logging.getLogger(__name__)


class Found(NamedTuple):
    """A run, with what its comparison knows of it, if it is in one."""

    path: Path
    row: str = ""
    own_keys: frozenset[str] = frozenset()  # which that comparison sets for each strategy


def gather(folders: Sequence[Path]) -> Manifest:
    """Return one comparison as it stands, or else all the runs in and below `folders`."""
    if len(folders) == 1 and (folders[0] / MANIFEST).is_file():
        return Manifest.load(folders[0].absolute())
    found: dict[Path, Found] = {}
    for folder in folders:
        if not (below := list(_runs_below(folder.resolve()))):
            raise UsageError(f"{folder} is not a run folder, and holds none.")
        for run in below:
            found.setdefault(run.path, run)
    return Manifest(_arrange(list(found.values())))


def _runs_below(folder: Path) -> Iterator[Found]:
    if (folder / MANIFEST).is_file():
        entries = [
            each for each in chosen_entries(Manifest.load(folder)) if each.folder.path.exists()
        ]
        own_keys = frozenset(_own_keys(entries))
        yield from (Found(each.folder.path, each.strategy, own_keys) for each in entries)
    elif (folder / "config.yaml").is_file() and (folder / "summary.json").is_file():
        yield Found(folder)
    elif folder.is_dir():
        for child in sorted(folder.iterdir()):
            if not child.is_symlink():
                yield from _runs_below(child)


def _own_keys(entries: list[Entry]) -> Iterator[str]:
    """Yield the keys that were tuned, and those in which one table's strategies differ."""
    tables = defaultdict(list)
    for entry in entries:
        tried = re.findall(r"(?:^| )([\w.]+)=", entry.candidate)
        tables[*entry.axes.items()].append(values := entry.settings.deciding())
        yield from (f"strategy.{key}" if f"strategy.{key}" in values else key for key in tried)
    for runs in tables.values():
        yield from (key for key in _differing(runs) if is_among(key, ROW_KEYS) and key != KERNELS)


def _arrange(found: list[Found]) -> list[Entry]:
    """Put runs into one table if they differ in nothing but the strategy, its keys and the seed."""
    settings = values_by_content([RunFolder.open(run.path) for run in found])
    rows = [run.row or values["strategy.name"] for run, values in zip(found, settings, strict=True)]
    own_keys = frozenset().union(*(run.own_keys for run in found))
    axes = _axes(settings)
    cells = [
        (row, values["fold"], *(str(values.get(key)) for key in axes if key not in own_keys))
        for row, values in zip(rows, settings, strict=True)
    ]
    # A tuned key sets runs apart only if one strategy has two values of it in one setting.
    settled = own_keys.difference(*map(_differing, _grouped(settings, cells).values()))
    in_label = {
        row: [key for key in _differing(runs) if key.startswith("strategy.") and key not in settled]
        for row, runs in _grouped(settings, rows).items()
    }
    entries: dict[str, Entry] = {}
    for run, row, values in zip(found, rows, settings, strict=True):
        label = " ".join([row, *(f"{k.partition('.')[2]}={values.get(k)}" for k in in_label[row])])
        place = {k.removesuffix(".name"): str(values.get(k)) for k in axes if k not in settled}
        tuned = " ".join(
            f"{key.removeprefix('strategy.')}={values[key]}"
            for key in sorted(settled & values.keys())
        )
        entry = Entry(str(run.path), label, values["seed"], place, tuned, fold=values["fold"])
        twin = entries.setdefault(json.dumps(values, sort_keys=True), entry)
        if twin is not entry:
            if entry.finished and not twin.finished:
                entries[json.dumps(values, sort_keys=True)] = entry
            log.warning("%s and %s have the same settings and count once.", twin.path, entry.path)
    return _pooled_if_whole(list(entries.values()))


def _pooled_if_whole(entries: list[Entry]) -> list[Entry]:
    """Give each fold a table of its own, unless every seed of every row has all its folds."""
    seeds = defaultdict(list)
    for entry in entries:
        seeds[*entry.axes.items(), entry.strategy, entry.seed].append(entry)
    if all(len(runs) == (runs[0].settings.folds or len(runs)) for runs in seeds.values()):
        return entries
    return [replace(e, axes=e.axes | {"fold": str(e.fold)}, fold=None) for e in entries]


def _axes(settings: list[Values]) -> list[str]:
    axes = [
        k
        for k in _differing(settings)
        if k not in ("seed", "fold") and not k.startswith("strategy.")
    ]
    # The kernels change only the last bits, so they set runs apart only where nothing else does.
    if KERNELS in axes and _count_distinct(settings, but=KERNELS) == _count_distinct(settings):
        axes.remove(KERNELS)
    return axes


def _differing(among: list[Values]) -> list[str]:
    keys = dict.fromkeys(key for values in among for key in values)
    return [key for key in keys if len({str(values.get(key)) for values in among}) > 1]


def _grouped(settings: list[Values], by: Sequence[object]) -> dict[object, list[Values]]:
    groups = defaultdict(list)
    for group, values in zip(by, settings, strict=True):
        groups[group].append(values)
    return groups


def _count_distinct(settings: list[Values], but: str = "") -> int:
    return len({json.dumps(values | {but: None}, sort_keys=True) for values in settings})
