"""Which round a report shows, and how it pools folds, on runs whose numbers are made up."""

import math
import re
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest

import fedweave
from fedweave.comparisons.reports.entries import Entry, Manifest
from fedweave.comparisons.reports.luck import variance_of
from fedweave.comparisons.reports.statistics import difference_with_luck
from fedweave.core.intervals import effective_size
from fedweave.core.settings.inputs import Natural
from fedweave.store.run_folder import RunFolder
from tests.comparisons.reports.test_answers import read
from tests.comparisons.reports.test_report import DEFAULTS, report

pytestmark = pytest.mark.usefixtures("_without_plots")


def stored(path, name, rounds, images=(10, 10), shots=1, status="finished", **changes):
    """Each of `rounds` is the validation accuracy, and each site's number of right answers."""
    strategy = DEFAULTS.strategy.model_copy(update={"name": name})
    changes |= {"out": path, "strategy": strategy, "clients": len(images), "partition": Natural()}
    folder = RunFolder.create(DEFAULTS.model_copy(update=changes))
    subjects = [[shots] * (count // shots) for count in images]
    folder.write_holdings(["a", "b"], [[5, 5]] * len(images), subjects)
    records = [
        {"round": number, "bytes_up": 1, "bytes_down": 1, "validation_accuracy": validation}
        | {"accuracy": sum(right) / sum(images), "loss": 1.0, "calibration_error": number / 100}
        | {"client_accuracy": np.divide(right, images).tolist()}
        for number, (validation, right) in enumerate(rounds, 1)
    ]
    for record in records:
        folder.append_metrics(record)
    best = max(records, key=lambda record: record["validation_accuracy"])
    folder.write_summary(
        {key: records[-1][key] for key in ("accuracy", "validation_accuracy", "calibration_error")}
        | {"selected_round": best["round"], "selected_accuracy": best["accuracy"]}
        | {"status": status, "scored": "personal", "versions": {}, "hardware": {}}
        | {"client_names": ["north", "south"], "baseline_accuracy": 0.55}
        | {"client_images": {"train": [10, 10], "validation": [2, 2], "test": list(images)}}
    )
    return str(folder.path)


def test_tables_show_the_selected_round_unless_told_otherwise(capsys):
    stored("all/a", "fedavg", [(0.9, [9, 7]), (0.4, [5, 3])])
    stored("all/b", "local", [(0.5, [2, 2]), (0.6, [6, 4])])
    text, _ = report(capsys, "all", "out=out")
    assert "Validation picks FedAvg. Its test accuracy is 80.0%." in text
    assert "Scores are of the round that validation selected" in text
    assert "Naming each client's commonest class scores 55.0%." in text
    assert [line["federated"] for line in read("out/sites.csv")] == ["0.9", "0.7"]
    table, results = read("out/table.csv")[0], read("out/results.csv")[0]
    assert (table["accuracy"], table["calibration_error"]) == ("0.8", "0.01")
    assert (results["accuracy"], results["selected_accuracy"]) == ("0.4", "0.8")
    assert (results["calibration_error"], results["selected_calibration_error"]) == ("0.02", "0.01")

    text, _ = report(capsys, "all", "out=out", "round=last")
    assert "(local). Its test accuracy is 50.0%.\n\nThat is no better than naming" in text
    assert [line["federated"] for line in read("out/sites.csv")] == ["0.5", "0.3"]


def test_showing_another_round_does_not_change_what_tuning_chose(capsys):
    early = stored("out/a", "fedavg", [(0.9, [9, 9]), (0.4, [5, 3])])
    late = stored("out/b", "fedavg", [(0.1, [1, 1]), (0.6, [6, 6])])
    entries = [Entry(early, "fedavg", 0, {}, "lr=1"), Entry(late, "fedavg", 0, {}, "lr=2")]
    Manifest(entries).save(Path("out").absolute())
    report(capsys, "out", "round=last")
    assert [(line["tuned"], line["accuracy"]) for line in read("out/table.csv")] == [
        ("lr=1", "0.4")
    ]


def two_folds():
    """North has 30 and 60 test images, three of each subject."""
    for fold, images in enumerate([(30, 12), (60, 12)]):
        keys = {"images": images, "shots": 3, "folds": 2, "fold": fold}
        stored(f"all/a{fold}", "fedavg", [(0.8, [[30, 6], [51, 6]][fold])], **keys)
        stored(f"all/b{fold}", "local", [([0.5, 0.9][fold], [[9, 6], [36, 9]][fold])], **keys)


def test_folds_are_pooled_by_their_counts_and_intervals_count_subjects(capsys):
    two_folds()
    text, _ = report(capsys, "all", "out=out", "baseline=local")
    north, south = read("out/sites.csv")
    assert (north["test_images"], north["test_subjects"]) == ("90", "30")
    assert (float(north["federated"]), float(north["alone"])) == (81 / 90, 45 / 90)
    # Agresti and Caffo on 27 and 15 of 30 subjects.
    error = math.sqrt((28 * 4 + 16 * 16) / 32**3)
    assert float(north["gain_margin"]) == pytest.approx(NormalDist().inv_cdf(0.975) * error)
    assert (north["outcome"], south["outcome"]) == ("gains", "within noise")
    table = read("out/table.csv")[0]
    assert (table["seeds"], table["accuracy_margin"]) == ("1", "")  # folds are no repetitions
    assert float(table["accuracy"]) == pytest.approx(93 / 114)
    assert [line["fold"] for line in read("out/results.csv")] == ["0", "1"] * 2
    # The first fold picks FedAvg, which gets 36 right, and the second local, which gets 45.
    assert f"in which its test images had no say, they score {81 / 114:.1%}." in text


def test_some_of_the_folds_are_never_shown_as_all(capsys):
    two_folds()
    report(capsys, "all/a0", "all/a1", "all/b0", "out=out")
    assert [line["fold"] for line in read("out/table.csv")] == ["0", "0", "1"]

    failed = RunFolder("all/b1")
    failed.write_summary(failed.read_summary() | {"status": "failed", "error": "no memory"})
    text, lines = report(capsys, "all", "out=out")
    assert "local, seed 0, fold 1, failed: no memory" in text
    assert ["Local", "–", "0 of 1", "failed"] in [line[:4] for line in lines]


def test_each_fold_chooses_its_candidate_on_its_own_validation_data():
    entries = []
    for fold in (0, 1):
        for name, scores, right in (("lr=1", (0.9, 0.5), 8), ("lr=2", (0.1, 0.6), 4)):
            rounds = [(scores[fold], [right, right])]
            path = stored(f"out/{name}-{fold}", "fedavg", rounds, folds=2, fold=fold)
            entries.append(Entry(path, "fedavg", 0, {}, name, fold=fold))
    Manifest(entries).save(Path("out").absolute())
    table = fedweave.open_run("out").table
    assert list(table.tuned) == ["lr=1; lr=2"]
    assert list(table.accuracy) == pytest.approx([0.6])


def test_equal_strategies_are_rarely_told_apart_though_a_subjects_shots_agree():
    random = np.random.default_rng(0)
    shots = random.integers(1, 9, 40)

    def share_of_false_findings(size):
        scores = (random.random((2000, 2, 40)) < 0.7) @ shots / shots.sum()
        luck = variance_of("accuracy", size)
        return np.mean(
            [difference_with_luck({0: a}, {0: b}, luck).excludes_zero for a, b in scores]
        )

    assert 0.03 < share_of_false_findings(effective_size(shots.tolist())) < 0.065
    assert share_of_false_findings(shots.sum()) > 0.3


@pytest.mark.parametrize(("validation", "column"), [(0.08, []), (0.52, []), (0.57, ["55%"])])
def test_the_default_target_is_above_chance(validation, column, capsys):
    stored("all/a", "fedavg", [(validation, [5, 5])])
    assert re.findall(r"Rounds to (\S+)", report(capsys, "all", "out=out")[0]) == column
