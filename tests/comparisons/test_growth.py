"""A comparison that is given more rounds, or that tunes cheaply, repeats none of its work."""

import json
import shutil
from pathlib import Path

import pytest

import fedweave
from fedweave.cli.main import main
from fedweave.comparisons.forecast import Forecast
from fedweave.comparisons.growth import carry_on
from fedweave.conf.compose import compose_settings
from fedweave.server_app.app import serve
from fedweave.store.run_folder import RunFolder
from tests.support.federation import TappedGrid, run_on, validating_as
from tests.support.processes import PROJECT
from tests.support.runs import SMALL, metrics, outcome, refusal, run, summary

pytestmark = pytest.mark.usefixtures("_without_plots")

RELEASED = (
    *("strategies=[local,dbe]", "seeds=[0]", "clients=2", "partition=iid", "device=cpu"),
    *("dataset.train_limit=60", "dataset.test_limit=20", "eval.after_training=true"),
)


def compare(*overrides):
    return fedweave.compare(*SMALL, "seeds=[0]", "jobs=1", *overrides)


def seconds(folder):
    """No round takes exactly as long twice."""
    return [record["seconds"] for record in metrics(folder)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_more_rounds_carry_on_and_give_the_bits_of_a_fresh_run(capsys):
    setting = ("participation=0.75", "eval.every=2")
    words = ("strategies=[fedapa,fedadam]", *setting)
    short, long = (compare(*words, f"rounds={rounds}") for rounds in (3, 6))  # into two folders
    assert "2 of the runs will carry on from runs with fewer rounds" in capsys.readouterr().out
    for before, after in zip(short.results.itertuples(), long.results.itertuples(), strict=True):
        assert seconds(after.folder)[:3] == seconds(before.folder)
        fresh = run(after.strategy, f"strategy={after.strategy}", *setting, "rounds=6")
        assert outcome(after.folder) == outcome(fresh)
        assert summary(before.folder)["rounds"] == 3


@pytest.mark.parametrize("lengths", [(3, 4), (2, 3, 4)])
def test_a_round_that_won_only_as_the_last_gives_way_to_the_best_before_it(lengths):
    def grid():
        return TappedGrid(4, validating_as(0, 0.5, 0.9, 0.1))

    words = ("strategy=ditto", "eval.every=2", "eval.per_class=false")
    folder = run_on(grid(), "first", *words, f"rounds={lengths[0]}")
    for rounds in lengths[1:]:
        assert summary(folder)["selected_round"] == rounds - 1
        settings = compose_settings([*SMALL, *words, f"rounds={rounds}", f"out={rounds}"])
        assert not carry_on([folder], settings)
        serve(grid(), RunFolder(folder := Path(settings.out)))
    assert summary(folder)["selected_round"] == 2
    assert outcome(folder) == outcome(run_on(grid(), "fresh", *words, "rounds=4"))


@pytest.mark.parametrize(
    ("schedule", "grows"),
    [
        ("train.schedule=cosine", False),
        ("train.schedule=cosine train.schedule_rounds=9", True),
        ("train.schedule=exponential train.decay=0.5", True),
    ],
)
def test_a_schedule_lets_a_run_grow_only_if_its_rates_so_far_stay(schedule, grows):
    words = ("strategy=fedavg", *schedule.split())
    short = run("short", *words, "rounds=2").absolute()
    reason = carry_on([short], compose_settings([*SMALL, *words, "rounds=3", "out=long"]))
    assert (Path("long").exists(), "Set train.schedule_rounds" in reason) == (grows, not grows)
    if grows:
        assert main(["resume", "long", "engine.workers=0"]) == 0
        assert outcome("long") == outcome(run("fresh", *words, "rounds=3"))


def test_a_damaged_run_is_not_carried_on():
    short = run("short", "rounds=1").absolute()
    (short / "checkpoint/clients/0/1.safetensors").write_bytes(b"")
    assert "damaged" in carry_on([short], compose_settings([*SMALL, "out=long"]))
    assert not Path("long").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_released_comparison_is_reused_and_grows_but_for_a_corrected_strategy(capsys):
    shutil.copytree(PROJECT / "tests/formats/1-comparison", "out")
    old_dbe, old_local = sorted(Path("out/runs").absolute().iterdir())
    assert main(["report", "out"]) == 0
    assert (
        "dbe, seed 0, has a wrong result: fedweave 0.1 scored DBE without its bias"
        in capsys.readouterr().out
    )

    local, dbe = fedweave.compare(*RELEASED, "rounds=2", "jobs=1", "out=out").results.folder
    assert (Path(local), Path(dbe) == old_dbe) == (old_local, False)
    printed = capsys.readouterr().out
    assert "1 of the runs will be run again, since fedweave 0.1 scored DBE" in printed

    local, _ = fedweave.compare(*RELEASED, "rounds=3", "jobs=1", "out=out").results.folder
    assert metrics(local)[:2] == metrics(old_local)
    assert fedweave.open_run(local).settings["train"]["native"] is False


@pytest.mark.slow
@pytest.mark.exhaustive
def test_candidates_are_tried_cheaply_and_only_the_choice_runs_in_full(capsys):
    words = ("strategies=[local]", "tune.train.lr=1e-6,0.1", "seeds=[0,1]", "rounds=4", "out=out")
    found = compare(*words, "tune_seeds=[1]", "tune_rounds=3", "metric=loss")
    ran = {
        (each.settings["train"]["lr"], each.settings["seed"], each.summary["rounds"]): each.path
        for each in map(fedweave.open_run, Path("out/runs").iterdir())
    }
    assert set(ran) == {(1e-6, 1, 3), (0.1, 1, 3), (0.1, 0, 4), (0.1, 1, 4)}
    assert seconds(ran[0.1, 1, 4])[:3] == seconds(ran[0.1, 1, 3])
    (page,) = Path().rglob("report.html")
    assert "The candidates were tried for 3 rounds, with seeds [1]." in page.read_text("utf-8")
    (row,) = fedweave.open_run("out").table.itertuples()
    assert (row.name, row.seeds, row.tuned) == ("Local", 2, "train.lr=0.1")
    assert row.loss == pytest.approx(found.results.selected_loss.mean())
    assert row.loss_std == pytest.approx(found.results.selected_loss.std())


def test_cheap_tuning_needs_candidates(capsys):
    assert "need candidates" in refusal(capsys, "compare", "tune_rounds=2")


def test_the_forecast_goes_by_the_runs_that_are_most_alike():
    def planned(out, *overrides, logged=()):
        Path(out).mkdir()
        lines = (json.dumps({"round": at, "seconds": s}) for at, s in enumerate(logged, start=1))
        Path(out, "metrics.jsonl").write_text("".join(f"{line}\n" for line in lines))
        return compose_settings(["rounds=103", *overrides, f"out={out}"])

    runs = [
        planned("a", "strategy=fedavg", logged=[50, 6, 6]),  # 600 s left
        planned("b", "strategy=ditto", logged=[50, 12, 12]),  # 1200 s
        planned("c", "strategy=ditto", "seed=1"),  # 1236 s
        planned("d", "strategy=local"),  # 927 s, at the mean of the two paces
    ]
    assert Forecast(runs[2:], 2).time_left() == ""
    assert Forecast(runs, 2).time_left() == "about 33 minutes"
    assert Forecast(runs, 8).time_left() == "about 21 minutes"
    assert Forecast([*runs, planned("e", "model=cnn4")], 2).time_left() == "at least 33 minutes"
