"""A stored summary gains the keys that its release did not write."""

import json
from pathlib import Path

import pytest

import fedweave
from fedweave.cli.main import main
from fedweave.datasets.loading import load_dataset
from fedweave.store.run_folder import RunFolder
from tests.store.released import RELEASES, unpack


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_summary_gains_its_selected_round_and_its_datas_digest(release):
    unpack(release)
    summary = fedweave.open_run("runs/fedapa").summary
    lines = Path("runs/fedapa/metrics.jsonl").read_text().splitlines()
    selected = json.loads(lines[summary["selected_round"] - 1])
    assert summary["selected_validation_accuracy"] == selected["validation_accuracy"]
    assert summary["selected_loss"] == selected.get("loss")
    assert summary["selected_calibration_error"] is summary["baseline_accuracy"] is None
    assert (summary["task"], summary["metric"]) == ("classes", "accuracy")
    data = load_dataset(RunFolder("runs/fedapa").read_settings().dataset)
    assert summary["data_digest"] == data.digest


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_is_given_no_costs_for_the_rounds_that_its_release_played(release):
    unpack(release)
    keys = "wire_up", "wire_down", "simulated_seconds"
    assert [fedweave.open_run("runs/fedapa").summary[key] for key in keys] == [None] * 3
    assert main(["resume", "runs/fedapa", "rounds=3"]) == 0
    resumed = fedweave.open_run("runs/fedapa")
    *_, old, new = resumed.metrics
    assert [each[key] for each in (old, resumed.summary) for key in keys] == [None] * 6
    assert new["wire_up"] > new["bytes_up"]
    assert new["simulated_seconds"] is None
