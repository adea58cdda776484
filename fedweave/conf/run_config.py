"""Turns Flower's run config, the keys that `flwr run -c` takes, into overrides.

`pyproject.toml` declares every key as "", which here means that it was not given.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from fedweave.conf.overrides import PATH_KEYS, key_of, names_backbone, parsed_value
from fedweave.core.settings.values import shorten
from fedweave.errors import FedweaveError, UsageError

NAME_KEYS = {
    "experiment": "experiment",
    "strategy": "strategy",
    "model": "model",
    "dataset": "dataset",
    "wandb-mode": "wandb.mode",
}
NUMBER_KEYS = {
    "alpha": "partition.alpha",
    "num-clients": "clients",
    "num-server-rounds": "rounds",
    "fraction-train": "participation",
    "local-epochs": "train.epochs",
    "batch-size": "train.batch_size",
    "learning-rate": "train.lr",
    "seed": "seed",
}
SETTING_OF = NAME_KEYS | NUMBER_KEYS | {"dataset-path": "dataset.path", "out": "out"}
"""The setting that each key of the run config stands for."""


@dataclass(frozen=True)
class RunConfig:
    """What a `flwr run` asks for: a new run with these overrides, or a run folder to resume."""

    overrides: tuple[str, ...] = ()
    resume: str = ""
    flat_keys: tuple[str, ...] = ()  # those by which a message names its settings

    @classmethod
    def parse(cls, config: Mapping[str, object]) -> Self:
        given = {key: value for key, value in config.items() if value != ""}
        if unknown := given.keys() - {*SETTING_OF, "overrides", "resume"}:
            raise UsageError(f"{min(unknown)} is not a key of fedweave. Put settings in overrides.")
        if "resume" in given:
            folder = _text("resume", given.pop("resume"))
            if given:
                raise UsageError(
                    f"resume carries a run on as it is, so leave out {', '.join(given)}. "
                    "`fedweave resume RUN_DIR rounds=N` adds rounds."
                )
            return cls(resume=folder)
        others = _split(_text("overrides", given.pop("overrides", "")))
        latest = {key_of(each): each for each in others}
        usual = []
        for key, value in given.items():
            usual.append(override := _as_override(key, value))
            other = latest.get(SETTING_OF[key], override)
            if other != override and parsed_value(other) != parsed_value(override):
                raise UsageError(
                    f"{_as_typed(key, value)} contradicts {shorten(other)} in overrides. "
                    "Leave one out."
                )
        flat_keys = (key for key in SETTING_OF if key in given or SETTING_OF[key] not in latest)
        return cls((*others, *usual), flat_keys=tuple(flat_keys))

    def value_of(self, setting: str) -> object:
        """Return the value that is given for `setting`, or None."""
        given = [each for each in self.overrides if key_of(each) == setting]
        return parsed_value(given[-1]) if given else None

    @property
    def has_relative_paths(self) -> bool:
        paths = [self.resume, *map(self.value_of, PATH_KEYS)]
        return any(
            path and not re.match(r"[/~]|hf:|(imagenet|uniform|phones)$", path)
            for path in paths
            if isinstance(path, str)
        )

    @contextmanager
    def naming_keys_as_typed(self) -> Iterator[None]:
        """Reword an error, so that it says `learning-rate` to whoever types that for `train.lr`."""
        try:
            yield
        except FedweaveError as error:
            message = str(error)
            for key in self.flat_keys:
                setting = re.escape(SETTING_OF[key])
                # Without a dot, it may also be an ordinary word, as `rounds` is.
                ending = r"\.?(?!\S)|[=,]" if "." in setting else "="
                as_key = rf"(?<!\S){setting}(?={ending})|^{setting}(?= )"
                message = re.sub(as_key, key, message, flags=re.MULTILINE)
            error.args = (message,)
            raise


def _as_override(key: str, value: object) -> str:
    """Write the value so that Hydra reads no list, sweep or interpolation into it."""
    setting = SETTING_OF[key]
    if key in NUMBER_KEYS:
        return f"{setting}={_number(key, value)}"
    override = f"{setting}='{(text := _text(key, value))}'"
    is_kept_from_hydra = setting in PATH_KEYS or names_backbone(override)
    if not (is_kept_from_hydra or re.fullmatch(r"\w[\w.-]*", text)):
        raise UsageError(f"{_as_typed(key, value)} is refused: it should be a single name.")
    return override


def _number(key: str, value: object) -> int | float:
    """Read a number, also from between the quotes that `pyproject.toml` has for each key."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(str(value))
    raise UsageError(f"{_as_typed(key, value)} is refused: it should be a number.")


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{_as_typed(key, value)} is refused: it should be text, in quotes.")
    return value


def _split(overrides: str) -> list[str]:
    try:
        return shlex.split(overrides)
    except ValueError as error:
        typed = _as_typed("overrides", overrides)
        raise UsageError(f"{typed} cannot be split into words: {error}.") from error


def _as_typed(key: str, value: object) -> str:
    return f"{key}={str(value).lower() if isinstance(value, bool) else shorten(repr(value))}"
