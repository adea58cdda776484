"""`fedweave evaluate` on other images than a simulation's own test set."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedweave
from tests.formats.write import NETWORK as OF_RELEASE
from tests.store.released import contents, unpack
from tests.support.photos import LEARNS, NETWORK, take_photos
from tests.support.runs import metrics, refusal, run

TRUST = ("--trust", NETWORK)


def predictions(folder="out"):
    with Path(folder, "predictions.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_device_scores_its_test_images_and_new_photos_and_none_that_it_trained_on(operator):
    operator.train("run")
    operator.say("evaluate", "device0/runs/latest", *TRUST)
    tested = {line["image"] for line in predictions("device0/runs/latest/evaluation")}
    assert len(tested) == 6
    learnt = next(f for f in Path("device0/data/red").iterdir() if str(f.absolute()) not in tested)
    shutil.copy(learnt, learnt.with_name("copy.png"))
    take_photos("device0/data", ("red", "blue"), 2, seed=7)
    before = contents("device0")
    said = operator.say("evaluate", "device0/runs/latest", "out=out", *TRUST)
    assert contents("device0") == before
    new = {str(file.absolute()) for file in Path("device0/data").rglob("7-*")}
    assert {line["image"] for line in predictions()} == tested | new
    for words in ("25 of the 35 images are left out", "has no class blue", "8 of the 10"):
        assert words in " ".join(said.split())
    model = fedweave.load_model("device0/runs/latest", trust=NETWORK)
    for line in predictions():
        assert line["label"] == Path(line["image"]).parent.name
        assert [line["predicted"]] == model.predict([line["image"]])


def test_a_server_scores_its_global_model_and_says_what_it_cannot_know(operator, capsys):
    operator.train("run")
    assert "on the devices" in refusal(capsys, "evaluate", "run", *TRUST)
    take_photos("new", ["green"], 3, seed=7)
    said = operator.say("evaluate", "run", "dataset.path=new", "out=out", *TRUST)
    assert "is not known" in said
    assert [(line["client"], line["predicted"]) for line in predictions()] == [
        ("global", "green")
    ] * 3


def test_a_simulation_is_scored_on_new_photos_in_any_form(operator, capsys, monkeypatch):
    run("run", "strategy=fedper", base=("dataset=folder", "dataset.path=sites", *LEARNS))

    def scored(*words):
        operator.say("evaluate", "run", "out=out", *words, *TRUST)
        return [line["client"] for line in predictions()]

    take_photos("new", ("red", "green"), 2, seed=7)
    assert scored("dataset.path=new") == ["site0"] * 4 + ["site1"] * 4
    assert scored("dataset.path=new", "--client", "site1") == ["site1"] * 4
    assert scored("--client", "site1") == ["site1"] * 6
    take_photos("sites/site1", ["red"], 3, seed=8)
    assert scored("dataset.path=sites") == ["site0"] * 6 + ["site1"] * 9
    tested = {line["image"] for line in predictions()}
    Path("seen/red").mkdir(parents=True)
    for file in Path("sites/site0/red").absolute().iterdir():
        if str(file) not in tested:
            shutil.copy(file, "seen/red")
    assert "--include-seen" in refusal(capsys, "evaluate", "run", "dataset.path=seen", *TRUST)
    assert len(scored("dataset.path=seen", "--include-seen", "--client", "0")) == 12
    pixels = np.random.default_rng(0).integers(0, 256, (5, 12, 12, 3), np.uint8)
    np.savez("new.npz", images=pixels, labels=["red", "green", "red", "red", "green"])
    assert len(scored("dataset.path=new.npz", "--client", "0")) == 5

    Path("report").mkdir()
    Path("report/report.html").write_text("a comparison")
    assert "another report" in refusal(capsys, "evaluate", "run", "out=report")
    assert "takes no dataset.size" in refusal(capsys, "evaluate", "run", "dataset.size=9")
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "run")  # root may write
    assert "out=DIR" in refusal(capsys, "evaluate", "run")


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_released_device_scores_the_test_images_of_its_run(release, operator):
    shutil.rmtree("kit")
    unpack(release)
    operator.say("evaluate", "kit/devices/0/runs/latest", "out=out", "--trust", OF_RELEASE)
    right = [line["label"] == line["predicted"] for line in predictions()]
    assert (len(right), np.mean(right)) == (4, metrics("on_devices")[-1]["client_accuracy"][0])


def test_a_devices_test_images_stay_so_in_a_run_that_starts_afresh(operator):
    def tested(out):
        operator.say("evaluate", f"device0/runs/{operator.train(out)}", "out=out", *TRUST)
        return {Path(line["image"]).relative_to(Path.cwd()) for line in predictions()}

    old, first = set(Path("device0/data").rglob("*.png")), tested("first")
    take_photos("device0/data", ("red", "green"), 30, seed=7)
    second = tested("second")
    assert (second & old, len(second)) == (first, 18)
