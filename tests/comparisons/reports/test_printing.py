"""What goes into a paper or onto the terminal, from runs whose numbers are made up."""

import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from fedweave.comparisons.reports.charts import Chart, Line, Panel
from fedweave.comparisons.reports.drawing import IN_PRINT, save_plots
from fedweave.comparisons.reports.latex import overview_as_latex
from fedweave.comparisons.reports.latex_text import as_plain_latex
from fedweave.comparisons.reports.lines import plot_chart
from fedweave.comparisons.reports.metrics import Metric
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.overview import Column, Overview
from fedweave.comparisons.reports.statistics import Estimate
from fedweave.core.settings.protection import FaultSettings, PrivacySettings
from fedweave.core.settings.run import SelectorSettings
from tests.comparisons.reports.test_answers import with_summary
from tests.comparisons.reports.test_any_number import logging, table
from tests.comparisons.reports.test_report import DEFAULTS, printed


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def scoring(name, *accuracies, **changes):
    return [logging(name, s, [{"accuracy": a}], **changes) for s, a in enumerate(accuracies)]


def in_bold():
    return [line[0] for line in table()[0] if line[1].startswith("**")]


@pytest.mark.usefixtures("_without_plots")
def test_bold_claims_no_lead_that_is_noise(capsys):
    scoring("fedper", 0.80, 0.90, 0.85)
    scoring("local", 0.82, 0.84, 0.83)
    assert "which is within noise" in printed(capsys, "all", "out=out")
    assert in_bold() == []
    assert "Bold" not in table()[1]

    scoring("fedavg", 0.76, 0.84, 0.77)  # 4, 6 and 8 points behind: p = 0.035
    assert "FedPer's lead over Local is within noise." in printed(capsys, "all", "out=out")
    assert in_bold() == ["FedPer", "Local"]
    printed(capsys, "all", "baseline=fedper", "out=out")  # under which Holm gives FedAvg no star
    assert in_bold() == []
    assert "one seed cannot tell" in printed(capsys, "all/00", "all/06", "out=out")
    assert in_bold() == []

    scoring("ditto", 0.50, 0.99, 0.76)  # behind FedAvg, and too unsteady to tell from the best
    scoring("moon", 0.10, 0.20, 0.15)
    printed(capsys, "all", "out=out")
    assert in_bold() == ["FedPer", "Local", "FedAvg", "Ditto"]


@pytest.mark.usefixtures("_without_plots")
def test_a_caption_tells_each_departure_and_a_cell_its_lost_updates(capsys):
    shared = {"dataset": DEFAULTS.dataset.model_copy(update={"train_limit": 1600, "size": 16})}
    shared["faults"] = FaultSettings(corrupt=0.2, kind="label_flip")
    (lossy,) = scoring("fedavg", 0.5, **shared)
    with_summary(lossy, lost_updates=3, requested_updates=40)
    scoring("fedper", 0.6, **shared, privacy=PrivacySettings(noise_multiplier=2))
    text = printed(capsys, "all", "rows=[privacy]", "columns=[]", "caption=Mine.", "out=out")
    cells, caption = table()
    assert [line[1] for line in cells] == ["Accuracy %", "50.0†", "60.0"]
    assert caption == (
        "Mine. The training set is cut to 1,600 images. Images are resized to 16×16. Attackers are "
        "20% of the clients. The attackers flip their labels. Noise hides each client under FedPer "
        "(σ = 2.0). One seed. † marks runs that lost updates, at most 7.5% of them."
    )
    assert "† marks" in text


@pytest.mark.usefixtures("_without_plots")
@pytest.mark.parametrize(("spread", "shown"), [("std", "2.0"), ("interval", "5.0")])
def test_the_terminal_has_one_table_and_the_answer_and_plus_minus_one_meaning(
    capsys, spread, shown
):
    scoring("local", 0.50, 0.52, 0.54)
    scoring("fedper", 0.70, 0.72, 0.74)
    lines = printed(capsys, "all", f"spread={spread}", "out=out").splitlines()
    assert [re.split(" {2,}", line) for line in lines[:3]] == [
        ["Strategy", "Accuracy %", "vs Local"],
        ["Local", f"52.0 ± {shown}", "–"],
        ["FedPer", f"72.0 ± {shown}", "+20.0 (20.0 to 20.0)*"],
    ]
    assert lines[5] == "Validation picks FedPer. Its test accuracy is 72.0%."
    assert len(lines) == 9
    for file in ("table.md", "results.md", "report.html"):
        content = Path("out", file).read_text(encoding="utf-8")
        assert set(re.findall(r"± ([\d.]+)", content)) == {
            shown,
            *["0.000"] * ("table" not in file),
        }


