"""Tells the settings that only locate a file, and follows those files when a project moves."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedweave.core.settings.inputs import BACKBONES

INPUT_KEYS = ("init", "dataset.path", "partition.path", "model.pretrained", "model.name", "fleet")


def _located(values: Mapping[str, Any]) -> Iterator[tuple[str, str, Path]]:
    """Yield each dotted key whose value names a file, with what precedes the path, and the path."""
    for key in INPUT_KEYS:
        text = str(values.get(key))
        prefixes = BACKBONES if key == "model.name" else ("",)
        for prefix in filter(text.startswith, prefixes):
            if (path := Path(text.removeprefix(prefix))).is_absolute():
                yield key, prefix, path


def input_paths(values: Mapping[str, Any]) -> dict[str, Path]:
    """Return the files and folders that settings name, by dotted key."""
    return {key: path for key, _, path in _located(values)}


def without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Blank the paths in settings by dotted key, so that a digest can stand in for each."""
    return {**values, **{key: f"{prefix}a file" for key, prefix, _ in _located(values)}}


def follow_move(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return stored settings for the run that now lies in `folder`.

    A file that is gone from its place is looked for where it lay relative to the run. Its digest
    tells later whether it is the same.
    """
    settings, before = stored | {"out": str(folder)}, Path(str(stored.get("out")))
    if not before.is_absolute():
        return settings
    for key, prefix, path in _located({key: _get(stored, key) for key in INPUT_KEYS}):
        beside = os.path.normpath(folder / os.path.relpath(path, before))
        if not os.path.exists(path) and os.path.exists(beside):  # noqa: PTH110 (Path raises if it may not look)
            settings = _with_value(settings, key, prefix + beside)
    return settings


def _with_value(settings: dict[str, Any], key: str, value: str) -> dict[str, Any]:
    section, _, name = key.partition(".")
    return settings | {section: settings[section] | {name: value} if name else value}


def _get(settings: Mapping[str, Any], key: str) -> Any:
    section, _, name = key.partition(".")
    found = settings.get(section)
    return found.get(name) if name and isinstance(found, dict) else found
