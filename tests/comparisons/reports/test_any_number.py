"""Any logged number as a column, the ranking or an axis, on runs whose numbers are made up."""

from pathlib import Path

import pytest

from fedweave.comparisons.reports.charts import charts_of
from fedweave.comparisons.reports.gathering import gather
from fedweave.comparisons.reports.results import make_scenarios
from fedweave.core.settings.inputs import Dirichlet
from fedweave.core.settings.protection import PrivacySettings
from fedweave.datasets.images import SPLITS
from fedweave.store.run_folder import RunFolder
from tests.comparisons.reports.test_answers import read, with_summary
from tests.comparisons.reports.test_report import DEFAULTS, printed
from tests.support.runs import refusal


def logging(name, seed, rounds, title=None, **changes):
    """Each of `rounds` holds what that round logs. Validation selects the best `accuracy`."""
    strategy = DEFAULTS.strategy.model_copy(update={"name": name, "title": title})
    path = f"all/{len(list(Path().glob('all/*'))):02}"
    changes |= {"out": path, "strategy": strategy, "seed": seed, "clients": 1}
    folder = RunFolder.create(DEFAULTS.model_copy(update=changes))
    folder.write_holdings(["a", "b"], [[1, 1]])
    for number, logged in enumerate(rounds, 1):
        scores = dict.fromkeys(("accuracy", "validation_accuracy"), logged["accuracy"])
        usual = {"round": number, "bytes_up": 10**6, "bytes_down": 0, "loss": 1.0}
        folder.append_metrics(usual | scores | {"client_accuracy": [logged["accuracy"]]} | logged)
    best = max(folder.read_metrics(), key=lambda record: record["accuracy"])
    folder.write_summary(
        scores
        | {"status": "finished", "scored": "personal", "selected_round": best["round"]}
        | {"client_names": ["0"], "client_images": {split: [10] for split in SPLITS}}
        | {"versions": {}, "hardware": {}}
    )
    return folder


def table(out="out"):
    """The cells of `table.md`, and its caption."""
    lines = Path(out, "table.md").read_text(encoding="utf-8").replace("\\", "").splitlines()
    cells = [[cell.strip() for cell in line[1:-1].split("|")] for line in lines if "|" in line]
    return [cells[0], *cells[2:]], lines[-1]


@pytest.fixture
def _drifting():
    """Round 1 is selected. There FedAvg drifts by 4 and 6, and the user's method by 1 and 3."""
    for seed in (0, 1):
        first = {"accuracy": 0.8, "drift": 4.0 + 2 * seed, "attack_success": 0.9}
        logging("fedavg", seed, [first, {"accuracy": 0.5, "drift": 0.5, "attack_success": 1.0}])
        first = {"accuracy": 0.7, "drift": 1.0 + 2 * seed, "bytes_up": 20_000}
        logging("topk", seed, [first, first | {"accuracy": 0.6, "drift": 9.0}], title="Top-k")


@pytest.mark.usefixtures("_drifting", "_without_plots")
def test_a_strategys_own_figure_ranks_the_way_that_the_user_says(capsys):
    keys = "all", "metric=drift", "columns=[accuracy,bytes_up,attack_success]", "out=out"
    text = printed(capsys, *keys, "better=lower")
    assert table()[0] == [
        ["Strategy", "Drift", "Accuracy %", "MB up", "Attack success %"],
        ["Top-k", "**2.00 ± 1.41**", "70.0 ± 0.0", "0.0400", "–"],
        ["FedAvg", "5.00 ± 1.41", "80.0 ± 0.0", "2.00", "90.0"],
    ]
    assert "Top-k has the lowest drift: 2.00.\nValidation picks FedAvg." in text
    first, *_, last = read("out/results.csv")
    assert (first["drift"], first["selected_drift"], last["drift"]) == ("0.5", "4.0", "9.0")
    assert (first["attack_success"], last["attack_success"]) == ("1.0", "")
    assert [line["drift"] for line in read("out/table.csv")] == ["5.0", "2.0"]

    printed(capsys, *keys, "better=higher", "round=last", "names={topk:Ours, k = 1%}")
    assert [line[:2] for line in table()[0][1:]] == [
        ["Ours, k = 1%", "**9.00**"],
        ["FedAvg", "0.500"],
    ]


@pytest.mark.usefixtures("_drifting")
@pytest.mark.parametrize(
    "key", ["metric=drif", "columns=[bytes_up,drif]", "plots=[drif:round]", "plots=drif"]
)
def test_an_unknown_name_lists_those_that_there_are(capsys, key):
    message = refusal(capsys, "report", "all", key, "out=out")
    assert "Did you mean drift? They have: accuracy, attack_success, bytes," in message
    assert not Path("out").exists()


@pytest.mark.usefixtures("_drifting")
def test_no_direction_is_guessed(capsys):
    assert "add better=higher or better=lower" in refusal(capsys, "report", "all", "metric=drift")


