"""Parses the keys that `fedweave compare` and `fedweave report` take beside those of a run."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import yaml
from annotated_types import MinLen
from pydantic import ValidationError, ValidatorFunctionWrapHandler, field_validator

from fedweave.comparisons.reports.options import Display
from fedweave.conf.overrides import key_of, value_of
from fedweave.core.settings.values import PositiveShare, Rounds, Seed, Workers, explain, shorten
from fedweave.errors import UsageError

LISTS = ("strategies", "seeds", "tune_seeds", "rows")
KEPT = ("strategies", "seeds", "round")  # whose defaults a comparison keeps


class GridOptions(Display):
    strategies: Annotated[list[str], MinLen(1)] = ["local", "fedavg", "fedapa", "fedprior"]  # noqa: RUF012
    seeds: Annotated[list[Seed], MinLen(1)] = [0, 1, 2]  # noqa: RUF012
    baseline: str | None = None
    target: PositiveShare | Literal["baseline"] | None = None
    jobs: Workers | None = None
    tune_seeds: Annotated[list[Seed], MinLen(1)] | None = None
    tune_rounds: Rounds | None = None

    @field_validator("target", mode="wrap")
    @classmethod
    def _check_target(cls, value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except ValidationError as error:
            raise ValueError("should be an accuracy above 0 and at most 1, or baseline") from error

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
        return text
    try:
        return yaml.safe_load(f"[{text}]" if key in LISTS and not text.startswith("[") else text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{key}={shorten(text)} cannot be parsed. Write a list as [a,b]."
        ) from error
