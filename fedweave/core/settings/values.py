"""Defines the kinds of value that settings take, and the message that refuses one."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

# By pydantic's type of error, the texts that would be right without their quotes.
UNQUOTED = {
    "bool_type": "true|false",
    "int_type": r"-?\d+",
    "float_type": r"-?\d+(\.\d+)?(e[-+]?\d+)?",
}
MOST_PROBLEMS = 10
MOST_CLIENTS = 20_000
MOST_WORKERS = 1024
LONGEST_SIDE = 2048
# A float32 ends at 3e38, and at 1e-38.
LARGEST, SMALLEST = 1e30, 1e-30

Count = Annotated[int, Ge(1), Le(10**12)]  # room for those who write a huge number for "all"
Rounds = Annotated[int, Ge(1), Le(10**9)]
Epochs = Annotated[int, Ge(1), Le(10**6)]
Clients = Annotated[int, Ge(1), Le(MOST_CLIENTS)]
Workers = Annotated[int, Ge(1), Le(MOST_WORKERS)]  # processes or threads
Seed = Annotated[int, Ge(0), Le(2**63 - 1)]
Real = Annotated[float, Ge(-LARGEST), Le(LARGEST)]
Positive = Annotated[float, Ge(SMALLEST), Le(LARGEST)]
NonNegative = Annotated[float, Ge(0), Le(LARGEST)]
Share = Annotated[float, Ge(0), Le(1)]
BelowOne = Annotated[float, Ge(0), Lt(1)]
PositiveShare = Annotated[float, Gt(0), Le(1)]
Participation = PositiveShare | tuple[PositiveShare, PositiveShare]

BOUNDS = {
    "ge": "be at least",
    "gt": "be above",
    "le": "not be more than the limit of",
    "lt": "be below",
}


class Section(BaseModel):
    """A group of settings that is checked strictly, and never changes."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


def named_or_imported(names: Sequence[str], what: str) -> AfterValidator:
    """Accept one of these names, or the import path of a user's class."""

    def check(value: str) -> str:
        if not (value in names or ("." in value and all(map(str.isidentifier, value.split("."))))):
            raise ValueError(f"should be {', '.join(names)}, or the import path of {what}")
        return value

    return AfterValidator(check)


def explain(error: ValidationError, section: str = "") -> str:
    """Return a line for each refused value, with the key spelled as the user would type it."""
    lines = []
    for problem in error.errors():
        path = [part for part in (section, *problem["loc"]) if part and isinstance(part, str)]
        if len(path) > 2 and path[0] in ("partition", "engine"):
            del path[1]  # pydantic puts the union's tag here
        key, value = ".".join(path), problem["input"]
        if problem["type"] == "extra_forbidden":
            lines.append(f"{key} is not a setting. `fedweave run --cfg job` lists them.")
        elif problem["type"] == "missing" or value is None:
            lines.append(f"{key} needs a value: add {key}=...")
        elif _is_needlessly_quoted(value, problem["type"]):
            text = _typed(value)
            lines.append(f'{key}="{text}" is refused: it {_reason(problem)}, without quotes.')
        else:
            lines.append(f"{key}={_typed(value)} is refused: it {_reason(problem)}.")
    return "\n".join(list(dict.fromkeys(lines))[:MOST_PROBLEMS])


def _is_needlessly_quoted(value: object, kind: str) -> bool:
    return isinstance(value, str) and kind in UNQUOTED and bool(re.fullmatch(UNQUOTED[kind], value))


def _reason(problem: Mapping[str, Any]) -> str:
    for kind, bound in problem.get("ctx", {}).items():
        if kind in BOUNDS:  # pydantic would write out all the digits of 1e30
            return f"should {BOUNDS[kind]} {bound:{'g' if isinstance(bound, float) else 'd'}}"
    return str(problem["msg"]).removeprefix("Value error, ").removeprefix("Input ")


def _typed(value: object) -> str:
    try:
        return shorten(str(value))
    except ValueError:  # Python prints no integer of over 4300 digits
        return "..."


def shorten(text: str, most: int = 200) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def suggest(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
