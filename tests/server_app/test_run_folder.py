import gc
import json
import logging
from pathlib import Path

import pytest
import torch
import torchvision
import yaml
from safetensors.torch import load_file

import fedweave
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.loading import load_dataset
from fedweave.federation.state import sample_clients
from tests.support.federation import TappedGrid, is_training, run_on
from tests.support.runs import metrics, run, summary


def test_metrics_and_summary():
    folder = run("run", "rounds=7", "eval.every=3", "validation=0.3", "train.epochs=3")
    records, result = metrics(folder), summary(folder)
    always = {"round", "seconds", "train_loss", "bytes_up", "bytes_down", "failed"}
    assert all(always <= record.keys() for record in records)
    assert [record["round"] for record in records] == [1, 2, 3, 4, 5, 6, 7]
    evaluated = [record for record in records if "accuracy" in record]
    assert [record["round"] for record in evaluated] == [3, 6, 7]
    best = max(evaluated, key=lambda record: record["validation_accuracy"])
    assert (result["format"], result["status"], result["rounds"]) == (4, "finished", 7)
    assert (result["selected_round"], result["accuracy"]) == (
        best["round"],
        records[-1]["accuracy"],
    )
    assert result["versions"]["torch"] == torch.__version__.split("+")[0]
    assert yaml.safe_load((folder / "config.yaml").read_text())["eval"] == {
        "every": 3,
        "after_training": False,
        "sign_stability": False,
        "patience": None,
        "per_class": None,
        "ties": "loss",
    }


def test_test_data_never_selects_the_round():
    def best_on_test_is_worst_on_validation(request, reply):
        if request.metadata.message_type == "evaluate":
            number = request.content["config"]["server-round"]
            reply.content["metrics"]["test-correct"] = int(number == 1)
            reply.content["metrics"]["validation-correct"] = int(number == 2)
        return reply

    grid = TappedGrid(4, best_on_test_is_worst_on_validation)
    chosen = summary(run_on(grid, "run", "eval.per_class=false"))
    assert (chosen["selected_round"], chosen["selected_accuracy"]) == (2, 0)
    assert summary(run("no validation", "validation=0"))["selected_round"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "scored", "model"),
    [
        ("fedavg", "global", "resnet18"),
        ("fedapa", "personal", "resnet18"),
        ("fedapa", "personal", "squeezenet1_1"),
    ],
)
def test_saved_models_in_stock_torchvision_give_the_reported_accuracy(strategy, scored, model):
    name = model.removesuffix("1_1")
    folder = run("run", f"strategy={strategy}", f"model={name}", "clients=5", "participation=0.2")
    digits = load_dataset(DatasetSettings(name="digits")).test
    images = (torch.tensor(digits.images).permute(0, 3, 1, 2) / 127.5 - 1).expand(-1, 3, -1, -1)
    stock, correct = torchvision.models.get_model(model, num_classes=10).eval(), []
    for client, rows in enumerate(json.loads((folder / "partition.json").read_text())["test"]):
        file = "global" if scored == "global" else f"client-{client}"
        weights = load_file(folder / "models" / f"{file}.safetensors")
        assert {n: (t.shape, t.dtype) for n, t in weights.items()} == {
            n: (t.shape, t.dtype) for n, t in stock.state_dict().items()
        }
        stock.load_state_dict(weights)
        correct.append(stock(images[rows]).argmax(dim=1).numpy() == digits.labels[rows])
    last = metrics(folder)[-1]
    assert last["sampled"] == 1
    assert last["client_accuracy"] == [hits.mean() for hits in correct]
    assert summary(folder)["accuracy"] == sum(hits.sum() for hits in correct) / 80
    assert summary(folder)["scored"] == last["scored"] == scored
    assert len(list(folder.glob("models/*.safetensors"))) == (1 if scored == "global" else 5)


def test_a_range_of_participation_is_drawn_afresh_each_round():
    draws = [sample_clients(range(20), (0.6, 1.0), 0, number) for number in range(300)]
    assert set(map(len, draws)) == set(range(12, 21))
    assert all(draw == sorted(set(draw)) for draw in draws)
    assert len(sample_clients(range(20), 0.001, 0, 1)) == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_nothing_piles_up_over_hundreds_of_rounds():
    objects = {}

    def count_objects(request, reply):
        for number in (50, 250):
            if is_training(request, client=0, server_round=number):
                gc.collect()
                objects[number] = len(gc.get_objects())
        return reply

    few = ("clients=2", "dataset.train_limit=16", "dataset.test_limit=4", "partition.alpha=100")
    folder = run_on(TappedGrid(2, count_objects), "run", *few, "rounds=250")
    assert objects[250] - objects[50] < 100  # one a round would make 200
    kept = {int(file.stem) for file in (folder / "checkpoint" / "clients" / "0").iterdir()}
    assert kept == {summary(folder)["selected_round"], 250}


def test_a_program_without_logging_sees_each_warning_once_and_the_run_keeps_it(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedweave"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("fedweave"), "propagate", False)
    unwise = ("strategy=fedapa", "strategy.lr=0", "dataset.train_limit=8", "partition=iid")
    fedweave.run("clients=2", "rounds=3", *unwise, "engine.workers=0", "device=cpu", "out=run")
    before, during = Path("run/warnings.log").read_text().splitlines()
    assert "no client trains on their class" in before
    assert "collapsed" in during
    assert capsys.readouterr().err == f"Warning: {before}\nWarning: {during}\n"