@pytest.mark.slow
@pytest.mark.usefixtures("_drifting")
@pytest.mark.exhaustive
def test_any_two_numbers_make_a_plot_with_its_data_and_only_the_reports_figures_go(capsys):
    printed(capsys, "all", "plots=[drift:bytes_up,accuracy:drift]", "out=out")
    assert read("out/figures/captions.csv")[0]["figure"] == "drift-by-bytes_up"
    curve = read("out/figures/drift-by-bytes_up.csv")[2:]
    assert [(each["name"], each["bytes_up"], each["drift"]) for each in curve] == [
        ("Top-k", "20000", "2.0"),
        ("Top-k", "40000", "9.0"),
    ]
    points = read("out/figures/accuracy-by-drift.csv")
    assert [(each["drift"], each["accuracy"]) for each in points] == [
        ("5.0", "0.8"),
        ("2.0", "0.7"),
    ]

    Path("out/figures/1-accuracy-by-drift.pdf").touch()
    printed(capsys, "all/00", "out=out")
    assert [file.name for file in Path("out/figures").glob("*drift*")] == [
        "1-accuracy-by-drift.pdf"
    ]


@pytest.mark.usefixtures("_drifting", "_without_plots")
@pytest.mark.parametrize("listed", [[], ["drift-by-round"]])
def test_a_report_deletes_the_figures_of_a_release_and_none_of_the_users(capsys, listed):
    printed(capsys, "all", "out=out")
    (folder := Path("out/figures")).mkdir(exist_ok=True)
    stale = ["1-accuracy-by-round.png", "12-mixing.pdf", *(f"{name}.csv" for name in listed)]
    users = {"2026-draft.png", "1-accuracy-by-round-cropped.pdf", "figure.png", "1-sites.csv"}
    for name in (*stale, *users):
        (folder / name).touch()
    if listed:
        (folder / "captions.csv").write_text(f"figure,caption\n{listed[0]},Drift.\n")
    printed(capsys, "all", "out=out")
    assert {file.name for file in folder.iterdir()} == users


def noised(name, noise, accuracy, **changes):
    privacy = PrivacySettings(noise_multiplier=noise)
    folder = logging(
        name, 0, [{"accuracy": 0.99}, {"accuracy": accuracy}], privacy=privacy, **changes
    )
    with_summary(folder, **({"privacy": {"epsilon": 8 / noise}} if noise else {}))


def points_of(chart):
    return [
        (panel.title, line.name, [(x, found.mean) for x, found in line.points])
        for panel in chart.panels
        for line in panel.lines
    ]


@pytest.mark.slow
def test_a_sweep_over_four_noise_levels_draws_one_plot_across_them(capsys):
    for noise in (4, 0.5, 2, 1):
        noised("fedavg", noise, 0.8 - noise / 8)
        noised("fedper", noise, 0.9)
    printed(capsys, "all", "plots=[epsilon]", "out=out")
    assert [line["figure"] for line in read("out/figures/captions.csv")] == [
        *("accuracy-by-epsilon", "accuracy-by-privacy_noise_multiplier", "accuracy-by-round")
    ]
    # These runs kept no models, and still no validation counts select a private run's round.
    across = read("out/figures/accuracy-by-privacy_noise_multiplier.csv")[:4]
    assert [float(each["privacy.noise_multiplier"]) for each in across] == [0.5, 1, 2, 4]
    assert [float(each["accuracy"]) for each in across] == pytest.approx([0.7375, 0.675, 0.55, 0.3])
    by_epsilon = read("out/figures/accuracy-by-epsilon.csv")[:4]
    assert [float(each["epsilon"]) for each in by_epsilon] == [2, 4, 8, 16]


def test_each_numeric_axis_has_a_plot_with_a_panel_for_each_value_of_the_other():
    for alpha in (0.1, 0.5):
        for noise in (None, 1, 2):
            noised("fedavg", noise, alpha + (noise or 0) / 8, partition=Dirichlet(alpha=alpha))
    by_alpha, by_noise, _ = charts_of(make_scenarios(gather([Path("all")])))
    assert points_of(by_noise) == [
        ("α = 0.1", "FedAvg", [(1, 0.225), (2, 0.35)]),
        ("α = 0.5", "FedAvg", [(1, 0.625), (2, 0.75)]),
    ]
    assert [line.level.mean for line in by_noise.lines] == [0.99, 0.99]
    assert points_of(by_alpha)[1] == ("", "FedAvg (σ = 1.0)", [(0.1, 0.225), (0.5, 0.625)])


@pytest.mark.usefixtures("_drifting", "_without_plots")
def test_a_backdoor_shows_without_being_asked_for(capsys):
    assert "Under FedAvg, the attack succeeds on 90.0% of" in printed(capsys, "all", "out=out")
    assert [line[2] for line in table()[0]] == ["Attack success %", "90.0", "–"]
    assert read("out/table.csv")[0]["attack_success"] == "0.9"
    printed(capsys, "all", "columns=[]", "out=out")
    assert table()[0][0] == ["Strategy", "Accuracy %"]


@pytest.mark.usefixtures("_drifting")
def test_a_mistyped_key_is_not_taken_for_a_folder(capsys):
    message = refusal(capsys, "report", "all", "colums=[drift]")
    assert "colums is no key of a report. Did you mean columns?" in message
