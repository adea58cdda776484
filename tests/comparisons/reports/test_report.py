"""Reports on run folders whose numbers are made up, so that each metric is known."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

from fedweave.cli.main import main
from fedweave.comparisons.reports.entries import Entry, Manifest
from fedweave.comparisons.reports.findings import Finding, Table
from fedweave.comparisons.reports.formats import as_html
from fedweave.comparisons.reports.latex import as_latex
from fedweave.conf.compose import compose_settings
from fedweave.datasets.images import SPLITS
from fedweave.store.run_folder import RunFolder
from tests.support.runs import refusal, run

DEFAULTS = compose_settings([])


def made_up(path, name, seed, clients, validation=0.5, status="finished", classes="ab", **changes):
    """Round 1 has half of the last round's accuracies, and each round moves 3 MB."""
    strategy = DEFAULTS.strategy.model_copy(update={"name": name})
    changes |= {"out": path, "strategy": strategy, "seed": seed, "clients": len(clients)}
    folder = RunFolder.create(DEFAULTS.model_copy(update=changes))
    folder.write_holdings(list(classes), [[1 + k, 2] for k in range(len(clients))])
    for number in (1, 2):
        scores = [None if value is None else value * number / 2 for value in clients]
        accuracy = float(np.mean([value for value in scores if value is not None]))
        record = {"round": number, "bytes_up": 10**6, "bytes_down": 2 * 10**6}
        folder.append_metrics(record | {"accuracy": accuracy, "client_accuracy": scores})
    scored = "global" if name == "fedavg" else "personal"
    result = {"accuracy": accuracy, "validation_accuracy": validation, "seconds": 4.0 + seed}
    result["client_names"] = list(map(str, range(len(clients))))
    result["client_images"] = {split: [10] * len(clients) for split in SPLITS}
    folder.write_summary(
        result | {"status": status, "scored": scored, "versions": {}, "hardware": {}}
    )
    return folder


def printed(capsys, *arguments):
    assert main(["report", *arguments]) == 0
    return capsys.readouterr().out


def report(capsys, *arguments):
    """The text of `results.md`, and its tables' lines as cells. An empty cell ends each table."""
    folder = Path(printed(capsys, *arguments).rpartition("Report: ")[2].strip()).parent
    text = re.sub(r"\\(.)", r"\1", (folder / "results.md").read_text(encoding="utf-8"))
    lines = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
        header, _, *rows = (line[1:-1].split("|") for line in table.splitlines())
        lines += [[cell.strip() for cell in line] for line in (header, *rows, [""])]
    return text, lines


