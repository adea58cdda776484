import json
from pathlib import Path

import pytest
import torch

from fedweave.comparisons.placement import Placer
from fedweave.store.run_folder import RunFolder
from fedweave.studies.pretraining.measures import feature_snr, nearest_mean_accuracy
from fedweave.studies.pretraining.results import correlations, gather_results
from fedweave.studies.pretraining.runs import Cell, Start, place_cell
from fedweave.studies.pretraining.settings import PretrainingSettings
from fedweave.studies.records import Records
from tests.studies.support import study, table
from tests.support.runs import refusal, summary

SMALL = (
    *("models=lenet5", "starts.lenet5=[random,digits:3]", "seeds=0", "jobs=1", "dataset=digits"),
    *("source.train.lr=0.05", "dataset.train_limit=200", "clients=3", "lenet5.rounds=2"),
    *("strategy=fedprox", "strategy.mu=0.5", "device=cpu", "engine.workers=0"),
)


def test_feature_snr_by_hand():
    features = torch.tensor([[0.0, 1], [2, 1], [6, 0], [8, 2]])  # the means are (1, 1) and (7, 1)
    assert feature_snr(features, torch.tensor([3, 3, 5, 5])) == pytest.approx(36 / 6)
    assert feature_snr(torch.zeros(4, 2), torch.tensor([3, 3, 5, 5])) is None


def test_the_nearest_mean_leaves_each_image_out():
    features = torch.randn(31, 4, generator=torch.Generator().manual_seed(0)).double()
    labels = torch.tensor([0, 2, 5] * 10 + [7])
    right = 0
    for at in range(31):
        others = torch.arange(31) != at
        means = {int(c): features[others & (labels == c)].mean(0) for c in labels[others].unique()}
        right += min(means, key=lambda c: (means[c] - features[at]).norm()) == labels[at]
    assert nearest_mean_accuracy(features, labels) == pytest.approx(int(right) / 31)


def test_correlations_are_of_ranks_and_skip_failed_runs():
    results = Records(
        {"model": "cnn4", "start": str(at), "split": "dirichlet 0.1", "gap": gap}
        | {"accuracy": -at, "misaligned": at**3, "feature_snr": 1.0, "nearest_mean": -at}
        for at, gap in enumerate([0.1, 0.3, 0.2, 0.4, None])
    )
    found = correlations(results)
    assert found.levels("runs") == [4]
    # One swap of neighbours among four: ρ = 1 − 6 · 2 / (4 · 15).
    assert [row["rho_gap"] for row in found] == [pytest.approx(0.8), None, pytest.approx(-0.8)]
    assert found.column("rho_accuracy") == pytest.approx([-1, 1])


def test_a_run_that_failed_has_a_row_without_metrics():
    settings, cell = PretrainingSettings.compose(SMALL), Cell(Start("lenet5", "random"), "iid", 0)
    ranking = Records([{"model": "lenet5", "start": "random", "seed": 0}])
    (row,), signs = gather_results(
        {cell: place_cell(settings, cell, {}, Placer(Path("out").absolute())).settings}, ranking
    )
    assert (row["status"], row["accuracy"], row["misaligned"], signs) == ("failed", None, None, [])


def test_the_gpu_preset_uses_all_the_data():
    settings = PretrainingSettings.compose(["size=gpu", "dataset=digits"])
    cell = Cell(Start("squeezenet", "random"), "dirichlet 0.5", 2)
    run = place_cell(settings, cell, {}, Placer(Path("out").absolute())).settings
    assert (run.dataset.train_limit, run.clients, run.rounds) == (None, 20, 100)
    assert all("imagenet" in settings.starts[model] for model in settings.models)


@pytest.mark.slow
def test_starts_are_ranked_first_and_the_same_command_then_trains_them(capsys):
    out = study("pretraining", "out", *SMALL, "rank_only=true")
    random, pretrained = table(out / "ranking.csv")
    assert float(pretrained["feature_snr"]) > float(random["feature_snr"])
    assert not (out / "runs").exists()

    study("pretraining", out, *SMALL)
    assert "1 pre-training run, which is done." in capsys.readouterr().out
    rows = {(row["start"], row["split"]): row for row in table(out / "results.csv")}
    used = {key: RunFolder(row["folder"]).read_settings() for key, row in rows.items()}
    assert [(run.strategy.name, run.clients, run.partition.name) for run in used.values()] == [
        ("fedavg", 1, "iid"),
        ("fedprox", 3, "iid"),
        ("fedprox", 3, "dirichlet"),
    ] * 2
    (source,) = (out / "pretrained").iterdir()
    assert (summary(source)["rounds"], RunFolder(source).read_settings().train.lr) == (3, 0.05)
    assert used["random", "iid"].model.pretrained is None
    assert used["digits:3", "iid"].model.pretrained == str(RunFolder(source).global_model)
    even, uneven = (summary(used["digits:3", split].out) for split in ("iid", "dirichlet 0.1"))
    row = rows["digits:3", "dirichlet 0.1"]
    assert float(row["gap"]) == pytest.approx(even["accuracy"] - uneven["accuracy"])
    assert float(row["accuracy"]) > float(rows["random", "dirichlet 0.1"]["accuracy"]) + 0.3
    stability = json.loads(Path(row["folder"], "sign_stability.json").read_text())
    assert float(row["misaligned"]) == stability["misaligned"][0]
    assert len(table(out / "sign_stability.csv")) == 6 * 3 * 2  # runs, layers and all, rounds
    assert (out / "report.html").read_text(encoding="utf-8").count("<img") == 3

    message = refusal(capsys, "study", "pretraining", *SMALL, "rounds=3", f"out={out}")
    assert "other settings" in message
