"""Expands overrides into many runs: those of a `--multirun`, or the grid of a comparison."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from fedweave.comparisons.options import GridOptions
from fedweave.comparisons.reports.variants import ROW_KEYS, VARIANT, is_among
from fedweave.conf.compose import CONFIG_DIR, compose_settings, parse_overrides
from fedweave.conf.overrides import check_sweep, count_sweeps, expand_sweeps, key_of, value_of
from fedweave.core.settings.run import Settings
from fedweave.core.settings.values import suggest
from fedweave.errors import UsageError

EVERY_STRATEGY = "tune"


@dataclass(frozen=True)
class Cell:
    strategy: str
    seed: int
    axes: dict[str, str]
    candidate: str
    overrides: list[str]
    fold: int | None = None

    @property
    def name(self) -> str:
        axes = (f"{key}={value}" for key, value in self.axes.items())
        return " ".join(filter(None, [self.strategy, self.candidate, *axes]))

    def __str__(self) -> str:
        return f"{self.name} seed={self.seed}" + ("" if self.fold is None else f" fold={self.fold}")


def expand_multirun(overrides: Sequence[str], parent: Path) -> list[tuple[list[str], Settings]]:
    """Compose each run's overrides and settings. The runs get numbered folders under `parent`."""
    return [
        (list(own), compose_settings([*own, f"out={parent / str(number)}"]))
        for number, own in enumerate(expand_sweeps(overrides))
    ]


def parse_grid(overrides: Sequence[str]) -> tuple[GridOptions, list[str]]:
    """Separate the grid's options from the overrides for its runs, with those of a preset."""
    of_preset, own = _expand_preset(overrides)
    strategies = GridOptions.take_from([*of_preset, *own])[0].strategies
    kept = [override for override in of_preset if not _is_for_others(override, strategies)]
    return GridOptions.take_from([*kept, *own])


def expand_grid(options: GridOptions, overrides: Sequence[str]) -> Iterator[Cell]:
    """Yield the cells seed by seed, so that a comparison that is cut short already has pairs."""
    common, own = _by_strategy(overrides, options.strategies)
    check_sweep(len(options.seeds) * count_sweeps(common) * sum(map(count_sweeps, own.values())))
    for seed, setting, strategy in itertools.product(
        options.seeds, expand_sweeps(common), options.strategies
    ):
        axes = {key_of(each): value_of(each) for each in setting if each not in common}
        if clash := axes.keys() & set(map(key_of, own[strategy])):
            raise UsageError(f"{min(clash)} is both an axis and set for {strategy}. Choose one.")
        for choice in expand_sweeps(own[strategy]):
            tried = (each.removeprefix("strategy.") for each in choice if each not in own[strategy])
            of_run = [*setting, f"strategy={_strategy_of(strategy)}", *choice, f"seed={seed}"]
            yield from _each_fold(Cell(strategy, seed, axes, " ".join(tried), of_run))


def _each_fold(cell: Cell) -> list[Cell]:
    """Expand `folds=K` into K cells. Any other value is left for the settings to refuse."""
    given = {key_of(each): value_of(each) for each in cell.overrides}
    if "fold" in given:
        raise UsageError("fold is for a single run. With folds=K, a comparison runs all K.")
    if not (count := given.get("folds", "")).isdecimal():
        return [cell]
    check_sweep(int(count))
    folds = range(max(1, int(count)))
    return [replace(cell, overrides=[*cell.overrides, f"fold={k}"], fold=k) for k in folds]


def expand_trials(options: GridOptions, overrides: Sequence[str]) -> list[Cell]:
    """List the runs that choose among the candidates, if these are not to run in full."""
    if not (options.tune_seeds or options.tune_rounds):
        return []
    at_seeds = options.model_copy(update={"seeds": options.tune_seeds or options.seeds})
    shorter = [f"rounds={options.tune_rounds}"] if options.tune_rounds else []
    cells = (cell for cell in expand_grid(at_seeds, overrides) if cell.candidate)
    if not (trials := [replace(each, overrides=each.overrides + shorter) for each in cells]):
        raise UsageError(
            "tune_seeds and tune_rounds need candidates to try, such as tune.train.lr=0.01,0.05."
        )
    return trials


def read_presets() -> dict[str, list[str]]:
    texts: dict[str, str] = yaml.safe_load((CONFIG_DIR / "presets.yaml").read_bytes())
    return {name: text.split() for name, text in texts.items()}


def _expand_preset(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return what the preset among `overrides` adds to them, and `overrides` without it."""
    own = [override for override in overrides if key_of(override) != "preset"]
    names = [value_of(override) for override in overrides if key_of(override) == "preset"]
    if not names:
        return [], own
    presets = read_presets()
    if len(names) > 1 or names[0] not in presets:
        raise UsageError(
            f"preset={','.join(names)} is not known.{suggest(names[0], presets)} "
            f"Choose one of: {', '.join(presets)}."
        )
    inherited, further = _expand_preset(presets[names[0]])
    overridden = set(map(key_of, own))
    return [each for each in (*inherited, *further) if key_of(each) not in overridden], own


def _is_for_others(override: str, strategies: list[str]) -> bool:
    """Tell whether a preset's override is for a strategy that the user has left out."""
    if key_of(override) == "baseline":
        return value_of(override) not in strategies
    prefix = key_of(override).partition(".")[0]
    is_strategy = (CONFIG_DIR / "strategy" / f"{_strategy_of(prefix)}.yaml").exists()
    return is_strategy and prefix not in _prefixes(strategies)


def _by_strategy(
    overrides: Sequence[str], strategies: list[str]
) -> tuple[list[str], dict[str, list[str]]]:
    """Separate the overrides for all runs from each strategy's own, such as `fedprox.mu=0.1`."""
    common = []
    own: dict[str, dict[str, str]] = {prefix: {} for prefix in _prefixes(strategies)}
    for override in overrides:
        prefix, dot, rest = override.partition(".")
        if plural := {"strategy": "strategies", "seed": "seeds"}.get(key_of(override)):
            raise UsageError(f"{override} is for a single run. A comparison takes {plural}=[...].")
        if prefix not in own or not dot:
            common.append(override)
            continue
        is_of_strategy = "." not in key_of(rest) and (
            not is_among(key_of(rest), ROW_KEYS) or _has_key(prefix, key_of(rest), overrides)
        )
        for_run = f"strategy.{rest}" if is_of_strategy else rest
        if not is_among(key_of(for_run), ["strategy", *ROW_KEYS]):
            raise UsageError(
                f"{override}: only the keys of strategy, {', '.join(ROW_KEYS)} may differ "
                "between rows, or their runs could not be paired."
            )
        own[prefix][key_of(for_run)] = for_run
    return common, {
        name: list((own[EVERY_STRATEGY] | own[_strategy_of(name)] | own[name]).values())
        for name in strategies
    }


def _has_key(row: str, key: str, overrides: Sequence[str]) -> bool:
    """Tell whether a row's strategy has this key itself. A user's may have `rounds`."""
    if row == EVERY_STRATEGY:
        return False
    folders = [each for each in overrides if key_of(each) == "hydra.searchpath"]
    return key in dict(parse_overrides([*folders, f"strategy={_strategy_of(row)}"]).strategy)


def _prefixes(strategies: list[str]) -> set[str]:
    """List what may stand before the first dot of an override that is not for all runs."""
    return {EVERY_STRATEGY, *strategies, *map(_strategy_of, strategies)}


def _strategy_of(row: str) -> str:
    return row.partition(VARIANT)[0]
