"""Tells the settings that a command asks for from those that it leaves to the defaults."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from fedweave.conf.compose import CONFIG_DIR, flatten
from fedweave.conf.overrides import key_of, value_of
from fedweave.core.settings.run import Settings
from fedweave.store.locations import without_paths

Values = dict[str, Any]
"""A run's settings, by dotted key."""

GROUPS = ("strategy", "dataset", "partition", "model")
ABSENT = ...  # the value of a key that a run does not have
FOUND_ON_DEVICES = (
    "clients",
    "dataset.classes",
    "dataset.devices",
    "dataset.size",
    "task",
    "dataset.task",
    "dataset.kind",
    "dataset.columns",
    "dataset.shape",
)


@dataclass(frozen=True)
class Request:
    settings: Settings
    asked: frozenset[str]  # the keys that are not left to the defaults

    @classmethod
    def of(cls, settings: Settings, overrides: Sequence[str]) -> Self:
        """Describe the run that `overrides` composed to `settings`."""
        given = {*_given_keys(overrides, _config_dirs(overrides)), *_derived_keys(settings)}
        asked = (
            key
            for key in settings.deciding()
            if {key, key.partition(".")[0]} & given or any(g.startswith(f"{key}.") for g in given)
        )
        return cls(settings, frozenset(asked))

    @cached_property
    def values(self) -> Values:
        return comparable(self.settings)

    def differing(self, others: Values) -> set[str]:
        """Return the keys in which another run's settings differ."""
        keys = self.values.keys() | others.keys()
        if self.settings.awaits_devices:
            keys -= set(FOUND_ON_DEVICES) - self.asked
        return {key for key in keys if self.values.get(key, ABSENT) != others.get(key, ABSENT)}

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        if not changes:
            return self
        content = self.settings.as_dict()
        for key, value in changes.items():
            group, _, name = key.rpartition(".")
            section = content[group] if group else content
            if value is ABSENT:
                section.pop(name, None)
            else:
                section[name] = value
        return replace(self, settings=Settings.parse(content))


def comparable(settings: Settings) -> Values:
    """Return the settings that say what is computed. A file's digest stands in for its path."""
    return without_paths(settings.deciding())


def _derived_keys(settings: Settings) -> Iterator[str]:
    """Yield the keys that follow from the user's files, and so are no defaults."""
    if settings.partition.name in ("natural", "file", "flwr_datasets"):
        yield from ("clients", "partition.name")
    if settings.init:
        yield "model"


def _config_dirs(overrides: Sequence[str]) -> list[Path]:
    """Return the package's config folder, and then those of `--config-dir`."""
    given = [each for each in overrides if key_of(each) == "hydra.searchpath"][-1:]
    paths: list[Any] = [each.value() for each in OverridesParser.create().parse_overrides(given)]
    return [
        CONFIG_DIR,
        *(Path(str(p).removeprefix("file://")) for each in paths for p in each or ()),
    ]


def _given_keys(overrides: Iterable[str], config_dirs: list[Path]) -> Iterator[str]:
    """Yield the keys that overrides set. The name of a section stands for all of its keys."""
    for override in overrides:
        key, choice = key_of(override).lstrip("~"), value_of(override).strip("'\"")
        if key == "experiment":
            yield from _keys_of_experiment(choice, config_dirs)
        elif key not in GROUPS or _find(key, choice, config_dirs[1:]):
            yield key
        else:
            yield f"{key}.name"


def _keys_of_experiment(name: str, config_dirs: list[Path]) -> Iterator[str]:
    if not (file := _find("experiment", name, config_dirs)):
        return
    content = yaml.safe_load(file.read_bytes()) or {}
    for default in content.pop("defaults", ()):
        if isinstance(default, str):
            yield from _keys_of_experiment(default.removeprefix("/experiment/"), config_dirs)
        else:
            choices = (f"{k.split()[-1].lstrip('/')}={choice}" for k, choice in default.items())
            yield from _given_keys(choices, config_dirs)
    yield from (key for key, value in flatten(content).items() if not isinstance(value, dict))


def _find(group: str, choice: str, config_dirs: list[Path]) -> Path | None:
    files = (folder / group / f"{choice.removesuffix('.yaml')}.yaml" for folder in config_dirs)
    return next(filter(os.path.isfile, files), None)
