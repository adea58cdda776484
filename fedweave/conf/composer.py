"""Has Hydra compose a config, and leaves a caller's own Hydra app alone."""

import copy
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedweave.conf.overrides import key_of
from fedweave.core.settings.values import shorten, suggest
from fedweave.errors import UsageError

REFUSALS = (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError, RecursionError)
PLAIN_OVERRIDE = re.compile(r"(?!hydra\b)[\w.]+=[^${]*")
HYDRAS_OWN_CONFIGS = ("hydra", "_dummy_empty_config_.yaml")

_one_at_a_time = threading.RLock()


def compose_config(config: Path, overrides: list[str]) -> dict[str, Any]:
    """Compose a run's or a study's primary config with the overrides, into plain values."""
    if all(map(PLAIN_OVERRIDE.fullmatch, overrides)):
        with suppress(*REFUSALS):  # Hydra says below what is wrong
            return _update_remembered(config, overrides)
    with _explaining_refusals(overrides), own_hydra(config.parent):
        return _values(compose(config.stem, overrides))


def compose_launcher(config: Path, overrides: list[str]) -> dict[str, Any]:
    """Compose the keys of Hydra's launcher. Those that refer to others are left unresolved."""
    with _explaining_refusals(overrides), own_hydra(config.parent):
        launcher = compose(config.stem, overrides, return_hydra_config=True).hydra.launcher
        return dict(launcher.items_ex(resolve=False))


@contextmanager
def _explaining_refusals(overrides: list[str]) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = str(error.missing_cfg_file).partition("/")
        if group == "hydra":
            group, _, choice = str(error.missing_cfg_file).rpartition("/")
        options = error.options or []
        raise UsageError(
            f"{group}={choice} is not known.{suggest(choice, options)} "
            f"Choose from: {', '.join(options)}."
        ) from error
    except REFUSALS as error:
        cause = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        if len(overrides) == 1 and not isinstance(error, YAMLError):
            raise UsageError(f"{shorten(overrides[0])} is refused: {cause[0]}") from error
        raise UsageError(f"The settings cannot be composed: {' '.join(cause[:2])}") from error


def _update_remembered(config: Path, overrides: list[str]) -> dict[str, Any]:
    """Apply the overrides to a cached merge of the files, which takes most of Hydra's time."""
    choices = tuple(each for each in overrides if (config.parent / key_of(each)).is_dir())
    merged = copy.deepcopy(_merge_files(config, choices))
    for parsed in OverridesParser.create().parse_overrides(overrides):
        if parsed.is_sweep_override():
            raise ValueError("not a single value")
        if parsed.input_line not in choices:
            OmegaConf.update(merged, parsed.key_or_group, parsed.value())
    return _values(merged)


@lru_cache
def _merge_files(config: Path, choices: tuple[str, ...]) -> DictConfig:
    with own_hydra(config.parent):
        return compose(config.stem, list(choices))


def _values(config: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(config, resolve=True)
    return dict(values)


@contextmanager
def own_hydra(config_dir: Path) -> Iterator[Any]:
    """Initialize Hydra for the block, with the caller's own Hydra singletons set aside."""
    with _one_at_a_time:
        Plugins.instance()  # on first use they store their configs, which the caller needs too
        stored, resolvers = ConfigStore.instance().repo, dict(BaseContainer._resolvers)
        kinds = (GlobalHydra, ConfigStore, JobRuntime, VersionBase)
        theirs = {kind: Singleton._instances.pop(kind, None) for kind in kinds}
        try:
            # Hydra would take a caller's schema named `config` for the schema of our config.yaml.
            ConfigStore.instance().repo = {
                k: v for k, v in stored.items() if k in HYDRAS_OWN_CONFIGS
            }
            with initialize_config_dir(str(config_dir), version_base="1.3"):
                yield GlobalHydra.instance().hydra
        finally:
            for kind, instance in theirs.items():
                Singleton._instances.pop(kind, None)
                if instance is not None:
                    Singleton._instances[kind] = instance
            BaseContainer._resolvers = resolvers
