"""Picks out the settings and results that may go to an outside service.

Any text that a user typed may be a path, a column or a label. So only numbers go, fedweave's own
words, and the names of the strategy and the network. A new key is safe without a change here.
"""

import re
from functools import cache
from importlib.resources import files
from typing import Any

from fedweave.core.settings.run import Settings

PLAIN_NAME = r"\w+"
NETWORK = r"\w+|timm:\w+(\.\w+)?"  # neither a folder nor an import path
NUMBER = r"-?\d+(\.\d*)?(e[-+]?\d+)?"
CANDIDATE = rf"([a-z_.]+={NUMBER},? ?)*"
TEXTS = {
    **dict.fromkeys(("strategy", "strategy.name", "scored", "status"), PLAIN_NAME),
    **dict.fromkeys(("model", "model.name"), NETWORK),
    "fleet": "uniform|phones",
    "tuned": CANDIDATE,
}
"""The pattern of the texts that may go, by setting or column."""

NEVER = ("model.args", "partition.args", "error", "folder")  # even their keys are free text


def shareable_settings(settings: Settings) -> dict[str, Any]:
    def kept(values: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {
            key: kept(value, f"{key}.") if isinstance(value, dict) else value
            for key, value in values.items()
            if (isinstance(value, dict) and not prefix) or _may_go(prefix + key, value)
        }

    return kept(settings.as_dict(), "")


def shareable_table(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replace each other text by a number, so that the rows can still be told apart."""
    codes: dict[str, str] = {}

    def shown(key: str, value: Any) -> Any:
        is_number = isinstance(value, str) and re.fullmatch(NUMBER, value) and "path" not in key
        if is_number or _may_go(key, value):
            return value
        return codes.setdefault(str(value), f"value {len(codes) + 1}")

    return [{k: shown(k, v) for k, v in record.items() if k not in NEVER} for record in records]


def _may_go(key: str, value: Any) -> bool:
    if key in NEVER:
        return False
    if isinstance(value, str):
        return value in _own_words() or bool(key in TEXTS and re.fullmatch(TEXTS[key], value))
    if isinstance(value, list | tuple):
        return all(isinstance(each, int | float) for each in value)
    return value is None or isinstance(value, int | float)


@cache
def _own_words() -> set[str]:
    """Gather the choices that the settings offer, and the names in Hydra's groups."""
    words: set[str] = set()
    pending: list[Any] = [Settings.model_json_schema()]
    while pending:
        if isinstance(part := pending.pop(), dict):
            words.update(map(str, [*part.get("enum", ()), part.get("const")]))
            pending += part.values()
        elif isinstance(part, list):
            pending += part
    groups = (each for each in files("fedweave.conf").iterdir() if each.is_dir())
    return words | {file.name.removesuffix(".yaml") for each in groups for file in each.iterdir()}
