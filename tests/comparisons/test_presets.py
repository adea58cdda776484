"""Named comparisons, and variants of a strategy in rows of their own."""

import csv
from pathlib import Path

import numpy as np
import pytest

from fedweave.cli.main import main
from fedweave.comparisons.grid import expand_grid, parse_grid, read_presets
from fedweave.conf.compose import compose_settings
from fedweave.strategies.loading import build_client_half
from tests.support.runs import SMALL, STRATEGIES, outcome, refusal, run


def cells(*overrides):
    return list(expand_grid(*parse_grid(overrides)))


def stand_in(name, folder):
    """Give a preset that needs the user's data a small file of that form."""
    site, y = np.arange(40) % 4, np.arange(40) // 4 % 2
    x = np.random.default_rng(0).normal(size=(40, 2, 32))
    if name.endswith("har"):
        np.savez(folder / "har.npz", x=x, y=y, client=site)
        return [f"dataset.path={folder}/har.npz"]
    if not name.endswith(("heart", "schools")):
        return []
    header = "hospital,disease" if name.endswith("heart") else "site,score"
    rows = [f"{site[i]},{y[i]},{x[i, 0, 0]},{'test' if i > 31 else 'train'}" for i in range(40)]
    (folder / "rows.csv").write_text("\n".join([f"{header},x,split", *rows]))
    return [f"dataset.path={folder}/rows.csv"]


@pytest.mark.slow
@pytest.mark.parametrize("name", read_presets())
def test_each_preset_composes_and_is_in_the_manual(name, tmp_path):
    words = f"preset={name}", *stand_in(name, tmp_path)
    for cell in {cell.strategy: cell for cell in cells(*words)}.values():
        if name != "every_strategy":  # the same overrides for all, and Hydra is slow
            settings = compose_settings(cell.overrides)
            assert settings.strategy.name == cell.strategy.partition("@")[0]
            build_client_half(settings.strategy)
    assert f"preset={name}" in (Path(__file__).parents[2] / "docs/results.md").read_text()


def test_every_strategy_means_every_strategy():
    assert sorted(cell.strategy for cell in cells("preset=every_strategy")) == STRATEGIES


def test_a_preset_overrides_the_one_it_extends_and_the_user_overrides_both():
    last = cells("preset=unequal_groups", "rounds=7", "seeds=[5]")[-1]
    settings = compose_settings(last.overrides)
    assert (settings.rounds, settings.seed, settings.eval.every) == (7, 5, 10)
    assert (settings.partition.groups, settings.train.batch_size) == ([8, 6, 4, 2], 64)


def test_a_presets_overrides_for_strategies_that_are_left_out_are_dropped():
    options, overrides = parse_grid(["preset=ablations", "strategies=[local,fedper]"])
    assert options.baseline is None
    assert not [each for each in overrides if each.startswith("fedapa")]


def test_an_unknown_preset_is_refused(capsys):
    assert "Did you mean dirichlet?" in refusal(capsys, "compare", "preset=dirichlett")


@pytest.mark.slow
@pytest.mark.usefixtures("_without_plots")
def test_a_variant_has_its_own_row_and_inherits_its_strategys_overrides():
    overrides = [
        "strategies=[fedapa,fedapa@slow]",
        "fedapa.self_weight=0.3",
        "fedapa@slow.lr=0.001",
    ]
    assert main(["compare", *overrides, "seeds=[0]", *SMALL, "jobs=1", "out=out"]) == 0
    with Path("out/results.csv").open() as file:
        plain, slow = csv.DictReader(file)
    assert (plain["strategy"], slow["strategy"]) == ("fedapa", "fedapa@slow")
    alone = run("alone", "strategy.self_weight=0.3", "strategy.lr=0.001")
    assert outcome(slow["folder"]) == outcome(alone) != outcome(plain["folder"])
