"""Reads the user's KEY=VALUE overrides before Hydra does, and expands their sweeps."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException

from fedweave.core.settings.inputs import BACKBONES, COLUMN_KEYS
from fedweave.core.settings.values import shorten
from fedweave.errors import UsageError

MOST_RUNS = 10_000
BACKBONE_MODEL = "model=_backbone"

PATH_KEYS = ("out", "init", "dataset.path", "partition.path", "model.pretrained", "fleet")
TEXT_KEYS = (
    *PATH_KEYS,
    *(f"dataset.{key}" for key in ("layout", "root", "repo", "revision", "subset", *COLUMN_KEYS)),
    *(f"wandb.{key}" for key in ("project", "entity", "group", "name")),
    "dataset.encoding",
    "dataset.types",
    "dataset.missing",
    "dataset.group_pattern",
    "model.head",
    "engine.connection",
)
"""The keys whose values are taken as typed: commas, brackets, spaces and `${` need no quoting."""


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def value_of(override: str) -> str:
    return override.partition("=")[2]


def parsed_value(override: str) -> object:
    """Return the value that an override sets, however it is spelled."""
    return _unquote(override) if _is_text(override) else _parse(override).value()


def _is_text(override: str) -> bool:
    return key_of(override) in TEXT_KEYS or names_backbone(override)


def names_backbone(override: str) -> bool:
    """Whether the override names a backbone, which may hold a path and so is taken as typed."""
    return key_of(override) == "model" and value_of(override).lstrip("'\"").startswith(BACKBONES)


def separate_text(
    overrides: Sequence[str], text_keys: Sequence[str] = TEXT_KEYS
) -> tuple[list[str], dict[str, str | None]]:
    """Split the overrides into those for Hydra and the values of the text keys."""
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise UsageError(f"{override!r} is not of the form KEY=VALUE.")
        # No file name can hold these.
        if re.search(r"[\0\ud800-\udc7f\udd00-\udfff]", override):
            raise UsageError(f"{shorten(override)!a} holds a character that is not text.")
    texts = {key_of(each): _unquote(each) for each in overrides if key_of(each) in text_keys}
    others = [override for override in overrides if key_of(override) not in texts]
    models = [each for each in others if key_of(each) == "model"]
    if models and names_backbone(models[-1]):
        texts["model.name"] = _unquote(models[-1])
    return [BACKBONE_MODEL if names_backbone(each) else each for each in others], texts


def check_sweep(size: int, kind: str = "runs", most: int = MOST_RUNS) -> None:
    if size > most:
        number = f"{size:,}" if size < 10**30 else "over 1e30"
        raise UsageError(
            f"That makes {number} {kind}, and the limit is {most:,}. Give fewer values."
        )


def count_sweeps(overrides: Sequence[str]) -> int:
    """Count the runs of a --multirun, without expanding it."""
    return math.prod(map(count_choices, overrides))


def expand_sweeps(overrides: Sequence[str]) -> list[list[str]]:
    """List the overrides of each run of a --multirun."""
    check_sweep(count_sweeps(overrides))
    return [list(run) for run in itertools.product(*map(_choices_of, overrides))]


def count_choices(override: str) -> int:
    """Count the values that the override gives, and refuse one that gives none."""
    sweep = parsed_value(override)
    if not isinstance(sweep, RangeSweep):
        return len(_choices_of(override))
    try:
        # As decimals, so that range(0.1,0.4,0.1) counts as it reads.
        start, stop, step = (Fraction(str(n)) for n in (sweep.start, sweep.stop, sweep.step))
        count = math.ceil((stop - start) / step)
    except (ValueError, ZeroDivisionError) as error:
        raise UsageError(f"{override} needs finite numbers and a step other than 0.") from error
    if 0 < count <= MOST_RUNS:
        count = len(_choices_of(override))  # Hydra's rounding may add one
    if count < 1:
        raise UsageError(f"{override} gives no value, so there is nothing to run.")
    return count


def _choices_of(override: str) -> list[str]:
    """Split an override that gives several values into an override for each."""
    key, _, value = override.partition("=")
    if _is_text(override):
        is_backbone = names_backbone(override)
        is_input = is_backbone or (key_of(override) in PATH_KEYS and key_of(override) != "out")
        path = _unquote(override) or "."
        path = path.partition(":")[2] if is_backbone else path
        # Path raises on a name that is too long, and on ~nobody.
        if is_input and not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
            return [f"{key}={choice}" for choice in value.split(",")]
        return [override]
    if not (parsed := _parse(override)).is_sweep_override():
        return [override]
    with _parsing(override):
        return [f"{key}={choice}" for choice in parsed.sweep_string_iterator()]


@lru_cache(maxsize=1024)
def _parse(override: str) -> Override:
    with _parsing(override):
        return OverridesParser.create().parse_overrides([override])[0]


@contextmanager
def _parsing(override: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, ValueError, RecursionError) as error:
        reason = shorten(str(error).partition("\n")[0])
        raise UsageError(f"{shorten(override)} cannot be parsed: {reason}") from error


def _unquote(override: str) -> str | None:
    key, _, value = override.partition("=")
    if len(value) >= 2 and value[0] == value[-1] and value[0] in "'\"":  # Hydra's habit
        value = value[1:-1]
    elif value == "null":
        return None
    if not value:
        raise UsageError(f"{key}= is empty. Give it a value, or null.")
    return value
