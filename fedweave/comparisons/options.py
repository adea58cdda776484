"""Parses the keys that `fedweave compare` and `fedweave report` take beside those of a run."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import yaml
from annotated_types import MinLen
from pydantic import ValidationError, ValidatorFunctionWrapHandler, field_validator

from fedweave.comparisons.reports.options import Display
from fedweave.conf.overrides import key_of, value_of
from fedweave.core.settings.values import Positive, Rounds, Seed, Workers, explain, shorten
from fedweave.errors import UsageError

LISTS = ("strategies", "seeds", "tune_seeds", "rows", "columns", "plots")
KEPT = ("strategies", "seeds", "round")  # whose defaults a comparison keeps


class GridOptions(Display):
    strategies: Annotated[list[str], MinLen(1)] = ["local", "fedavg", "fedapa", "fedprior"]  # noqa: RUF012
    seeds: Annotated[list[Seed], MinLen(1)] = [0, 1, 2]  # noqa: RUF012
    baseline: str | None = None
    target: Positive | Literal["baseline"] | None = None
    jobs: Workers | None = None
    tune_seeds: Annotated[list[Seed], MinLen(1)] | None = None
    tune_rounds: Rounds | None = None

    @field_validator("target", mode="wrap")
    @classmethod
    def _check_target(cls, value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except ValidationError as error:
            raise ValueError("should be a score above 0, or baseline") from error

    @property
    def display(self) -> dict[str, Any]:
        """The keys of `Display` that were given."""
        return self.model_dump(include=set(Display.model_fields), exclude_unset=True)

    def keeping(self, earlier: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Return the options under a comparison's `earlier` defaults, and the defaults to store."""
        left_open = [key for key in KEPT if key not in self.model_fields_set]
        defaults = {key: getattr(self, key) for key in left_open} | earlier
        given = self.model_dump(exclude_unset=True)
        try:
            return type(self)(**given, **{key: defaults[key] for key in left_open}), defaults
        except ValidationError as error:
            raise UsageError(f"comparison.json is damaged: {explain(error)}") from error

    @classmethod
    def take_from(cls, overrides: Sequence[str]) -> tuple[Self, list[str]]:
        """Separate the options from the other overrides."""
        given = {key_of(o): value_of(o) for o in overrides if key_of(o) in cls.model_fields}
        try:
            options = cls(**{key: _parse(key, text) for key, text in given.items()})
        except ValidationError as error:
            raise UsageError(explain(error)) from error
        for key in LISTS:
            if len(set(values := getattr(options, key) or ())) < len(values):
                raise UsageError(f"{key}={given[key]} names one twice.")
        return options, [override for override in overrides if key_of(override) not in given]


def _parse(key: str, text: str) -> Any:
    if key in ("baseline", "caption", "label"):
        return _unquoted(text)
    if key in ("columns", "plots"):  # whose names are text, whatever they look like
        return [name.strip(" '\"") for name in text.strip("[]").split(",") if name.strip()]
    if key == "names":
        return _parse_names(text)
    try:
        return yaml.safe_load(f"[{text}]" if key in LISTS and not text.startswith("[") else text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{key}={shorten(text)} cannot be parsed. Write a list as [a,b]."
        ) from error


def _parse_names(text: str) -> dict[str, str]:
    """Parse `{topk:Top-k,fedavg@half:FedAvg, halved}`. A name is any text, and needs no quotes."""
    inside = text[1:-1] if text.startswith("{") and text.endswith("}") else text
    before, *parts = re.split(r"(?:^|,)\s*([\w@.-]+)\s*:", inside)
    if before or not parts:
        raise UsageError(f"names={shorten(text)} cannot be parsed. Write it as {{topk:Top-k}}.")
    names = (_unquoted(name.strip()) for name in parts[1::2])
    return dict(zip(parts[::2], names, strict=True))


def _unquoted(text: str) -> str:
    """Take off the quotes that Hydra would need around a whole text."""
    return re.sub(r"""^(['"])(.*)\1$""", r"\2", text)
