"""Named comparisons: the words that `preset=NAME` stands for."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from fedweave.conf.overrides import key_of
from fedweave.errors import UsageError
from fedweave.settings.values import suggest

PRESETS = Path(__file__).with_suffix(".yaml")
KEY = "preset"


def read_presets() -> dict[str, list[str]]:
    texts: dict[str, str] = yaml.safe_load(PRESETS.read_text(encoding="utf-8"))
    return {name: text.split() for name, text in texts.items()}


def expand_preset(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words of the preset that `words` name and do not override, and `words` without it."""
    own = [word for word in words if key_of(word) != KEY]
    names = [word.partition("=")[2] for word in words if key_of(word) == KEY]
    if not names:
        return [], own
    presets = read_presets()
    if len(names) > 1 or names[0] not in presets:
        raise UsageError(
            f"preset={','.join(names)} is not known.{suggest(names[0], presets)} "
            f"Choose one of: {', '.join(presets)}."
        )
    inherited, further = expand_preset(presets[names[0]])
    overridden = set(map(key_of, own))
    return [word for word in (*inherited, *further) if key_of(word) not in overridden], own
