"""The user's KEY=VALUE overrides, before Hydra sees them."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from fedweave.errors import UsageError
from fedweave.settings.inputs import COLUMN_KEYS

PATH_KEYS = ("out", "dataset.path", "partition.path", "model.pretrained")
TEXT_KEYS = (
    *PATH_KEYS,
    *(f"dataset.{key}" for key in ("layout", "root", "repo", "revision", "subset", *COLUMN_KEYS)),
    *(f"wandb.{key}" for key in ("project", "entity", "group", "name")),
    "dataset.encoding",
    "model.head",
    "engine.connection",
)
"""Their values are taken as typed, so commas, brackets, spaces and `${` need no quoting."""


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def value_of(override: str) -> str:
    return override.partition("=")[2]


def separate_text(
    overrides: Sequence[str], text_keys: Sequence[str] = TEXT_KEYS
) -> tuple[list[str], dict[str, str | None]]:
    """The overrides for Hydra, and the values of the text keys."""
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise UsageError(f"{override!r} is not of the form KEY=VALUE.")
    texts = {key_of(each): _unquote(each) for each in overrides if key_of(each) in text_keys}
    return [override for override in overrides if key_of(override) not in texts], texts


def expand_sweeps(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each run of a --multirun."""
    return [list(run) for run in itertools.product(*map(choices_of, overrides))]


def choices_of(override: str) -> list[str]:
    """An override for each value, where it gives several."""
    key, _, value = override.partition("=")
    if key_of(override) in TEXT_KEYS:
        is_input = key_of(override) in PATH_KEYS and key_of(override) != "out"
        if is_input and not Path(_unquote(override) or "").expanduser().exists():
            return [f"{key}={choice}" for choice in value.split(",")]
        return [override]
    try:
        parsed = OverridesParser.create().parse_overrides([override])[0]
        if parsed.is_sweep_override():
            return [f"{key}={choice}" for choice in parsed.sweep_string_iterator()]
    except HydraException as error:
        raise UsageError(f"{override} cannot be parsed: {str(error).splitlines()[0]}") from error
    return [override]


def _unquote(override: str) -> str | None:
    key, _, value = override.partition("=")
    if len(value) >= 2 and value[0] == value[-1] and value[0] in "'\"":  # Hydra's habit
        value = value[1:-1]
    elif value == "null":
        return None
    if not value:
        raise UsageError(f"{key}= is empty. Give it a value, or null.")
    return value
