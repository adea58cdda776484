"""Says in which keys the rows of one table may differ, and turns axes of those keys into rows."""

import math
from collections.abc import Iterable, Mapping, Sequence

from fedweave.errors import UsageError

VARIANT = "@"  # as in fedapa@printed, a row of its own for a strategy with other keys
# These say how the updates travel.
COMMUNICATION = ("transfer", "coarseness", "pacing", "secure", "privacy")
TAKING_PART = ("participation", "selector", "deadline", "quorum")
# None of these changes the partition or the initial weights, so the rows stay paired by seed.
ROW_KEYS = ("train", *COMMUNICATION, *TAKING_PART, "rounds", "eval.every")
UNSET = ("null", "None")  # as a command and a stored run spell it


def is_among(key: str, groups: Iterable[str]) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)


def axes_for_rows(axes: set[str], strategies: int, asked: Sequence[str] | None) -> set[str]:
    """Choose the axes whose values share a table. `asked` is the key `rows`."""
    if asked is None:
        return {axis for axis in axes if strategies == 1 and is_among(axis, COMMUNICATION)}
    for key in asked:
        if not is_among(key, ROW_KEYS):
            raise UsageError(f"rows takes only {', '.join(ROW_KEYS)}, and not {key}.")
        if not any(is_among(axis, [key]) for axis in axes):
            raise UsageError(f"rows names {key}, but that is not an axis with several values.")
    return {axis for axis in axes if is_among(axis, asked)}


def naming_axes(settings: Sequence[Mapping[str, str]], in_rows: set[str]) -> set[str]:
    """Choose the axes that name the rows: only those of communication, if that is enough."""

    def count(axes: set[str]) -> int:
        return len({tuple(map(each.get, axes)) for each in settings})

    brief = {axis for axis in in_rows if is_among(axis, COMMUNICATION)}
    return brief if count(brief) == count(in_rows) else in_rows


def as_number(value: str | None) -> float | None:
    try:
        return number if math.isfinite(number := float(value or "")) else None
    except ValueError:
        return None


def numeric_axes(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """List the axes that have two or more numbers for values, and no others but `null`."""

    def is_numeric(axis: str) -> bool:
        numbers = {
            as_number(each[axis]) for each in settings if each.get(axis, "null") not in UNSET
        }
        return len(numbers) > 1 and None not in numbers

    axes = dict.fromkeys(axis for each in settings for axis in each if axis != "fold")
    return list(filter(is_numeric, axes))


def row_name(strategy: str, variant: str) -> str:
    joint = "," if VARIANT in strategy else VARIANT
    return f"{strategy}{joint}{variant}" if variant else strategy


def variant_name(values: Mapping[str, str]) -> str:
    """Name a row by its values of the axes, as in `compressed,epsilon=8`."""
    noises = [
        values[key] for key in ("privacy.epsilon", "privacy.noise_multiplier") if key in values
    ]
    is_exact = bool(noises) and all(noise in UNSET for noise in noises)

    def word(key: str, value: str) -> str:
        if key == "secure":
            return {"true": "masked", "false": "unmasked"}.get(value.lower(), f"{key}={value}")
        if key in ("transfer", "pacing", "selector", "selector.name"):
            return value
        return f"{key.removeprefix('pacing.').removeprefix('privacy.')}={value}"

    return ",".join(
        word(key, value)
        for key, value in values.items()
        if value not in UNSET and not (is_exact and is_among(key, ["privacy"]))
    )
