"""Defines the `privacy.*` keys, and the `faults.*` keys that inject faults in a simulation."""

from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Len, Lt
from pydantic import Field, ValidationInfo, field_validator, model_validator

from fedweave.core.settings.values import (
    BelowOne,
    Positive,
    PositiveShare,
    Section,
    Share,
    named_or_imported,
)

UPDATE_ATTACKS = ("sign_flip", "noise", "nans")
ATTACKS = (*UPDATE_ATTACKS, "label_flip", "backdoor", "control")


class PrivacySettings(Section):
    epsilon: Annotated[float, Ge(0.01), Le(1e6)] | None = None  # the budget of the whole run
    unit: Literal["client", "record"] = "client"
    noise_multiplier: Positive | None = None  # in place of a budget
    clip: Positive = 1.0
    delta: Annotated[float, Gt(0), Lt(1)] = 1e-5

    @model_validator(mode="before")
    @classmethod
    def _fill_in_unit(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("unit") is None:
            return values | {"unit": "record" if values.get("epsilon") else "client"}
        return values

    @field_validator("noise_multiplier")
    @classmethod
    def _check_no_budget(cls, value: float | None, others: ValidationInfo) -> float | None:
        if value and others.data.get("epsilon"):
            raise ValueError("is worked out from privacy.epsilon, so set only one of them")
        return value

    @property
    def is_on(self) -> bool:
        return bool(self.epsilon or self.noise_multiplier)

    @property
    def per_client(self) -> bool:
        """Whether the server adds noise that hides a whole client."""
        return self.is_on and self.unit == "client"

    @property
    def per_record(self) -> bool:
        """Whether each client adds noise that hides one example, or one subject."""
        return self.is_on and self.unit == "record"

    @property
    def key(self) -> str:
        """The key that turned privacy on, for messages."""
        return "privacy.epsilon" if self.epsilon else "privacy.noise_multiplier"


class FaultSettings(Section):
    dropout: BelowOne = 0.0
    corrupt: Share = 0.0
    kind: Annotated[str, named_or_imported(ATTACKS, "an attack")] = "sign_flip"
    scale: Positive = 5.0
    poisoned: PositiveShare = 1.0
    target: Annotated[int, Ge(0), Le(10**9)] | str | None = None
    trigger: Literal["checker", "white"] | list[list[Share]] = "checker"
    trigger_size: PositiveShare = 0.2
    trigger_at: Annotated[list[Share], Len(2, 2)] = Field(default=[0.85, 0.85])
    args: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _fill_in_strength(cls, values: Any) -> Any:
        """Give each kind the strength that it usually has."""
        if not isinstance(values, dict):
            return values
        kind = values.get("kind", "sign_flip")
        usual = {
            "scale": 5.0 if kind in UPDATE_ATTACKS else 1.0,
            "poisoned": 1.0 if kind in (*UPDATE_ATTACKS, "label_flip") else 0.5,
        }
        return values | {key: each for key, each in usual.items() if values.get(key) is None}

    @field_validator("trigger", mode="before")
    @classmethod
    def _check_pattern(cls, value: Any) -> Any:
        rows = value if isinstance(value, list) and all(type(r) is list for r in value) else []
        is_grid = len(set(map(len, rows))) == 1 and rows[0]
        is_bright = all(type(cell) in (int, float) and 0 <= cell <= 1 for r in rows for cell in r)
        if not (value in ("checker", "white") or (is_grid and is_bright)):
            raise ValueError("should be checker, white, or rows of brightness, as in [[1,0],[0,1]]")
        return value