def results(folder):
    with Path(folder, "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.usefixtures("_without_plots")
def test_the_tables_of_one_point_of_the_round_and_of_sharing(capsys):
    grouped = DEFAULTS.partition.model_copy(update={"groups": [2, 1]})
    for name, after_training in (("local", [0.6, 0.62]), ("fedapa", [0.7, 0.74])):
        for seed, accuracy in enumerate(after_training):
            folder = made_up(f"all/{name}{seed}", name, seed, [0.5] * 3, partition=grouped)
            folder.write_summary(folder.read_summary() | {"trained_accuracy": accuracy})
            if name == "fedapa":
                np.save(folder.mixing, [[0.5, 0.4, 0.1], [0.5, 0.5, 0], [0.1, 0.1, 0.8]])
    _, lines = report(capsys, "all", "baseline=local", "out=out")
    # t(0.975, 1) = 12.706. The peers hold 1.2 of 3, and 0.9 of that is between clients 0 and 1.
    assert ["FedAPA", "72.0 ± 2.8", "+11.0 (-1.7 to 23.7)"] in lines
    assert ["FedAPA", "40.0", "75.0"] in lines
    assert [row["in_group_share"][:4] for row in results("out")] == ["0.75", "0.75", "", ""]


@pytest.mark.usefixtures("_without_plots")
def test_under_graded_rotation_the_weights_are_held_against_the_true_similarity(capsys):
    graded = DEFAULTS.partition.model_copy(update={"shift": "graded"})
    rows = {"fedapa": [0.4, 0.4, 0, 0.2], "fedamp": [0.25] * 4}
    for name, row in rows.items():
        folder = made_up(f"all/{name}", name, 0, [0.5] * 4, partition=graded)
        np.save(folder.mixing, [np.roll(row, client) for client in range(4)])
    _, lines = report(capsys, "all", "out=out")
    # Quarter turns apart, the peers' similarities are 0, −1, 0. Against 2, 0, 1, r = √3 / 2.
    assert ["FedAPA", "60.0", "0.87"] in lines
    assert ["FedAMP", "75.0", "–"] in lines


@pytest.mark.usefixtures("_without_plots")
def test_a_difference_is_marked_only_if_it_holds_among_all_that_are_tested(capsys):
    for seed, bonus in enumerate([0.0, 0.02, 0.04]):
        made_up(f"all/a{seed}", "fedavg", seed, [0.5])
        made_up(f"all/b{seed}", "fedper", seed, [0.54 + bonus])
        made_up(f"all/c{seed}", "ditto", seed, [0.48 + bonus])
    # FedPer leads by 4, 6 and 8 points: t = 5.196 and p = 0.035, which Holm doubles.
    _, lines = report(capsys, *map(str, sorted(Path("all").glob("[ab]*"))), "out=two")
    assert lines[2][4] == "+6.0 (1.0 to 11.0)*"
    _, lines = report(capsys, "all", "out=three")
    assert lines[2][4] == "+6.0 (1.0 to 11.0)"


@pytest.mark.slow
def test_every_metric(capsys):
    for seed, bonus in enumerate([0.0, 0.02, 0.04]):
        made_up(f"all/a{seed}", "fedavg", seed, [0.4 + bonus, 0.6 + bonus, None])
        made_up(f"all/b{seed}", "local", seed, [0.6, 0.6, None])
        made_up(f"all/c{seed}", "fedapa", seed, [0.6, 1.0 - bonus, None])
    np.save("all/c0/mixing.npy", np.eye(3))
    text, lines = report(capsys, "all", "target=0.51", "spread=interval", "out=out")
    # t(0.975, 2) = 4.303, so a standard deviation of 1 point gives ± 2.5.
    # The two differences have p = 0.020 and 0.004, which Holm makes 0.020 and 0.008.
    assert lines[1:4] == [
        ["FedAvg", "global", "3", "52.0 ± 5.0", "–", "52.0", "42.0", "33.3"],
        ["Local", "personal", "3", "60.0 ± 0.0", "+8.0 (3.0 to 13.0)*", "60.0", "60.0", "–"],
        ["FedAPA", "personal", "3", "79.0 ± 2.5", "+27.0 (19.5 to 34.5)*", "79.0", "60.0", "50.0"],
    ]
    assert lines[6] == ["FedAvg", "> 2.0 (2 of 3)", "> 2.0", "> 4.0", "6.0", "5.0"]
    assert "under Holm's correction for 2 comparisons" in text
    assert [float(row["accuracy"]) for row in results("out")[:3]] == pytest.approx(
        [0.5, 0.52, 0.54]
    )
    plots = [f"accuracy-by-{axis}" for axis in ("bytes_down", "bytes_up", "round")]
    plots += ["clients", "labels", "mixing"]
    expected = {f"{name}.{kind}" for name in plots for kind in ("csv", "pdf", "png")}
    assert {file.name for file in Path("out/figures").iterdir()} == expected | {"captions.csv"}
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert page.count("<img") == 6
    assert page.index("Validation picks") < page.index("<img") < page.index("<table")


@pytest.mark.usefixtures("_without_plots")
def test_a_single_run_shows_its_warnings_and_says_that_it_has_no_interval(capsys):
    made_up("run", "fedapa", 0, [0.5]).warnings.write_text("It collapsed.\n")
    text, _ = report(capsys, "run")
    assert "fedapa, seed 0, warned: It collapsed." in text
    assert "With one seed there is no interval" in text
    assert "±" not in text
    assert Path("run/report.html").exists()


@pytest.mark.usefixtures("_without_plots")
def test_a_warning_of_every_run_is_given_once_and_hides_no_other(capsys):
    made_up("all/a", "fedavg", 0, [0.5]).warnings.write_text("Few classes.\n")
    made_up("all/b", "fedapa", 0, [0.5]).warnings.write_text("Few classes.\nOne.\nTwo.\nThree.\n")
    text = printed(capsys, "all")
    assert [
        line for line in text.splitlines() if line.startswith(("Every", "fedapa,", "fedavg,"))
    ] == [
        "Every run warned: Few classes.",
        "fedapa, seed 0, warned: One.",
        "fedapa, seed 0, warned: Two.",
        "fedapa, seed 0, has more in its warnings.log.",
    ]


@pytest.mark.usefixtures("_without_plots")
def test_a_warning_from_before_the_first_round_reaches_the_report(capsys):
    text, _ = report(capsys, str(run("run", "strategy=fedavg", "model.tune=head", "rounds=1")))
    assert "fedavg, seed 0, warned: model.tune=head freezes random weights" in text


@pytest.mark.usefixtures("_without_plots")
def test_other_settings_get_their_own_table_and_a_copy_counts_once(capsys, caplog):
    made_up("all/a", "fedavg", 0, [0.1])
    made_up("all/a again", "fedavg", 0, [0.1])
    made_up("all/b", "fedavg", 1, [0.9], rounds=99)
    made_up("all/c", "fedavg", 2, [0.9], rounds=99, status="interrupted")
    text, lines = report(capsys, "all", "out=out")
    assert [line[2:4] for line in lines if line[0] == "FedAvg"][::3] == [
        ["1", "10.0"],
        ["1 of 2", "90.0"],
    ]
    assert "fedavg, seed 2, interrupted" in text
    assert [row["rounds"] for row in results("out")] == ["20", "99", "99"]
    assert "count once" in caplog.text


@pytest.mark.usefixtures("_without_plots")
@pytest.mark.parametrize("arguments", [["tuned"], ["tuned", "tuned", "out=tuned"]])
def test_validation_chooses_and_only_the_choice_shows_its_test_accuracy(capsys, arguments):
    tried = {"lr=1": (0.987, [0.9, 0.1]), "lr=2": (0.123, [0.6, 0.6]), "lr=3": (0.876, [0.9, None])}
    entries = []
    for candidate, (test, validations) in tried.items():
        for seed, score in enumerate(validations):
            status = "finished" if score else "failed"
            folder = made_up(
                f"tuned/runs/{candidate}-{seed}", "fedapa", seed, [test], score, status
            )
            entries.append(Entry(str(folder.path), "fedapa", seed, {}, candidate))
    Manifest(entries).save(Path("tuned").absolute())
    text = printed(capsys, *arguments)
    files = [
        Path("tuned", name) for name in ("results.csv", "results.md", "results.tex", "report.html")
    ]
    for content in (text, *(file.read_text(encoding="utf-8") for file in files)):
        content = content.replace(str(Path.cwd()), "")
        assert re.search(r"12\.3|0\.123", content)
        assert not re.search(r"98\.7|0\.987|87\.6|0\.876", content)


@pytest.mark.slow
def test_names_stay_text(capsys):
    name = r"=1+2 <b>$x^$ & 5% \input{a}_|"
    made_up("run", name, 0, [0.5], classes=["$\\nothing{$", "<i>"])
    report(capsys, "run")
    assert results("run")[0]["strategy"] == f"'{name}"
    page, latex, markdown = (
        Path("run", file).read_text(encoding="utf-8")
        for file in ("report.html", "results.tex", "results.md")
    )
    assert "<b>" not in page
    assert r"=1+2 &lt;b&gt;$x^$ &amp; 5% \input{a}_|" in page
    assert r"\$x\textasciicircum{}\$ \& 5\% \textbackslash{}input\{a\}\_\textbar{}" in latex
    assert r"| =1+2 \<b\>\$x^\$ \& 5% \\input{a}\_\| |" in markdown


@pytest.mark.usefixtures("_without_plots")
def test_names_that_look_like_numbers_stay_as_typed(capsys):
    for name in ("1e3", "007"):
        made_up(f"all/{name}", name, 0, [0.5])
    _, lines = report(capsys, "all", "out=out")
    assert [line[0] for line in lines[1:3]] == ["007", "1e3"]
    for file, cell in (("report.html", "<td>"), ("results.tex", "\n"), ("results.md", "\n|")):
        content = Path("out", file).read_text(encoding="utf-8").replace(" ", "")
        assert f"{cell}007" in content
        assert f"{cell}1e3" in content
        assert "50.0" in content


def test_latex_has_booktabs_rules_and_takes_no_name_for_a_command():
    table = Table(["Name", "x"], [["[a] \\hline", "1.0"], ["*b\nc", "–"]], text_columns=1)
    lines = as_latex([Finding("", "", [table], "")]).replace(" ", "").splitlines()
    assert lines[5:-1] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Name&x\\",
        r"\midrule",
        r"{[}a{]}\textbackslash{}hline&1.0\\",
        r"{*}bc&--\\",
        r"\bottomrule",
        r"\end{tabular}}\par\medskip",
    ]


def test_the_page_escapes_every_text():
    text = '<b a="1">'
    table, png = Table([text], [[text]]), Path("plot.png")
    png.write_bytes(b"")
    page = as_html(
        [Finding(text, text, [table], text, text, table, *[{png: text}] * 2)], text, text
    )
    assert "<b " not in page
    assert '"1"' not in page
    assert page.count("&lt;b a=") == 15


def test_mistakes_are_named(capsys):
    made_up("run", "fedapa", 0, [0.5])
    assert "absent is not a run folder" in refusal(capsys, "report", "absent")
    assert "baseline=fedavg is not among fedapa" in refusal(
        capsys, "report", "run", "baseline=fedavg"
    )
    assert "target=80 is refused" in refusal(capsys, "report", "run", "target=80")
