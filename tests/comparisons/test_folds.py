"""Cross-validation of real runs, held against each test image's own prediction."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedweave
from fedweave.cli.main import main
from tests.comparisons.reports.test_answers import read
from tests.support.runs import refusal

pytestmark = pytest.mark.usefixtures("_without_plots")

PATIENTS = {"north": 17, "south": 11}


def draw_two_shots_of_each_patient():
    random = np.random.default_rng(0)
    for site, count in PATIENTS.items():
        for patient in range(count):
            (folder := Path("photos", site, f"kind{patient % 2}")).mkdir(
                parents=True, exist_ok=True
            )
            for shot in (0, 1):
                pixels = random.integers(0, 200, (24, 24), np.uint8)
                pixels[patient % 2 * 12 :][:12] += 20
                Image.fromarray(pixels).save(folder / f"{site}{patient}_{shot}.png")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_image_is_tested_once_and_the_tables_count_those_answers(capsys):
    draw_two_shots_of_each_patient()
    words = (
        "dataset=folder",
        "dataset.path=photos",
        "dataset.group_pattern=[a-z]+[0-9]+",
        "folds=3",
    )
    words += (
        "strategies=[fedavg,local]",
        "seeds=[0]",
        "rounds=3",
        "jobs=1",
        "device=cpu",
        "out=out",
    )
    found = fedweave.compare(*words)
    for strategy, column in (("fedavg", "federated"), ("local", "alone")):
        tested, right, folds_of = Counter(), Counter(), {}
        for run in found.results[found.results.strategy == strategy].itertuples():
            assert main(["evaluate", run.folder]) == 0
            for line in read(Path(run.folder, "evaluation", "predictions.csv")):
                tested[name := Path(line["image"]).name] += 1
                right[line["client"]] += line["label"] == line["predicted"]
                folds_of.setdefault(name.partition("_")[0], set()).add(run.fold)
        assert tested == Counter(file.name for file in Path("photos").rglob("*.png"))
        assert {len(folds) for folds in folds_of.values()} == {1}
        (accuracy,) = found.table[found.table.strategy == strategy].accuracy
        assert accuracy == pytest.approx(right.total() / 56)
        assert list(found.sites[column]) == [right["north"] / 34, right["south"] / 22]
    assert list(found.sites.test_subjects) == [17, 11]

    capsys.readouterr()
    fedweave.compare(*words)
    assert "6 runs, of which 0 are to do" in capsys.readouterr().out
    assert main(["report", "out/runs", "out=loose"]) == 0
    assert read("loose/sites.csv") == read("out/sites.csv")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_corrected_list_of_patients_is_other_data(capsys):
    draw_two_shots_of_each_patient()
    for site, split in (("north", "train"), ("south", "test")):  # so that no image changes place
        Path("photos", site).rename(f"photos/{split}")
    files = sorted(Path("photos").rglob("*.png"))

    def compare_with(patient_of):
        lines = (f"{f.relative_to('photos')},{f.parent.name},{patient_of(f.stem)}" for f in files)
        Path("photos/labels.csv").write_text("\n".join(["image,label,patient", *lines]))
        words = "dataset=folder dataset.path=photos folds=2 clients=2 strategies=[fedavg] seeds=[0]"
        return fedweave.compare(*words.split(), "rounds=1", "jobs=1", "out=out")

    mistaken = compare_with(str).results.folder
    corrected = compare_with(lambda stem: stem.partition("_")[0]).results.folder
    assert set(mistaken).isdisjoint(corrected)
    assert "run again, since the list of subjects has changed" in capsys.readouterr().out
    assert main(["report", "out/runs", "out=loose"]) == 0
    assert len({line["subjects"] for line in read("loose/table.csv")}) == 2


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["folds=3", "fold=1"], "a comparison runs all K"),
        (["folds=1"], "folds"),
        (["folds=x"], "folds"),
    ],
)
def test_mistakes_are_refused(capsys, words, said):
    assert said in refusal(capsys, "compare", *words)
    assert not Path("runs").exists()
