"""Runs the folders of examples/ by their own command."""

import csv
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.runs import SMALL, metrics, run

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "less_traffic"
NESTED = "strategy=fedavg", "strategy.server=methods.Nested", "strategy.client=methods.NestedClient"
PAPER = r"""\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}
\begin{document}\input{table}\end{document}"""


def lenet_bytes(narrowing):
    one, two, three, four = (math.ceil(width / narrowing) for width in (6, 16, 120, 84))
    layers = (25, one), (25 * one, two), (9 * two, three), (three, four), (four, 10)
    return 4 * sum((inputs + 1) * outputs for inputs, outputs in layers)


def test_it_is_under_60_lines():
    files = [each for each in EXAMPLE.rglob("*.*") if each.suffix in (".py", ".yaml", ".sh")]
    assert sum(len(file.read_text().splitlines()) for file in files) < 60


def test_nested_widths_cost_their_own_bytes(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    folder = run("run", *NESTED, "rounds=2")
    wanted = sum(map(lenet_bytes, (1, 2, 4, 1)))
    assert {each[key] for each in metrics(folder) for key in ("bytes_up", "bytes_down")} == {wanted}
    quarter = load_file(folder / "models" / "client-2.safetensors")["fc2.weight"]
    assert quarter.count_nonzero() == quarter[:21, :30].count_nonzero() == 21 * 30


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_command_gives_a_table_that_compiles_and_a_figure():
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    words = *SMALL, "seeds=[0]", "jobs=1", "engine.workers=0", "out=out"
    subprocess.run(["sh", "run.sh", *words], env=os.environ | {"PATH": path}, check=True)
    table = Path("out/table.tex").read_text()
    assert all(each in table for each in ("FedAvg", "FedAPA", "Top-k", "Nested widths", "MB up"))
    top_k = lenet_bytes(1) // 4 // 100 + 1
    sent = {metrics(folder)[0]["bytes_up"] for folder in Path("out/runs").iterdir()}
    assert sent > {4 * lenet_bytes(1), 4 * 8 * top_k, sum(map(lenet_bytes, (1, 2, 4, 1)))}
    figure = Path("out/figures/accuracy-by-simulated_seconds.pdf")
    assert figure.read_bytes().startswith(b"%PDF")
    with figure.with_suffix(".csv").open() as points:
        assert len(list(csv.DictReader(points))) == 4 * 3
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex to compile the table")
    Path("out/paper.tex").write_text(PAPER)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd="out", check=True)
