"""The kinds of value that settings take, and the message that refuses one."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from annotated_types import Ge, Gt, Le, Lt
from pydantic import BaseModel, ConfigDict, ValidationError, model_serializer

Count = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Ge(0), Le(1)]
BelowOne = Annotated[float, Ge(0), Lt(1)]
Participation = float | tuple[float, float]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class ExtendedSection(Section):
    """Writes the keys that fedweave 0.1 lacked only where they are not at their default.

    So stored runs keep their identity and their folder names, and its devices read the settings.
    """

    later_keys: ClassVar[tuple[str, ...]]

    @model_serializer(mode="wrap")
    def _without_later_defaults(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if self._is_written(key)}

    def _is_written(self, key: str) -> bool:
        is_later = key in self.later_keys
        return not is_later or getattr(self, key) != type(self).model_fields[key].default


def explain(error: ValidationError, section: str = "") -> str:
    """One line for each refused value, with the key spelled as the user would type it."""
    lines = []
    for problem in error.errors():
        path = [part for part in (section, *problem["loc"]) if part and isinstance(part, str)]
        if path[0] in ("partition", "engine") and len(path) > 2:
            del path[1]  # pydantic puts the union's tag here
        key, value = ".".join(path), problem["input"]
        if problem["type"] == "extra_forbidden":
            lines.append(f"{key} is not a setting. `fedweave run --cfg job` lists them.")
        elif problem["type"] == "missing" or value is None:
            lines.append(f"{key} needs a value: add {key}=...")
        else:
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            lines.append(f"{key}={value} is refused: it {reason}.")
    return "\n".join(lines)


def suggest(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
