"""`fedweave evaluate`."""

import shutil
from pathlib import Path

import pytest
from sklearn.metrics import classification_report, confusion_matrix

from fedweave import load_model
from fedweave.cli.main import main
from tests.comparisons.reports.test_answers import read
from tests.support.runs import metrics, refusal, run, summary
from tests.support.sites import in_simulation, write_sites


@pytest.mark.slow
@pytest.mark.parametrize("merge", ["false", "true"])
@pytest.mark.exhaustive
def test_each_line_is_a_sites_own_model_on_the_file_that_it_names(merge, request):
    if merge == "true":
        request.getfixturevalue("_without_plots")
    sites = write_sites("sites")
    (sites / "site0").rename(sites / "=1+1")
    folder = run("run", "rounds=2", f"partition.merge={merge}", base=in_simulation(sites))
    assert main(["evaluate", "run"]) == 0
    lines = read("run/evaluation/predictions.csv")
    each = [f"probability_{name}" for name in load_model(folder, "site1").classes]
    assert list(lines[0]) == ["client", "image", "label", "predicted", "probability", *each]
    assert {line["client"] for line in lines} == {"'=1+1", "site1", "site2"}
    models = {name: load_model(folder, name) for name in summary(folder)["client_names"]}
    for line in lines:
        site, _, label, _ = Path(line["image"]).relative_to(sites).parts
        (shares,) = models[site].probabilities([line["image"]])
        assert (line["client"].lstrip("'"), line["label"]) == (site, label)
        assert line["predicted"] == models[site].classes[shares.argmax()]
        assert float(line["probability"]) == pytest.approx(shares.max(), abs=1e-5)
        assert [float(line[name]) for name in each] == pytest.approx(shares, abs=1e-5)

    labels, answers = ([line[key] for line in lines] for key in ("label", "predicted"))
    expected = classification_report(labels, answers, output_dict=True, zero_division=0)
    assert expected["accuracy"] == summary(folder)["selected_accuracy"]
    pooled = [line for line in read("run/evaluation/classes.csv") if not line["client"]]
    assert {line["class"]: float(line["f1"]) for line in pooled} == pytest.approx(
        {name: expected[name]["f1-score"] for name in {*labels, *answers}}
    )
    classes, matrix = sorted({*labels, *answers}), confusion_matrix(labels, answers)
    for line in (each for each in read("run/evaluation/confusion.csv") if not each["client"]):
        matrix[classes.index(line["label"]), classes.index(line["predicted"])] -= int(
            line["images"]
        )
    assert not matrix.any()
    pictures = Path("run/evaluation/report.html").read_text(encoding="utf-8").count("<img")
    assert pictures == (0 if merge == "true" else 2)


@pytest.mark.usefixtures("_without_plots")
def test_it_sees_the_images_as_the_clients_did_and_leaves_newcomers_out():
    words = ("strategy=fedavg", "partition.groups=4", "partition.newcomers=0.25", "train.epochs=8")
    folder = run("run", *words, "eval.every=3")
    assert main(["evaluate", "run"]) == 0
    right = [[], [], [], []]
    for line in read("run/evaluation/predictions.csv"):
        right[int(line["client"])].append(line["label"] == line["predicted"])
    shares = [sum(each) / len(each) if each else None for each in right]
    assert shares == metrics(folder)[-1]["client_accuracy"]


@pytest.mark.usefixtures("_without_plots")
def test_data_that_has_moved_is_found_and_data_that_has_changed_is_refused(capsys):
    run("run", "rounds=1", base=in_simulation(write_sites("sites")))
    shutil.move("sites", "moved")
    assert "does not exist" in refusal(capsys, "evaluate", "run")
    assert main(["evaluate", "run", "dataset.path=moved", "--round", "best"]) == 0
    next(Path("moved").rglob("*.png")).unlink()
    shutil.move("moved", "sites")
    assert "The data is not what" in refusal(capsys, "evaluate", "run")
    assert "takes no seed" in refusal(capsys, "evaluate", "run", "seed=1")