def test_symbols_and_accents_become_their_commands():
    assert as_plain_latex("β ≥ 10², Zürich") == r"$\beta$ $\geq$ 10$^2$, Z\"{u}rich"
    assert as_plain_latex("ą") == r"{\ifdefined\Umathchar ą\else a\fi}"


@needs("pdflatex")
def test_any_caption_and_any_name_compiles():
    blocks = range(0x530), range(0x1E00, 0x2300), range(0xFB00, 0xFB07), map(ord, "医院🙂\ufeffﷺ")
    everything = "".join(chr(code) for block in blocks for code in block)
    names = {str(at): everything[at : at + 150] for at in range(0, len(everything), 150)}
    columns = [Column(("[β]", "医 & 院"), "*ε", dict.fromkeys(names, "1 ± 2†"))]
    latex = overview_as_latex(Overview(columns, names, set(), everything, "tab:a_b"))
    Path("table.tex").write_text(latex, encoding="utf-8")
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\listoftables\input{table}\ref{tab:a_b}\end{document}"
    )
    for file in ("table.tex", "paper.tex", "paper.tex"):  # the second pass reads the caption back
        done = subprocess.run(["pdflatex", "-halt-on-error", file], capture_output=True)
        assert done.returncode == 0, done.stdout[-600:]


@needs("pdffonts")
@pytest.mark.slow
@pytest.mark.parametrize(("width", "points"), [("column", 234), ("page", 486)])
def test_a_figure_has_the_width_that_was_asked_for_and_its_fonts_embedded(
    capsys, recwarn, width, points
):
    for alpha in (0.1, 1.0):
        scheme = DEFAULTS.partition.model_copy(update={"alpha": alpha})
        scoring("医院 " * 30, 0.5, 0.6, partition=scheme)
    printed(capsys, "all", f"width={width}", "out=out")
    figure = "out/figures/accuracy-by-partition_alpha.pdf"
    assert f"/MediaBox [ 0 0 {points} ".encode() in Path(figure).read_bytes()
    fonts = subprocess.run(["pdffonts", figure], capture_output=True, text=True).stdout
    assert all(re.search("TrueType +Identity-H +yes", line) for line in fonts.splitlines()[2:])
    assert "DejaVu" in fonts
    assert not recwarn.list


@pytest.mark.usefixtures("_without_plots")
def test_a_caption_tells_how_clients_differ_and_are_chosen(capsys):
    models = [DEFAULTS.model.model_copy(update={"name": name}) for name in ("lenet5", "cnn4")]
    train = DEFAULTS.train.model_copy(update={"client_epochs": (1, 5)})
    selector = SelectorSettings(name="choice.Best")
    scoring("local", 0.5, client_models=models, train=train, selector=selector)
    told = (
        "Clients are chosen by choice.Best. The clients' networks are in turn LeNet-5, CNN. "
        "The clients' local epochs are in turn 1, 5. One seed."
    )
    printed(capsys, "all", "out=out")
    assert table()[1].endswith(f"α = 0.1, 1 client, 20 rounds). {told}")
    printed(capsys, "all", "caption='Ours, at last'", "out=out")
    assert table()[1] == f"Ours, at last. {told}"


@pytest.mark.parametrize(("count", "kind"), [(3, "table"), (7, "table*")])
def test_a_table_too_wide_for_a_column_spans_both(count, kind):
    columns = [Column((), str(at), {"a": "70.0 ± 1.0"}) for at in range(count)]
    latex = overview_as_latex(Overview(columns, {"a": "FedAvg"}, set(), "Mine.", "tab:a"))
    assert re.findall(r"\\(?:begin|end)\{(table.?)\}", latex) == [kind, kind]


@pytest.mark.parametrize(
    ("kind", "places"),
    [
        ("points", [0.00044, 0.00049]),
        ("points", [100_000, 600_000]),
        ("across", [0.00011, 0.00012, 0.00013, 0.00014, 0.00015, 0.00016]),
    ],
)
def test_long_labels_along_x_do_not_touch(kind, places):
    line = Line("a", False, [(at, Estimate(at, None)) for at in places])
    chart = Chart(Metric("y", "y"), Metric("x", "x"), kind, [Panel("", [line])])
    drawn = []

    def plots():  # lazily, so that it is drawn in the style for print
        drawn.append(plot_chart(chart, [], Display(), 3.25))
        yield drawn[0]

    save_plots(plots(), Path("figures"), font_size=IN_PRINT)
    (axes,) = drawn[0].figure.axes
    left, right = axes.get_xlim()
    shown = [each for each in axes.get_xticklabels() if left <= each.get_position()[0] <= right]
    boxes = [label.get_window_extent() for label in shown]
    assert len(boxes) > 1
    assert all(one.x1 + 3 < other.x0 for one, other in pairwise(boxes))
