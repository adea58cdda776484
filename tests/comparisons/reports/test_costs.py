"""Time and bytes to a target, and variants as rows, on runs whose numbers are made up."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from fedweave.comparisons.reports.curves import mean_curve
from fedweave.comparisons.reports.gathering import gather
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.plots import plots_of
from fedweave.comparisons.reports.results import make_scenarios
from fedweave.comparisons.reports.statistics import Ratio
from fedweave.core.settings.protection import PrivacySettings
from fedweave.datasets.images import SPLITS
from fedweave.store.run_folder import RunFolder
from tests.comparisons.reports.test_answers import read, with_summary
from tests.comparisons.reports.test_report import DEFAULTS, report
from tests.support.runs import refusal

pytestmark = pytest.mark.usefixtures("_without_plots")


def timed(path, validations, pace=None, up=4, name="fedavg", **changes):
    """A round takes `pace` simulated seconds and 3 real ones, and sends `up` MB up and 2 down.

    Test accuracy is 10 points below validation. Without a pace, the run is as a release stored it.
    """
    changes |= {"out": path, "strategy": DEFAULTS.strategy.model_copy(update={"name": name})}
    folder = RunFolder.create(DEFAULTS.model_copy(update=changes | {"clients": 2}))
    folder.write_holdings(list("abcde"), [[1] * 5] * 2)
    for number, validation in enumerate(validations, 1):
        test = round(validation - 0.1, 2)
        record = {"round": number, "seconds": 3, "bytes_up": up * 10**6, "bytes_down": 2 * 10**6}
        if pace:
            record |= {"simulated_seconds": number * pace, "wire_up": 5e6, "wire_down": 7e6}
        scores = {"accuracy": test, "validation_accuracy": validation}
        folder.append_metrics(record | scores | {"client_accuracy": [test - 0.05, test + 0.05]})
    folder.write_summary(
        scores
        | {"status": "finished", "scored": "global", "seconds": 9, "versions": {}, "hardware": {}}
        | {"client_names": ["0", "1"], "client_images": {split: [10, 10] for split in SPLITS}}
    )
    return folder


def costs(lines):
    """The table of costs, as a dictionary for each row."""
    at = next(n for n, line in enumerate(lines) if "MB up" in line)
    rows = lines[at + 1 : lines.index([""], at)]
    return {row[0]: dict(zip(lines[at][1:], row[1:], strict=True)) for row in rows}


@pytest.fixture
def _race():
    """Float32 ends after 40 s and 80 s. Float16 is as good after 20 s and 10 s."""
    timed("all/a0", [0.3, 0.4, 0.5, 0.6], 10)
    timed("all/a1", [0.3, 0.4, 0.5, 0.7], 20, seed=1)
    timed("all/b0", [0.3, 0.4, 0.5, 0.5, 0.6, 0.7], 4, 1, transfer="float16")
    timed("all/b1", [0.6, 0.7, 0.7, 0.7, 0.7, 0.7], 5, 1, transfer="float16", seed=1)


@pytest.mark.usefixtures("_race")
def test_each_seed_races_to_its_own_baseline_in_every_format(capsys):
    text, lines = report(capsys, "all", "target=baseline", "out=out")
    slow, quick = costs(lines).values()
    assert list(slow.values())[:5] == ["4.0", "60.0", "–", "16.0", "8.0"]
    assert (quick["Rounds to 65.0%"], quick["Simulated s"]) == ("3.5", "15.0")
    assert (quick["MB up"], quick["MB down"]) == ("3.5", "7.0")
    assert (
        "The target is the accuracy of FedAvg (float32). FedAvg (float16) reaches it 4.0 (" in text
    )
    row = read("out/table.csv")[1]
    assert (row["strategy"], row["transfer"], row["name"]) == (
        "fedavg",
        "float16",
        "FedAvg (float16)",
    )
    # The ratios are 2 and 8, whose logarithms have the standard error ln 2. t(0.975, 1) = 12.706.
    assert float(row["speedup_high"]) == pytest.approx(4 * 2**12.706, rel=1e-3)
    assert float(row["difference"]) == pytest.approx(0.05)
    assert float(row["worst_tenth"]) == pytest.approx(0.55)
    assert (float(row["wire_up_to_target"]), float(row["wire_down"])) == (17.5e6, 42e6)
    seconds = [line["simulated_seconds_to_target"] for line in read("out/results.csv")]
    assert seconds == ["40", "80", "20", "10"]
    for file in ("table.md", "table.tex", "results.md", "results.tex", "report.html"):
        content = Path("out", file).read_text(encoding="utf-8")
        assert all(cell in content for cell in ("Simulated s", "15.0", "MB down", "Worst tenth"))
        assert ("Wire MB up" in content) == (not file.startswith("table"))


@pytest.mark.usefixtures("_race")
def test_a_seed_that_misses_the_target_leaves_only_a_bound(capsys):
    text, lines = report(capsys, "all", "target=0.6", "baseline=fedavg@float16", "out=out")
    missed = list(costs(lines)["FedAvg (float32)"].values())
    assert missed[:5] == ["> 4.0 (1 of 2)", "> 60.0", "–", "> 16.0", "> 8.0"]
    assert "60% on test data" in text
    row = read("out/table.csv")[0]
    assert (row["seeds_at_target"], row["simulated_seconds_to_target"], row["speedup"]) == (
        ("1", "", "")
    )
    _, lines = report(capsys, "all", "target=0.9", "out=out")
    assert list(costs(lines)["FedAvg (float32)"].values())[:2] == ["not reached", "> 60.0"]


def test_the_baseline_reaches_the_default_target_in_every_seed_whatever_test_data_says(capsys):
    timed("all/a0", [0.3, 0.62, 0.63], 1)
    timed("all/a1", [0.7, 0.8, 0.9], 1, seed=1)
    assert costs(report(capsys, "all", "out=out")[1])["FedAvg"]["Rounds to 60%"] == "1.5"


def test_a_curve_averages_what_each_seed_had_scored_by_then():
    timed("all/a0", [0.2, 0.4, 0.6], 10)
    timed("all/a1", [0.4, 0.8], 25, seed=1)
    (scenario,) = make_scenarios(gather([Path("all")]))
    curve = mean_curve(scenario.rows[0], "accuracy", "simulated_seconds", "std")
    assert {at: found.mean for at, found in curve} == pytest.approx({25: 0.3, 30: 0.4, 50: 0.6})


@pytest.mark.usefixtures("_race")
def test_each_table_of_costs_says_how_far_it_counts(capsys):
    text, _ = report(capsys, "all", "target=0.5", "out=out")
    assert "Cost to the target of 50%" in text
    for file in ("results.md", "results.tex", "report.html"):
        content = Path("out", file).read_text(encoding="utf-8")
        content = content.rpartition("<h2>")[2]  # the page opens with the paper's table
        marks = ("Cost to the target", "Times as soon", "bytes of the whole run", "Wire MB up")
        assert sorted(marks, key=content.index) == list(marks)


@pytest.mark.parametrize(("spread", "ends"), [("std", (5.86, 74.14)), ("interval", (0, 100))])
def test_a_plot_has_its_target_and_its_bands_are_the_tables_spread(spread, ends):
    timed("all/a0", [0.2, 0.6], 10)
    timed("all/a1", [0.4, 0.8], 10, seed=1)
    manifest = replace(gather([Path("all")]), target=0.55, display=Display(spread=spread))
    plots = [plot for plot in plots_of(make_scenarios(manifest)) if "-by-" in plot.name]
    assert len(plots) == 4
    for plot in plots:
        (axes,) = plot.figure.axes
        heights = axes.collections[0].get_paths()[0].vertices[:, 1]
        assert (heights.min(), heights.max()) == pytest.approx(ends, abs=0.01)
        assert list(axes.lines[-1].get_ydata()) == pytest.approx([55, 55])
        assert "target of 55%" in plot.caption


def test_no_positive_bound_is_shown_as_zero():
    assert str(Ratio(1.5, 0.0191, 118)) == "1.5 (0.019–118.0)"
    assert str(Ratio(0.004, 0.0002, 0.08)) == "0.0040 (0.00020–0.08)"


def test_no_time_is_made_up_for_a_run_that_recorded_none(capsys):
    timed("all/old", [0.3, 0.6])
    _, lines = report(capsys, "all", "out=out")
    assert list(costs(lines)["FedAvg"])[:3] == ["Rounds to 60%", "MB up", "MB down"]
    assert "Wire" not in Path("out/results.md").read_text(encoding="utf-8")

    shutil.rmtree("all")
    resumed = timed("all/old", [0.3])
    later = {"round": 2, "wire_up": 1, "wire_down": 1, "accuracy": 0.5, "validation_accuracy": 0.6}
    resumed.append_metrics(next(resumed.read_metrics()) | later)
    timed("all/recent", [0.3, 0.6], 10, name="fedprox")
    _, lines = report(capsys, "all", "out=out")
    assert [row["Simulated s"] for row in costs(lines).values()] == ["–", "10.0"]
    assert [line["wire_up"] for line in read("out/results.csv")] == ["", "10000000.0"]
    assert [line["real_seconds"] + line["speedup"] for line in read("out/table.csv")] == ["", ""]


def test_devices_race_in_real_seconds(capsys):
    devices = DEFAULTS.dataset.model_copy(update={"name": "devices"})
    timed("all/a", [0.3, 0.4, 0.6], dataset=devices, secure=False)
    timed("all/b", [0.3, 0.6, 0.6], dataset=devices, secure=True)
    rows = costs(report(capsys, "all", "out=out")[1])
    assert (rows["FedAvg (masked)"]["Real s"], rows["FedAvg (unmasked)"]["Real s"]) == (
        "6.0",
        "9.0",
    )
    assert rows["FedAvg (masked)"]["Times as soon"] == "1.5"


def test_a_private_row_shows_the_epsilon_that_it_spent(capsys):
    timed("all/a", [0.6], 1)
    private = timed("all/b", [0.5], 1, privacy=PrivacySettings(epsilon=8))
    with_summary(private, privacy={"epsilon": 7.964})
    _, lines = report(capsys, "all", "out=out")
    assert [(line[0], line[-1]) for line in lines[:3]] == [
        ("Strategy", "ε"),
        ("FedAvg", "–"),
        ("FedAvg (ε = 8.0, unit=record)", "7.96 (record)"),
    ]
    assert read("out/table.csv")[1]["epsilon"] == "7.964"
    assert r"FedAvg ($\varepsilon$ = 8.0, unit=record)" in Path("out/table.tex").read_text(
        encoding="utf-8"
    )
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], cwd="out", check=True)


def test_several_strategies_keep_a_table_for_each_value_unless_rows_names_the_axis(capsys):
    for name in ("fedavg", "fedper"):
        for transfer in ("float16", "float32"):
            timed(f"all/{name}-{transfer}", [0.5], 1, name=name, transfer=transfer)
    text, _ = report(capsys, "all", "out=out")
    assert {"## transfer=float16", "## transfer=float32"} <= set(text.splitlines())
    _, lines = report(capsys, "all", "rows=transfer", "baseline=fedper", "out=out")
    assert len(costs(lines)) == 4
    assert "vs FedPer (float16)" in lines[0]
    assert "pacing, but that is not an axis" in refusal(capsys, "report", "all", "rows=pacing")
    assert "and not clients" in refusal(capsys, "report", "all", "rows=[clients]")


def test_a_rows_name_has_its_length_only_if_that_tells_it_apart(capsys):
    timed("all/a", [0.5], rounds=1)
    timed("all/b", [0.5, 0.5], rounds=2, transfer="float16")
    text, lines = report(capsys, "all", "rows=[transfer,rounds]", "out=out")
    assert list(costs(lines)) == ["FedAvg (float32)", "FedAvg (float16)"]
    assert "The runs differ in rounds: FedAvg (float32) 1, FedAvg (float16) 2." in text
    timed("all/c", [0.5, 0.5], rounds=2)
    _, lines = report(capsys, "all", "rows=[transfer,rounds]", "out=out")
    assert list(costs(lines))[::2] == ["FedAvg (rounds=1, float32)", "FedAvg (rounds=2, float32)"]


def test_variants_on_other_data_never_share_a_table():
    timed("all/a", [0.5]).write_digests({"dataset": "a" * 64})
    timed("all/b", [0.5], transfer="float16").write_digests({"dataset": "b" * 64})
    assert len(make_scenarios(gather([Path("all")]))) == 2
