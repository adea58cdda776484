"""The words of `fedweave compare`, as a grid of runs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import yaml
from annotated_types import Gt, Le, MinLen
from pydantic import ValidationError

from fedweave.conf.compose import CONFIG_DIR
from fedweave.conf.overrides import expand_sweeps, key_of
from fedweave.conf.presets import expand_preset
from fedweave.errors import UsageError
from fedweave.settings.values import Count, Section, explain

EVERY_STRATEGY = "tune"
VARIANT = "@"  # as in fedapa@printed, a row of its own for a strategy with other keys


class GridOptions(Section):
    strategies: Annotated[list[str], MinLen(1)] = ["fedavg", "local", "fedapa"]  # noqa: RUF012
    seeds: Annotated[list[int], MinLen(1)] = [0, 1, 2]  # noqa: RUF012
    baseline: str | None = None
    target: Annotated[float, Gt(0), Le(1)] | None = None
    jobs: Count | None = None

    @classmethod
    def take_from(cls, words: Sequence[str]) -> tuple[Self, list[str]]:
        """The options among `words`, and the other words. Both include those of a preset."""
        of_preset, words = expand_preset(words)
        chosen = cls._parse_all([*of_preset, *words])
        words = [*(word for word in of_preset if not chosen._is_about_another(word)), *words]
        others = [word for word in words if key_of(word) not in cls.model_fields]
        return cls._parse_all(words), others

    def _is_about_another(self, word: str) -> bool:
        """Whether a preset's word is for a strategy that the user has left out."""
        key, _, value = word.partition("=")
        if key == "baseline":
            return value not in self.strategies
        owner = key.partition(".")[0]
        is_strategy = (CONFIG_DIR / "strategy" / f"{_strategy_of(owner)}.yaml").exists()
        return is_strategy and owner not in _owners(self.strategies)

    @classmethod
    def _parse_all(cls, words: Sequence[str]) -> Self:
        given = {
            key_of(word): word.partition("=")[2]
            for word in words
            if key_of(word) in cls.model_fields
        }
        try:
            options = cls(**{key: _parse(key, text) for key, text in given.items()})
        except ValidationError as error:
            raise UsageError(explain(error)) from error
        for key, values in (("strategies", options.strategies), ("seeds", options.seeds)):
            if len(set(values)) < len(values):
                raise UsageError(f"{key}={given[key]} names one twice.")
        return options


def _parse(key: str, text: str) -> Any:
    if key == "baseline":
        return text
    try:
        is_list = key in ("strategies", "seeds")
        return yaml.safe_load(f"[{text}]" if is_list and not text.startswith("[") else text)
    except yaml.YAMLError as error:
        raise UsageError(f"{key}={text} cannot be parsed. Write a list as [a,b].") from error


@dataclass(frozen=True)
class Cell:
    strategy: str
    seed: int
    axes: dict[str, str]
    candidate: str
    overrides: list[str]


def expand_grid(options: GridOptions, words: Sequence[str]) -> Iterator[Cell]:
    """Seed by seed, so that a comparison that is cut short already has pairs."""
    if options.baseline not in (None, *options.strategies):
        raise UsageError(f"baseline={options.baseline} is not among the strategies.")
    common, own = _sort_words(words, options.strategies)
    for seed, setting, strategy in itertools.product(
        options.seeds, expand_sweeps(common), options.strategies
    ):
        axes = {key_of(word): word.partition("=")[2] for word in setting if word not in common}
        if clash := axes.keys() & set(map(key_of, own[strategy])):
            raise UsageError(f"{min(clash)} is both an axis and set for {strategy}. Choose one.")
        for choice in expand_sweeps(own[strategy]):
            tried = (word.removeprefix("strategy.") for word in choice if word not in own[strategy])
            overrides = [*setting, f"strategy={_strategy_of(strategy)}", *choice, f"seed={seed}"]
            yield Cell(strategy, seed, axes, " ".join(tried), overrides)


def _sort_words(
    words: Sequence[str], strategies: list[str]
) -> tuple[list[str], dict[str, list[str]]]:
    """The words for all runs, and each strategy's own, such as `fedprox.mu=0.1`."""
    common = []
    own: dict[str, dict[str, str]] = {name: {} for name in _owners(strategies)}
    for word in words:
        owner, dot, rest = word.partition(".")
        if key_of(word) in ("strategy", "seed"):
            plural = "strategies" if key_of(word) == "strategy" else "seeds"
            raise UsageError(f"{word} is for a single run. A comparison takes {plural}=[...].")
        if owner not in own or not dot:
            common.append(word)
            continue
        override = rest if "." in key_of(rest) else f"strategy.{rest}"
        if not override.startswith(("strategy.", "train.")):
            raise UsageError(
                f"{word}: only strategy.* and train.* keys may differ between strategies, "
                "or their runs could not be paired."
            )
        own[owner][key_of(override)] = override
    return common, {
        name: list((own[EVERY_STRATEGY] | own[_strategy_of(name)] | own[name]).values())
        for name in strategies
    }


def _owners(strategies: list[str]) -> set[str]:
    """What may stand before the first dot of a word that is not for all runs."""
    return {EVERY_STRATEGY, *strategies, *map(_strategy_of, strategies)}


def _strategy_of(row: str) -> str:
    return row.partition(VARIANT)[0]
