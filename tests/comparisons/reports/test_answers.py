"""The table of a whole comparison, the answer in words and the sites, from made-up runs."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fedweave.comparisons.reports.entries import Entry, Manifest
from fedweave.core.settings.inputs import Dirichlet, Natural
from tests.comparisons.reports.test_report import DEFAULTS, made_up, report
from tests.support.runs import refusal

pytestmark = pytest.mark.usefixtures("_without_plots")

SITES = ["<b>", "=1+1", "a_b&c"]


def with_summary(folder, **more):
    folder.write_summary(folder.read_summary() | more)


def read(file):
    with Path(file).open(encoding="utf-8") as text:
        return list(csv.DictReader(text))


@pytest.fixture
def _grid():
    """FedAPA leads in accuracy and in validation accuracy, and FedAvg in loss."""
    starts = {"fedavg": (0.50, 0.3), "fedapa": (0.70, 0.6), "centralized": (0.90, 0.1)}
    for at, (name, (accuracy, loss)) in enumerate(starts.items()):
        for alpha in (0.1, 0.5):
            for clients in (1, 2):
                for seed in (0, 1, 2):
                    score = accuracy + alpha / 10 + seed * (at + 1) / 100
                    path, scheme = f"all/{at}-{alpha}-{clients}-{seed}", Dirichlet(alpha=alpha)
                    folder = made_up(
                        path, name, seed, [score] * clients, accuracy, partition=scheme
                    )
                    losses = {"loss": loss + seed / 100, "validation_loss": loss}
                    with_summary(folder, **losses, federated=name != "centralized")


@pytest.mark.usefixtures("_grid")
def test_one_table_has_every_setting_and_compiles(capsys):
    text, _ = report(
        capsys, "all", "baseline=fedavg", "caption=50% & $more.", "label=t:x", "out=out"
    )
    latex = Path("out/table.tex").read_text(encoding="utf-8")
    lines = latex.splitlines()
    # FedAPA leads by 20, 21 and 22 points, so t is 36, and p is 0.0008.
    assert lines[lines.index(r"\toprule") + 1 :][:8] == [
        r" & \multicolumn{2}{c}{$\alpha$ = 0.1} & \multicolumn{2}{c}{$\alpha$ = 0.5} \\",
        r"\cmidrule(lr){2-3}\cmidrule(lr){4-5}",
        r"Strategy & 1 client & 2 clients & 1 client & 2 clients \\",
        r"\midrule",
        r"FedAvg" + r" & 52.0 $\pm$ 1.0" * 2 + r" & 56.0 $\pm$ 1.0" * 2 + r" \\",
        r"FedAPA"
        + r" & \textbf{73.0 $\pm$ 2.0{*}}" * 2
        + r" & \textbf{77.0 $\pm$ 2.0{*}}" * 2
        + r" \\",
        r"\midrule",
        r"Centralized (not federated)"
        + r" & 94.0 $\pm$ 3.0{*}" * 2
        + r" & 98.0 $\pm$ 3.0{*}" * 2
        + r" \\",
    ]
    assert r"\caption{50\% \& \$more. Mean $\pm$ standard deviation over 3 seeds." in latex
    assert r"\label{t:x}" in lines
    assert r"**73.0 ± 2.0\***" in Path("out/table.md").read_text(encoding="utf-8")
    row = read("out/table.csv")[1]
    assert (row["name"], row["rank"], row["picked"]) == ("FedAPA", "1", "True")
    assert float(row["p"]) == pytest.approx(0.000755, rel=0.01)
    assert "FedAPA is 21.0 points (18.5 to 23.5) worse than pooling all data" in text
    assert "best_test" not in Path("out/table.csv").read_text(encoding="utf-8")
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], cwd="out", check=True)


@pytest.mark.usefixtures("_grid")
def test_another_metric_ranks_and_the_best_test_round_selects_nothing(capsys):
    words = ("metric=loss", "spread=interval", "best_test_round=true", "out=out")
    folders = sorted(map(str, Path("all").glob("*-0.1-1-*")), reverse=True)
    text, _ = report(capsys, *folders, *words)
    table = Path("out/table.md").read_text(encoding="utf-8").replace(" ", "").splitlines()
    assert [table[0], *table[2:4]] == [
        "|Strategy|Loss|Besttestround%|",
        "|FedAvg|**0.310±0.025**|52.0±2.5|",
        "|FedAPA|0.610±0.025|73.0±5.0|",
    ]
    assert "Validation picks FedAvg. Its test loss is 0.310." in text
    assert "names best_test_accuracy, which no run has" in refusal(
        capsys, "report", "all", "metric=best_test_accuracy"
    )


def test_validation_picks_though_test_data_prefers_another(capsys):
    for name, test, validation in (("local", 0.5, 0.6), ("fedper", 0.9, 0.5), ("ditto", 0.4, 0.55)):
        made_up(f"all/{name}", name, 0, [test], validation)
    text, _ = report(capsys, "all", "out=out")
    assert "Validation picks training alone (local). Its test accuracy is 50.0%." in text
    assert (
        "Of the federated strategies, validation picks Ditto. Ditto is 10.0 points worse than "
        "training alone, and one seed cannot tell that from noise."
    ) in text


def test_each_site_has_its_outcome_under_its_own_name(capsys):
    images = {"train": [900, 800, 70], "validation": [0] * 3, "test": [200, 200, 10]}
    for name, shares in (("local", [0.6, 0.8, 0.5]), ("fedper", [0.8, 0.6, 0.7])):
        folder = made_up(f"all/{name}", name, 0, shares, partition=Natural())
        with_summary(folder, client_names=SITES, client_images=images)
    text, lines = report(capsys, "all", "out=out")
    few = ["800", "200", "70.0 (40 to 89)", "70", "10 (few)"]
    # Wilson's intervals. A gain's margin is 1.96 √Σ p(1 − p) / (n + 2), with p = (x + 1) / (n + 2).
    assert lines[1:4] == [
        [
            "<b>",
            "gains",
            "+20.0 (11.3 to 28.7)",
            "60.0 (53 to 67)",
            "80.0 (74 to 85)",
            "900",
            "200",
        ],
        ["=1+1", "loses", "-20.0 (-28.7 to -11.3)", "80.0 (74 to 85)", "60.0 (53 to 67)", *few[:2]],
        ["a_b&c", "within noise", "+20.0 (-18.9 to 58.9)", "50.0 (24 to 76)", *few[2:]],
    ]
    # Over all 410 test images, from 63.3% to 70.0%. The table and the answer have one interval.
    assert (
        "FedPer is 6.7 points (0.2 to 13.1) better than training alone, which is more than" in text
    )
    assert next(line for line in lines if line[0] == "Local")[4] == "-6.7 (-13.1 to -0.2)*"
    assert float(read("out/table.csv")[1]["p"]) == pytest.approx(0.042, abs=0.001)
    assert "Federating helps 1 of the 3 sites: <b>. It hurts 1 of the 3 sites: =1+1." in text
    assert "Alone, 1 of the sites that gain did no better" in text  # two thirds are of one class
    assert [row["site"] for row in read("out/sites.csv")] == ["<b>", "'=1+1", "a_b&c"]
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert page.index("Federating helps 1 of the 3 sites: &lt;b&gt;.") < page.index("<table")
    assert r"a\_b\&c" in Path("out/results.tex").read_text(encoding="utf-8")


def test_several_comparisons_keep_differently_tuned_strategies_in_one_table(capsys):
    chosen = {0.1: {"fedavg": 0.01, "local": 0.05}, 0.5: {"fedavg": 0.05, "local": 0.1}}
    for alpha, rates in chosen.items():
        for name, lr in rates.items():
            changes = {"partition": Dirichlet(alpha=alpha)}
            changes["train"] = DEFAULTS.train.model_copy(update={"lr": lr})
            folder = made_up(f"all/{alpha}-{name}/runs/run", name, 0, [lr], **changes)
            entry = Entry(str(folder.path), name, 0, {}, f"train.lr={lr}")
            Manifest([entry]).save(folder.path.parents[1])
    text, _ = report(capsys, "all", "out=out")
    assert re.findall(r"^## (partition.*\d)$", text, re.M) == [
        "partition.alpha=0.1",
        "partition.alpha=0.5",
    ]
    assert "The runs differ in train.lr: FedAvg 0.05, Local 0.1." in text
    assert [row["tuned"] for row in read("out/table.csv")][:2] == ["train.lr=0.01", "train.lr=0.05"]
