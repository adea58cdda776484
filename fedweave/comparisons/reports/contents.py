"""Describes runs by the content of their data, weights and code, wherever those files lie."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedweave.comparisons.reports.variants import ROW_KEYS, is_among
from fedweave.errors import UsageError
from fedweave.store.digests import (
    FLEET_FILE,
    MODEL_CODE,
    PARTITION_FILE,
    STRATEGY_CODE,
    SUBJECTS,
    WEIGHTS_FILE,
)
from fedweave.store.locations import input_paths
from fedweave.store.run_folder import RunFolder

Values = dict[str, Any]
"""A run's settings, by dotted key."""

# The digests that can stand in for each path, the most telling first.
OF_PATHS = {
    "partition.path": (PARTITION_FILE,),
    "model.pretrained": (WEIGHTS_FILE, "model.pretrained"),
    "model.name": ("model.pretrained",),
    "fleet": (FLEET_FILE,),
    "init": ("the models of init", "init"),
}
SHOWN_DIGITS = 8


def values_by_content(folders: Sequence[RunFolder]) -> list[Values]:
    """Return each run's settings, which are equal only where the runs had equal inputs.

    A path gives way to a file's name and digest. Where equal settings hide different data, weights
    or code, all runs get a further key that tells them apart.
    """
    settings = [folder.read_settings() for folder in folders]
    digests = list(map(_digests, folders))
    runs = [each.deciding() for each in settings]
    for key, names in OF_PATHS.items():
        paths = [input_paths(values).get(key) for values in runs]
        for values, label in zip(runs, _labels(paths, digests, names), strict=True):
            values |= {key: label} if label else {}
    # Weights that are drawn at random have a digest too, which follows the seed.
    downloaded = [
        (each.model.pretrained or each.model.name)
        if not each.init and (each.model.pretrained or each.model.is_backbone)
        else None
        for each in settings
    ]
    data = [each.dataset.path or each.dataset.name for each in settings]
    hidden: dict[str, tuple[Sequence[str | None], str]] = {
        "data": (data, "dataset"),
        "subjects": (data, SUBJECTS),
        "weights": (downloaded, "model.pretrained"),
        "network": ([each.model.name for each in settings], MODEL_CODE),
    }
    for key, (sources, name) in hidden.items():
        labels = _labels(sources, digests, [name])
        # Without a digest, only data is told apart by its path. The rest has a setting for that.
        known = _known(sources, digests, name)
        if _sets_apart(labels if key == "data" else known, runs):
            runs = [values | {key: label} for values, label in zip(runs, labels, strict=True)]
    halves = [f"{each.strategy.server} {each.strategy.client}" for each in settings]
    for values, code in zip(runs, _known(halves, digests, STRATEGY_CODE), strict=True):
        values |= {"strategy.code": code[:SHOWN_DIGITS]} if code else {}
    return runs


def _digests(folder: RunFolder) -> dict[str, str]:
    with suppress(UsageError):  # a damaged checkpoint does not spoil the results
        return folder.read_digests()
    return {}


def _known(sources: Sequence[object], digests: list[dict[str, str]], name: str) -> list[str | None]:
    """List each run's digest. One that recorded none takes that of a run with the same source."""
    pairs = list(zip(sources, digests, strict=True))
    by_source = {source: each[name] for source, each in pairs if each.get(name)}
    return [(each.get(name) or by_source.get(source)) if source else None for source, each in pairs]


def _labels(
    sources: Sequence[str | Path | None], digests: list[dict[str, str]], names: Sequence[str]
) -> list[str | None]:
    """Label each source by its content, or else by its whole path."""
    name = max(names, key=lambda name: sum(name in each for each in digests))
    first: dict[str, str] = {}
    return [
        first.setdefault(digest, f"{Path(source).name} ({digest[:SHOWN_DIGITS]})")
        if source and digest
        else (str(source) if source else None)
        for source, digest in zip(sources, _known(sources, digests, name), strict=True)
    ]


def _sets_apart(labels: list[str | None], runs: list[Values]) -> bool:
    """Tell whether runs that could share a table have different labels."""
    tables = defaultdict(set)
    for label, values in zip(labels, runs, strict=True):
        own = ("seed", "fold", "strategy", *ROW_KEYS)
        shared = {key: values[key] for key in values if not is_among(key, own)}
        tables[json.dumps(shared, sort_keys=True)].update([label] if label else [])
    return any(len(each) > 1 for each in tables.values())
